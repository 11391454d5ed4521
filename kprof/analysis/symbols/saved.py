"""The file in a trace's folder that holds the symbols of its sampled library functions.

With it, the trace gives the same names on a machine that lacks those libraries. It is JSON:

    {"kprof_symbols": 1, "libraries": {"BUILD ID": {"1a2b0": "dgemm_", "1c400": null}}}

A library with no build id is listed under its path. Addresses are in hexadecimal, and null means
that the library has no symbol there.
"""

import contextlib
import json
import os
import stat
import time
from typing import BinaryIO, TypeAlias

from kprof.analysis.symbols.elf import is_valid_symbol
from kprof.common.files import open_private
from kprof.tracefile.layout import SYMBOLS_DRAFT_NAME, SYMBOLS_NAME

_VERSION = 1
_MAX_BYTES = 1 << 26
_ABANDONED_AFTER_SECONDS = 5.0  # a draft is written in milliseconds
_GIVE_UP_AFTER_SECONDS = 30.0
_POLL_SECONDS = 0.01

#: Symbols by library (its build id, or else its path) and address.
Symbols: TypeAlias = dict[tuple[str, int], str | None]


def read(folder: str) -> Symbols:
    """Return the symbols saved in `folder`. There are none if the file is missing or damaged."""
    path = os.path.join(folder, SYMBOLS_NAME)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return {}
        with open(path, "rb", opener=_without_blocking) as file:
            data = json.loads(file.read(_MAX_BYTES) or b"")
        if data["kprof_symbols"] != _VERSION:
            return {}
        return {
            (library, int(address, 16)): symbol
            for library, symbols in data["libraries"].items()
            for address, symbol in symbols.items()
            if symbol is None or (isinstance(symbol, str) and is_valid_symbol(symbol))
        }
    except (OSError, ValueError, RecursionError, KeyError, TypeError, AttributeError):
        return {}  # the last three mean that the JSON has another shape


def merge(first: Symbols, second: Symbols) -> Symbols:
    """Combine two sets of symbols. Where they differ `first` wins, unless it has None."""
    return second | {key: name or second.get(key) for key, name in first.items()}


def add(folder: str, symbols: Symbols) -> None:
    """Add `symbols` to those saved in `folder`, atomically. Raises OSError if that fails.

    Several processes may do so at once. The draft serves as their lock, as git's lock files do:
    only one can create it, and renaming it both publishes the symbols and lets the next one in.
    Unlike `flock`, this works on every network file system.
    """
    already_saved = read(folder)
    if merge(already_saved, symbols) == already_saved:
        return
    draft = os.path.join(folder, SYMBOLS_DRAFT_NAME)
    with _create_draft(draft) as file:
        try:
            file.write(_encode(merge(read(folder), symbols)))
            file.flush()
            os.fsync(file.fileno())  # an exceeded quota may be reported only now
            if _is_named(file, draft):
                os.replace(draft, os.path.join(folder, SYMBOLS_NAME))
        finally:
            if _is_named(file, draft):
                os.unlink(draft)


def _encode(symbols: Symbols) -> bytes:
    libraries: dict[str, dict[str, str | None]] = {}
    for library, address in sorted(symbols):
        libraries.setdefault(library, {})[f"{address:x}"] = symbols[library, address]
    data = {"kprof_symbols": _VERSION, "libraries": libraries}
    return json.dumps(data, separators=(",", ":")).encode()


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
