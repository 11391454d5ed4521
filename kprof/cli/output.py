"""The file or stream that `-o` names. A file is written completely or not at all."""

import contextlib
import io
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from kprof.cli.usage import UsageError
from kprof.launcher import signals
from kprof.report.atomic_write import atomic_file, belongs_to_a_trace

_STANDARD_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Destination:
    """Where a command writes its result.

    The path is checked at once, so that a mistake is found before a long analysis. Nothing is
    created or changed until it is opened. An `OSError` other than a broken pipe becomes a
    `UsageError`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        # An open descriptor is used by its number. Opening its path again would truncate a file
        # that the shell has opened for appending.
        numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", path)
        self._descriptor = int(numbered[1]) if numbered else _STANDARD_STREAMS.get(path)
        #: The folder that the file will be in, or None for a stream, a pipe or a device.
        self.folder: str | None = None
        if self._descriptor is None:
            with self._as_usage_error():
                self._check_path()

    @property
    def is_terminal(self) -> bool:
        return self.path == "/dev/tty" if self._descriptor is None else os.isatty(self._descriptor)

    def _check_path(self) -> None:
        """Raise `UsageError` if the path cannot or must not be written, and set `folder`."""
        mode = None
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(self.path).st_mode
        if not os.path.basename(self.path) or (mode is not None and stat.S_ISDIR(mode)):
            raise UsageError(f"{self.path!r} is not the name of a file; give one to -o")
        if mode is not None and not stat.S_ISREG(mode):
            return
        self.folder = os.path.dirname(os.path.realpath(self.path))
        if not os.path.isdir(self.folder):
            raise UsageError(f"cannot write {self.path}: the folder {self.folder} does not exist")
        if belongs_to_a_trace(self.path):
            raise UsageError(f"{self.path} is part of a trace; choose another file for -o")
        must_be_writable = self.folder if mode is None else self.path
        if not os.access(must_be_writable, os.W_OK):
            raise UsageError(f"{must_be_writable} is read-only; choose another file for -o")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open it for bytes. An existing file is replaced only if the block ends without error."""
        with self._as_usage_error():
            if self._descriptor is not None:
                with open(os.dup(self._descriptor), "wb") as stream:
                    yield stream
            else:
                with _exit_cleanly_on_signals(), atomic_file(self.path) as file:
                    yield file

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Like `open`, for UTF-8 text."""
        with self.open() as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            yield text

    @contextlib.contextmanager
    def _as_usage_error(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            name = "the output" if self.path == "-" else self.path
            raise UsageError(f"cannot write {name}: {error.strerror or error}") from None


def _exit_cleanly_on_signals() -> contextlib.AbstractContextManager[None]:
    """Make SIGTERM and SIGHUP raise `SystemExit`, so that a half-written file is removed."""
    if threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()  # only the main thread can install handlers
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    return signals.handling(numbers, lambda number: sys.exit(signals.SIGNAL_STATUS_BASE + number))
