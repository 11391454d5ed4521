"""The request: the file through which `kprof attach` and the target process talk.

It is /tmp/kprof-attach-PID-RANDOM, and only the target's user can open it. It holds no code. The
target, in bootstrap.py, takes it by removing its name. The command gives up in the same way, so a
request that was given up is never found later.

Each process locks one byte of the file. The system releases a lock when its process dies, so the
recording lasts exactly as long as the command's lock, and the target's lock shows that it goes on.

Each message is a Python dict literal on a line of its own, which needs no import to write:

    target    {"state": "taken"}
    target    {"state": "ready", "engine_problem": ...}
    command   {"settings": ...}, for `start` in kprof/runtime/attached.py
    target    {"state": "recording"}
    target    {"state": "stopped"}

In place of any state, the target may send {"error": ..., "detail": ...}.
"""

import ast
import contextlib
import os
import tempfile
from typing import Any, Self

from kprof.launcher.attach.target import Target
from kprof.launcher.errors import LaunchError

_COMMAND_BYTE, _TARGET_BYTE = 0, 1
_MAX_BYTES = 1 << 20


class Request:
    """The command's end of a request. Leaving the `with` block gives it up."""

    def __init__(self, target: Target) -> None:
        import fcntl

        folder = f"/proc/{target.pid}/root/tmp"  # a batch job often has a /tmp of its own
        try:
            self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            self._file, draft = tempfile.mkstemp(prefix="kprof-draft-", dir=folder)
        except OSError as error:
            raise LaunchError(
                f"cannot write in the /tmp of process {target.pid}: {error.strerror}; "
                "make that folder writable"
            ) from None
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        os.fchmod(self._file, 0o600)  # whatever the umask
        os.fchown(self._file, target.user, -1)
        self._lock(os.F_LOCK, _COMMAND_BYTE)
        # It gets its name last, since an earlier attempt's script may be looking for it already.
        self._name = f"kprof-attach-{target.pid}-{os.urandom(8).hex()}"
        os.rename(
            os.path.basename(draft), self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=self._folder)
        os.close(self._folder)
        os.close(self._file)

    def _lock(self, operation: int, byte: int) -> None:
        os.lseek(self._file, byte, os.SEEK_SET)
        os.lockf(self._file, operation, 1)

    def send(self, **message: object) -> None:
        os.write(self._file, f"{message!a}\n".encode())

    def messages(self) -> dict[str, Any]:
        """Return the messages so far, merged into one. "state" is the target's latest."""
        merged: dict[str, Any] = {}
        for line in os.pread(self._file, _MAX_BYTES, 0).split(b"\n")[:-1]:
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                merged |= ast.literal_eval(line.decode())
        return merged

    def is_being_served(self) -> bool:
        """Whether the target has taken the request, and has not since stopped, exited or execed."""
        try:
            self._lock(os.F_TEST, _TARGET_BYTE)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def stop_recording(self) -> None:
        self._lock(os.F_ULOCK, _COMMAND_BYTE)
