"""For code that reports its own launches and copies, such as `kprof.Cuda`."""

from contextlib import AbstractContextManager
from typing import Any

from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.integrations.cuda import hooks
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread


class _Covered:
    __slots__ = ()

    def __enter__(self) -> None:
        thread.covered += 1

    def __exit__(self, *exception: object) -> None:
        thread.covered -= 1


class _Queued(Operation):
    __slots__ = ()

    def __enter__(self) -> detailed_events.Opened:
        if engine.live_epoch():
            hooks.keep()
        opened = super().__enter__()
        thread.covered += 1
        return opened

    def __exit__(self, *exception: Any) -> None:
        thread.covered -= 1
        super().__exit__(*exception)


def covered() -> AbstractContextManager[None]:
    """Keep this thread's launches, copies, allocations and waits from being reported."""
    return _Covered()


def queued(
    manager: AbstractContextManager[detailed_events.Opened], stream: Any
) -> AbstractContextManager[detailed_events.Opened]:
    """Enter `details.launching(...)` or `details.copying(...)`, and give it a device time later.

    That is the sum over the kernels, copies and fills that numba.cuda queues inside, each between
    its own two events, so compiling in between does not count. They are `covered`.
    """
    return _Queued(manager, stream, with_copies=True)
