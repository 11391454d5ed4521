"""The host's span for a launch or a copy, whose device time is reported later."""

from contextlib import AbstractContextManager
from typing import Any

from kprof.core import detailed_events
from kprof.integrations.cuda import state, timing, waits
from kprof.integrations.cuda.state import thread


class Operation:
    """A context manager that enters `manager`, and times the work that is queued inside it.

    `manager` comes from `detailed_events.launching` or `detailed_events.copying`. Kernels always
    add to the device time. Copies and fills add to it only if `with_copies` is true.
    """

    __slots__ = ("_manager", "_outer", "_stream", "_timing", "_with_copies")

    def __init__(
        self,
        manager: AbstractContextManager[detailed_events.OpenedSpan],
        stream: Any,
        with_copies: bool,
    ) -> None:
        self._manager, self._stream, self._with_copies = manager, stream, with_copies

    def __enter__(self) -> detailed_events.OpenedSpan:
        opened = self._manager.__enter__()
        self._outer = thread.timing
        self._timing = timing.DeviceTiming(opened, self._with_copies) if opened.epoch else None
        thread.timing = self._timing
        return opened

    def __exit__(self, *exception: Any) -> None:
        thread.timing = self._outer
        self._manager.__exit__(*exception)
        if (device_timing := self._timing) is None:
            return
        if timing.contexts:
            with timing.lock:
                # If nothing was queued, the device time is zero. It is unknown instead if the
                # operation failed, or if a missing hook may have let work through untimed.
                if device_timing.outstanding == 1 and device_timing.start_ns is None:
                    device_timing.discarded |= exception[0] is not None or bool(state.missing_hooks)
                device_timing.complete_one()
        if self._outer is None and exception[0] is None:
            if waits.FENCE_AFTER_EACH_LAUNCH:
                waits.force(self._stream)
            timing.collect_if_due()
