"""The signals that kprof's own processes take, beside a program that gets them too.

Telling a signal sent to kprof alone from one sent to its whole process group.

Schedulers and `kill -- -PGID` signal every process, the program included. A forwarded second copy
would interrupt its clean-up. The receiver cannot tell the two apart, but a bystander can.

Running the profiled program so that it, and whoever started kprof, notice no difference.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self

#: Those that ask a program to stop.
STOPPING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def outlive(*more: int) -> None:
    """Ignore what a terminal or a scheduler sends to the whole job."""
    for number in (*STOPPING, signal.SIGUSR1, signal.SIGUSR2, *more):
        signal.signal(number, signal.SIG_IGN)


_PATIENCE_SECONDS = 0.2


class Witness:
    """An idle child process that reports each signal it gets. Set the handlers before making it."""

    def __init__(self) -> None:
        self._reports, report = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._lifeline)
                os.set_blocking(report, False)
                signal.set_wakeup_fd(report)
                os.read(lifeline, 1)  # returns when kprof ends, however it does
            finally:
                os._exit(0)
        os.close(report)
        os.close(lifeline)
        self._seen = bytearray()

    def also_got(self, number: int) -> bool:
        while number not in self._seen:
            ready, _, _ = select.select([self._reports], [], [], _PATIENCE_SECONDS)
            if not (ready and (report := os.read(self._reports, 64))):
                return False
            self._seen += report
        self._seen.remove(number)
        return True

    def dismiss(self) -> None:
        os.close(self._lifeline)
        os.close(self._reports)
        os.waitpid(self._pid, 0)


# A terminal sends these to the program itself; a second copy would interrupt its clean-up.
_FROM_TERMINAL = ("SIGINT", "SIGQUIT")
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Companion:
    """What goes on beside the program. This one does nothing."""

    def __init__(self, streams: Mapping[int, int] | None = None) -> None:
        #: What the program gets in place of its stdin (0), stdout (1) or stderr (2).
        self.streams = streams or {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The program has ended, and its manifest says how."""

    def started(self, pid: int) -> None:
        """The program has started, and its manifest says so."""

    def signalled(self, number: int) -> None:
        """kprof has got a signal, which the program gets too."""


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_start: Callable[[int], None],
    companion: Companion,
) -> int:
    """Run a command to its end. Return its status, which is minus the signal if one killed it."""
    process: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        companion.signalled(number)
        if process is None:
            early.append(number)
        elif signal.Signals(number).name in _FORWARDED and not (
            witness and witness.also_got(number)
        ):
            process.send_signal(number)

    previous = {}
    for name in _FROM_TERMINAL + _FORWARDED:
        number = getattr(signal, name, None)
        # A handler is reset for the program, but an ignored signal stays ignored, as under nohup.
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, forward)
    witness = Witness() if hasattr(os, "fork") else None
    try:
        stdin, stdout, stderr = map(companion.streams.get, range(3))
        process = subprocess.Popen(
            command, env=environment, close_fds=False, stdin=stdin, stdout=stdout, stderr=stderr
        )
        for number in early:
            process.send_signal(number)
        on_start(process.pid)
        companion.started(process.pid)
        return process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if witness:
            witness.dismiss()


def end_like(status: int) -> int:
    """Return a program's exit status, or die by the signal that killed it."""
    if status >= 0:
        return status
    import resource

    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
    with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status
