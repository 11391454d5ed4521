"""Context managers for code that records its own launches and copies, such as `kprof.Cuda`."""

from contextlib import AbstractContextManager
from typing import Any

from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.integrations.cuda import hooks
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread


class _HooksSuppressed:
    """The result of `hooks_suppressed`."""

    __slots__ = ()

    def __enter__(self) -> None:
        thread.suppressed += 1

    def __exit__(self, *exception: object) -> None:
        thread.suppressed -= 1


class _TimedOnDevice(Operation):
    """The result of `timed_on_device`."""

    __slots__ = ()

    def __enter__(self) -> detailed_events.OpenedSpan:
        if engine.live_epoch():
            hooks.install_permanently()
        opened = super().__enter__()
        thread.suppressed += 1
        return opened

    def __exit__(self, *exception: Any) -> None:
        thread.suppressed -= 1
        super().__exit__(*exception)


def hooks_suppressed() -> AbstractContextManager[None]:
    """Keep the hooks from recording this thread's launches, copies, allocations and waits."""
    return _HooksSuppressed()


def timed_on_device(
    manager: AbstractContextManager[detailed_events.OpenedSpan], stream: Any
) -> AbstractContextManager[detailed_events.OpenedSpan]:
    """Enter `manager`, and report a device time for its span once the device has finished.

    `manager` comes from `detailed_events.launching` or `detailed_events.copying`. The device time
    is the sum over the kernels, copies and fills that numba.cuda queues inside the block. Each has
    its own pair of events, so compiling between them does not count. They get no spans of their
    own, as in `hooks_suppressed`.
    """
    return _TimedOnDevice(manager, stream, with_copies=True)
