"""Where a command's bytes go. A file appears whole or not at all."""

import contextlib
import fnmatch
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from typing import BinaryIO

from kprof.cli.usage import UsageError
from kprof.tracefile import folder
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError

_DESCRIPTORS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}


class Destination:
    """Checks a path at once, and touches it only when it is opened."""

    def __init__(self, path: str) -> None:
        self.path = path
        numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", path)
        # By its number, since opening it again would empty a file that the shell appends to.
        self._descriptor = int(numbered[1]) if numbered else _DESCRIPTORS.get(path)
        self._mode: int | None = None
        #: Where the file will be, unless it is a stream.
        self.folder: str | None = None
        if self._descriptor is None:
            with self._explained():
                self._check()

    @property
    def is_terminal(self) -> bool:
        return self.path == "/dev/tty" if self._descriptor is None else os.isatty(self._descriptor)

    def _check(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._mode = os.stat(self.path).st_mode
        if not os.path.basename(self.path) or stat.S_ISDIR(self._mode or 0):
            raise UsageError(f"{self.path!r} is not the name of a file; give one to -o")
        if self._mode is not None and not stat.S_ISREG(self._mode):
            return
        self._real = os.path.realpath(self.path)
        self.folder = os.path.dirname(self._real)
        if not os.path.isdir(self.folder):
            raise UsageError(f"cannot write {self.path}: the folder {self.folder} does not exist")
        if _belongs_to_a_trace(self._real):
            raise UsageError(f"{self.path} is part of a trace; choose another file for -o")
        if self._mode is not None and not os.access(self._real, os.W_OK):
            raise UsageError(f"{self.path} is read-only; choose another file for -o")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._explained():
            if self.folder is None:
                target = self.path if self._descriptor is None else os.dup(self._descriptor)
                with open(target, "wb") as stream:
                    yield stream
                return
            draft = os.path.join(self.folder, f".kprof-{os.urandom(4).hex()}.partial")
            with _ending_gently():
                try:
                    with open(draft, "xb") as file:
                        if self._mode is not None:
                            with contextlib.suppress(OSError):  # some file systems have no modes
                                os.chmod(draft, stat.S_IMODE(self._mode))
                        yield file
                    os.replace(draft, self._real)
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(draft)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            name = "the output" if self.path == "-" else self.path
            raise UsageError(f"cannot write {name}: {error.strerror or error}") from None


def _belongs_to_a_trace(path: str) -> bool:
    """Whether it is a trace's file, or would be taken for one."""
    parent, name = os.path.split(path)
    if os.path.isfile(path) and folder.has_magic(path):
        return True
    is_session = fnmatch.fnmatchcase(name, fmt.SESSION_NAME.format("*"))
    if not (folder.is_manifest(name) or is_session or name.endswith((fmt.SUFFIX, ".log"))):
        return False
    try:
        contents = folder.scan(parent)
    except TraceError:
        return False
    if name.endswith(".log"):
        return any(path == folder.output_of(*manifest) for manifest in contents.manifests.items())
    return bool(contents.manifests) or any(map(folder.has_magic, contents.files))


@contextlib.contextmanager
def _ending_gently() -> Iterator[None]:
    """Let the signals that would end the process at once unwind it, as Ctrl-C does."""
    numbers = [signal.SIGTERM, signal.SIGHUP]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
