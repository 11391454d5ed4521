"""Keeping numba's start-up out of the events that listeners get.

A trace stores it as a compilation, so that every other span's time leaves it out. But it compiles
no function, and a listener that counts compilations must not count it.
"""

from typing import Any

from kprof import events as ev
from kprof.common.compiled_code import NUMBA_STARTUP


class StartupFilter:
    """Recognises the begin and the end of numba's start-up, in one stream of events."""

    def __init__(self) -> None:
        # For each track that is in a start-up: whether each open compilation is one.
        self._open: dict[tuple[int, int], list[bool]] = {}

    def hides(self, event: Any) -> bool:
        """Whether `event` begins or ends a start-up. Call it for every event of a compilation."""
        track = event.pid, event.track_id
        if type(event) is ev.BeginCompileEvent:
            is_startup = event.name == NUMBA_STARTUP
            if is_startup or track in self._open:
                self._open.setdefault(track, []).append(is_startup)
            return is_startup
        if type(event) is ev.EndCompileEvent and track in self._open:
            stack = self._open[track]
            if len(stack) == 1:
                del self._open[track]
            return stack.pop()
        return False


def takes_startup(listener: object) -> bool:
    """Whether a listener is one of kprof's own that leave the start-up out of their times."""
    return getattr(listener, "_kprof_takes_startup", False) is True


def without_startup(callbacks: dict[Any, Any]) -> dict[Any, Any]:
    """Return callbacks, by event type, that call these for all events but those of a start-up."""
    types = (ev.BeginCompileEvent, ev.EndCompileEvent)
    if not any(event_type in callbacks for event_type in types):
        return callbacks
    startups = StartupFilter()

    def forward(event: ev.Event) -> None:
        if not startups.hides(event) and type(event) in callbacks:
            callbacks[type(event)](event)

    return callbacks | dict.fromkeys(types, forward)
