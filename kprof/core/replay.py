"""Replaying stored events to listeners, with the same checks and error handling as live ones."""

from collections.abc import Iterable

from kprof.core.eventset import SPAN_EDGES, Callbacks, callback_for, callbacks_of
from kprof.core.faults import FaultReporter, Propagated
from kprof.events import Event
from kprof.events._edges import SpanEdge


class Replay:
    """Some listeners, and a way to play events to them.

    A listener's exceptions are reported and not raised, except those of the type `propagate`.
    """

    def __init__(self, propagate: Propagated = ()) -> None:
        self._propagate = propagate
        self._listeners: list[tuple[object, Callbacks, FaultReporter]] = []

    def add(self, listener: object, types: Iterable[type[Event]] = ()) -> None:
        """Add a listener, as `kprof.register` would. Raise TypeError if it works only when live."""
        if reason := getattr(listener, "_kprof_live_only", None):
            raise TypeError(reason)
        reporter = FaultReporter(listener, self._propagate)
        self._listeners.append((listener, callbacks_of(listener, types), reporter))

    @property
    def wants_edges(self) -> bool:
        """Whether a listener takes whole spans, so that `play` needs the edges among the events."""
        return any(SPAN_EDGES in callbacks for _, callbacks, _ in self._listeners)

    def play(self, events: Iterable[Event | SpanEdge]) -> bool:
        """Deliver the events, then finalize the listeners. Return True if none of them raised."""
        try:
            for event in events:
                for _, callbacks, reporter in self._listeners:
                    if (callback := callback_for(callbacks, event)) is not None:
                        reporter.call(callback, event)
        finally:
            for listener, _, reporter in self._listeners:
                reporter.finalize(listener)
        return not any(reporter.failed for _, _, reporter in self._listeners)
