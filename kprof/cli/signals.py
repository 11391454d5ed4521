"""The signals that kprof's own processes take, beside a program that gets them too."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator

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
