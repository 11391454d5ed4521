"""The JSON files that finishing adds to a trace's folder, and how to read and update them.

They hold what only the recording machine can work out; see kprof/report/finish.py.
"""

import contextlib
import json
import os
import stat
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from kprof.common.files import open_private
from kprof.tracefile.layout import SYMBOLS_NAME

REMARKS_NAME = "loop-remarks.json"  # what LLVM's vectoriser said about the hot scalar loops
_DRAFT_SUFFIX = ".new"
#: The names of the files, and of their drafts.
NAMES = tuple(name + end for name in (SYMBOLS_NAME, REMARKS_NAME) for end in ("", _DRAFT_SUFFIX))

_MAX_BYTES = 1 << 26
_ABANDONED_AFTER_SECONDS = 5.0  # a draft is written in milliseconds
_GIVE_UP_AFTER_SECONDS = 30.0
_POLL_SECONDS = 0.01


def read(folder: str, name: str) -> Any:
    """Return the JSON value in a file, or None if the file is missing or damaged."""
    path = os.path.join(folder, name)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb", opener=_without_blocking) as file:
            return json.loads(file.read(_MAX_BYTES) or b"")
    except (OSError, ValueError, RecursionError):
        return None


def update(folder: str, name: str, new_value: Callable[[], object]) -> None:
    """Replace a file by the JSON of `new_value()`, atomically. Raises OSError if that fails.

    Several processes may do so at once, and `new_value` is called under their lock. The draft
    serves as that lock, as git's lock files do: only one can create it, and renaming it both
    publishes the file and lets the next one in. Unlike `flock`, this works on every network file
    system.
    """
    path = os.path.join(folder, name)
    draft = path + _DRAFT_SUFFIX
    with _create_draft(draft) as file:
        try:
            file.write(json.dumps(new_value(), separators=(",", ":")).encode())
            file.flush()
            os.fsync(file.fileno())  # an exceeded quota may be reported only now
            if _is_named(file, draft):
                os.replace(draft, path)
        finally:
            if _is_named(file, draft):
                os.unlink(draft)


def _create_draft(draft: str) -> BinaryIO:
    """Create the file `draft`, first waiting for any other process that is writing it.

    A draft that stays unchanged for seconds was left by a killed process, and is removed. That is
    timed here, and not judged by the file's date, since a file server's clock may differ.
    """
    started = unchanged_since = time.monotonic()
    last_seen = None
    while time.monotonic() - started < _GIVE_UP_AFTER_SECONDS:
        with contextlib.suppress(FileExistsError):
            return open(draft, "xb", opener=open_private)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(draft)
            if (status.st_ino, status.st_ctime_ns) != last_seen:
                last_seen, unchanged_since = (status.st_ino, status.st_ctime_ns), time.monotonic()
            elif time.monotonic() - unchanged_since > _ABANDONED_AFTER_SECONDS:
                os.unlink(draft)
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"other processes keep writing {draft}")


def _is_named(file: BinaryIO, path: str) -> bool:
    """Whether `path` still names `file`, and not another process's draft."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(path))
    except FileNotFoundError:
        return False


def _without_blocking(path: str, flags: int) -> int:
    """An `opener` for `open`, which does not wait if the file has just been replaced by a FIFO."""
    return os.open(path, flags | os.O_NONBLOCK)
