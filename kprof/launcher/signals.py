"""Signal handling for kprof's own processes, which share a process group with the program."""

import contextlib
import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator

#: The signals that ask a program to stop.
STOP_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
#: A shell reports death by signal N as this exit status plus N.
SIGNAL_STATUS_BASE = 128

_DETECTION_TIMEOUT_SECONDS = 0.2


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler(number)` for these signals inside the block, then restore the old handlers."""
    previous_handlers = {
        number: signal.signal(number, lambda received, _: handler(received)) for number in numbers
    }
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


def not_ignored(numbers: Iterable[int]) -> list[int]:
    """Return those of the signals that this process does not ignore.

    An ignored signal must get no handler. `exec` resets a handled signal to its default action but
    leaves an ignored one ignored, so with a handler the program would lose the effect of `nohup`.
    """
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def ignore_job_signals(*extra_numbers: int) -> None:
    """Ignore the signals that a terminal or a scheduler sends to a whole job, and any others given.

    This is for helper processes that must finish their work after the job is told to stop.
    """
    for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, *extra_numbers):
        signal.signal(number, signal.SIG_IGN)


class GroupSignalDetector:
    """Tells a signal that was sent to the whole process group from one sent to kprof alone.

    Schedulers and `kill -- -PGID` signal every process, including the program. If kprof forwarded
    such a signal, the second copy would interrupt the program's clean-up. A process cannot tell how
    its own signal was addressed, so this class forks an idle child, which receives only the signals
    for the group, and writes their numbers to a pipe.

    Install the signal handlers first: the child reports only the signals that have a handler.
    """

    def __init__(self) -> None:
        self._signals_read, signals_write = os.pipe()
        exit_read, self._exit_write = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._exit_write)
                os.set_blocking(signals_write, False)
                signal.set_wakeup_fd(signals_write)
                os.read(exit_read, 1)  # returns when kprof closes the pipe, exits or is killed
            finally:
                os._exit(0)
        os.close(signals_write)
        os.close(exit_read)
        self._unmatched = bytearray()  # signals that the child reported, and nobody has asked about

    def was_sent_to_group(self, number: int) -> bool:
        """Return whether the child received this signal too, waiting briefly for its report."""
        while number not in self._unmatched:
            ready, _, _ = select.select([self._signals_read], [], [], _DETECTION_TIMEOUT_SECONDS)
            if not ready:
                return False
            reported = os.read(self._signals_read, 64)
            if not reported:  # the child was killed
                return False
            self._unmatched += reported
        self._unmatched.remove(number)
        return True

    def close(self) -> None:
        """End the child, and wait for it."""
        os.close(self._exit_write)
        os.close(self._signals_read)
        os.waitpid(self._pid, 0)
