"""Where a command's bytes go. A file appears whole or not at all.

`kprof report --format html`.
"""

import contextlib
import io
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO, TextIO

from kprof.cli.terminal import progress_bar
from kprof.cli.usage import UsageError
from kprof.launcher import process as signals
from kprof.report.atomic_write import belongs_to_a_trace, whole_file
from kprof.tracefile.read.run import open_run

_DESCRIPTORS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Destination:
    """Checks a path at once, and touches it only when it is opened."""

    def __init__(self, path: str) -> None:
        self.path = path
        numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", path)
        # By its number, since opening it again would empty a file that the shell appends to.
        self._descriptor = int(numbered[1]) if numbered else _DESCRIPTORS.get(path)
        #: Where the file will be, unless it is a stream.
        self.folder: str | None = None
        if self._descriptor is None:
            with self._explained():
                self._check()

    @property
    def is_terminal(self) -> bool:
        return self.path == "/dev/tty" if self._descriptor is None else os.isatty(self._descriptor)

    def _check(self) -> None:
        mode = None
        with contextlib.suppress(FileNotFoundError):
            mode = os.stat(self.path).st_mode
        if not os.path.basename(self.path) or stat.S_ISDIR(mode or 0):
            raise UsageError(f"{self.path!r} is not the name of a file; give one to -o")
        if mode is not None and not stat.S_ISREG(mode):
            return
        self.folder = os.path.dirname(os.path.realpath(self.path))
        if not os.path.isdir(self.folder):
            raise UsageError(f"cannot write {self.path}: the folder {self.folder} does not exist")
        if belongs_to_a_trace(self.path):
            raise UsageError(f"{self.path} is part of a trace; choose another file for -o")
        if not os.access(needed := self.folder if mode is None else self.path, os.W_OK):
            raise UsageError(f"{needed} is read-only; choose another file for -o")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._explained():
            if self._descriptor is not None:
                with open(os.dup(self._descriptor), "wb") as stream:
                    yield stream
            else:
                with _ending_gently(), whole_file(self.path) as file:
                    yield file

    @contextlib.contextmanager
    def open_text(self) -> Iterator[TextIO]:
        with self.open() as file, io.TextIOWrapper(file, "utf-8", newline="") as text:
            yield text

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            name = "the output" if self.path == "-" else self.path
            raise UsageError(f"cannot write {name}: {error.strerror or error}") from None


def _ending_gently() -> contextlib.AbstractContextManager[None]:
    """Let the signals that would end the process at once unwind it, as Ctrl-C does."""
    numbers = [signal.SIGTERM, signal.SIGHUP]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    return signals.handling(numbers, lambda number: sys.exit(128 + number))


if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData


def browsable(destination: Destination | None) -> Destination:
    destination = destination or Destination("-")
    if destination.is_terminal:
        raise UsageError("an HTML report is for a browser; add -o report.html")
    return destination


def write(summary: "SummaryData", traces: list[str], destination: Destination) -> None:
    from kprof.report.html.page import page

    run = open_run(*traces)
    size = sum(process.header.size for process in run.processes)
    with progress_bar(size, "Drawing the timeline") as advance:
        content = page(summary, run, advance)
    with destination.open() as file:
        file.write(content)
