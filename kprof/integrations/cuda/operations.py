"""A launch or a copy as the host sees it: a span, whose device time follows."""

from contextlib import AbstractContextManager
from typing import Any

from kprof.core import detailed_events
from kprof.integrations.cuda import state, timing, waits
from kprof.integrations.cuda.state import thread


class Operation:
    """Enters a manager of `details`, and owns the device time of what is queued inside."""

    __slots__ = ("_manager", "_outer", "_stream", "_timing", "_with_copies")

    def __init__(
        self,
        manager: AbstractContextManager[detailed_events.Opened],
        stream: Any,
        with_copies: bool,
    ) -> None:
        self._manager, self._stream, self._with_copies = manager, stream, with_copies

    def __enter__(self) -> detailed_events.Opened:
        opened = self._manager.__enter__()
        self._outer = thread.timing
        self._timing = timing.Timing(opened, self._with_copies) if opened.epoch else None
        thread.timing = self._timing
        return opened

    def __exit__(self, *exception: Any) -> None:
        thread.timing = self._outer
        self._manager.__exit__(*exception)
        if (own := self._timing) is None:
            return
        if timing.contexts:
            with timing.lock:
                # With no bracket, it took no time, unless it failed or went past the hooks.
                if own.waiting == 1 and own.start_ns is None:
                    own.lost |= exception[0] is not None or bool(state.missing)
                own.settle()
        if self._outer is None and exception[0] is None:
            if waits.FORCED:
                waits.force(self._stream)
            timing.collect_if_due()
