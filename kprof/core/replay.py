"""Giving stored events to listeners, under the rules that live ones have."""

from collections.abc import Iterable

from kprof.core.eventset import Callbacks, callback_for, callbacks_of
from kprof.core.faults import FaultReporter, Passing
from kprof.events import Event


class Replay:
    def __init__(self, passing: Passing = ()) -> None:
        self._passing = passing
        self._listeners: list[tuple[object, Callbacks, FaultReporter]] = []

    def add(self, listener: object, types: Iterable[type[Event]] = ()) -> None:
        if reason := getattr(listener, "_kprof_live_only", None):
            raise TypeError(reason)
        reporter = FaultReporter(listener, self._passing)
        self._listeners.append((listener, callbacks_of(listener, types), reporter))

    def play(self, events: Iterable[Event]) -> bool:
        """Deliver, then finalize. Return whether every listener got through without a fault."""
        try:
            for event in events:
                for _, callbacks, reporter in self._listeners:
                    if (callback := callback_for(callbacks, event)) is not None:
                        reporter.call(callback, event)
        finally:
            for listener, _, reporter in self._listeners:
                reporter.finalize(listener)
        return not any(reporter.failed for _, _, reporter in self._listeners)
