"""Wrappers that pass only some events to a listener, and never split a begin from its end."""

import operator
from typing import Any, Generic, TypeVar

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.common.forks import fork_safe_lock
from kprof.core.eventset import (
    SPAN_EDGES,
    Callbacks,
    EventTypes,
    SelfFilteringListener,
    callback_for,
    callbacks_for_function,
    callbacks_of,
)
from kprof.core.startup_filter import takes_startup
from kprof.events._edges import SpanEdge
from kprof.listeners._base import MATCHER_FAILED
from kprof.listeners._matchers import Matcher, MatcherLike, Predicate, as_matcher, of_type
from kprof.listeners._pairs import KERNEL_BEGIN_TYPES, EventNames, SectionKey, Track
from kprof.listeners._scopes import paired
from kprof.tracefile import layout as fmt

L = TypeVar("L")


class Filtered(SelfFilteringListener, Generic[L]):
    """A listener that forwards the events that `matcher` matches to another listener.

    `filtered` and `every_nth` return one. Its attribute `listener` is the wrapped listener.
    """

    def __init__(self, listener: L, matcher: Matcher) -> None:
        self._lock = fork_safe_lock()
        self.listener = listener
        self._listener_callbacks = callbacks_of(listener)
        self._predicate = paired(matcher)._new_predicate()
        # Each section's create event if it has not been forwarded, or None if it has.
        self._withheld_creates: BoundedDict[SectionKey, ev.Event | None] = BoundedDict()
        self.__qualname__ = getattr(listener, "__qualname__", type(listener).__qualname__)
        self._kprof_live_only = getattr(listener, "_kprof_live_only", None)
        self._kprof_takes_startup = takes_startup(listener)

    def __call__(self, event: ev.Event) -> None:
        """Forward one event, if it matches."""
        self._forward(self._listener_callbacks, event)

    def finalize(self) -> None:
        """Call the wrapped listener's `finalize` method, if it has one."""
        if callable(finalize := getattr(self.listener, "finalize", None)):
            finalize()

    def _callbacks(self, types: EventTypes) -> Callbacks:
        listener_callbacks = callbacks_of(self.listener, types)
        if SPAN_EDGES not in listener_callbacks:
            return callbacks_for_function(
                lambda event: self._forward(listener_callbacks, event), ()
            )

        # The listener needs every edge, to know each span's path and compilation. An edge comes
        # just after its event, so it is selected if the last event on its track was forwarded.
        forwarded: BoundedDict[Track, bool] = BoundedDict()

        def forward_event(event: ev.Event) -> None:
            self._forward(listener_callbacks, event, forwarded)

        def forward_edge(edge: SpanEdge) -> None:
            with self._lock:
                selected = forwarded.pop((edge.pid, edge.track_id), False)
            if not selected or edge.category == fmt.LOOP:  # a loop has no event to match
                edge = edge._replace(selected=False)
            listener_callbacks[SPAN_EDGES](edge)

        return callbacks_for_function(forward_event, ()) | {SPAN_EDGES: forward_edge}

    def _on_events_lost(self, reason: str, cause: Exception | None = None) -> None:
        if isinstance(self.listener, SelfFilteringListener):
            self.listener._on_events_lost(reason, cause)

    def _forward(
        self,
        callbacks: Callbacks,
        event: ev.Event,
        forwarded: BoundedDict[Track, bool] | None = None,
    ) -> None:
        """Pass on an event if it is selected, and store in `forwarded` whether it was."""
        with self._lock:
            try:
                selected = self._select(event)
            except Exception as error:
                self._on_events_lost(MATCHER_FAILED, error)
                raise
            if forwarded is not None:
                forwarded.put((event.pid, event.track_id), bool(selected))
        for selected_event in selected:
            if (callback := callback_for(callbacks, selected_event)) is not None:
                callback(selected_event)

    def _select(self, event: Any) -> tuple[ev.Event, ...]:
        """Return the events to forward now that `event` has arrived.

        Only a section's create event has its name. So a create event that does not match is kept,
        and is forwarded just before the section's first matching start. A destroy event is
        forwarded only if the create event was.
        """
        matches = self._predicate(event)
        event_type = type(event)
        if event_type is ev.CreateProfileSectionEvent:
            self._withheld_creates.put((event.pid, event.section_id), None if matches else event)
        elif event_type is ev.DestroyProfileSectionEvent:
            matches = self._withheld_creates.pop((event.pid, event.section_id), event) is None
        elif event_type is ev.StartProfileSectionEvent and matches:
            key = (event.pid, event.section_id)
            if (create := self._withheld_creates.get(key)) is not None:
                self._withheld_creates[key] = None
                return create, event
        return (event,) if matches else ()


def filtered(listener: L, matcher: MatcherLike) -> Filtered[L]:
    """Wrap `listener` so that it gets only the events that `matcher` matches.

    `listener` is anything that `kprof.register` accepts. An end event, or a kernel's device time,
    is forwarded if and only if its begin event was, and so is a whole span for `on_span`. Register
    the result in place of `listener`.
    """
    return Filtered(listener, as_matcher(matcher))


def every_nth(listener: L, n: int, matcher: MatcherLike | None = None) -> Filtered[L]:
    """Wrap `listener` so that it gets the first kernel of each name, and then every `n`th.

    With `matcher`, the events that it matches are sampled in this way, instead of kernels. All
    other events are forwarded. An end event, or a kernel's device time, is forwarded if and only
    if its begin event was. Register the result in place of `listener`.
    """
    period = operator.index(n)
    if period < 1:
        raise ValueError(f"n must be 1 or more, not {n!r}")
    sampled = of_type(*KERNEL_BEGIN_TYPES) if matcher is None else as_matcher(matcher)

    def new_predicate() -> Predicate:
        is_sampled = sampled._new_predicate()
        names_of = EventNames()
        # Each name has its own count, modulo the period. With a single count, a loop that launches
        # n different kernels would only ever show the first.
        counts: BoundedDict[object, int] = BoundedDict()

        def is_forwarded(event: ev.Event) -> bool:
            key = (event.pid, type(event), names_of(event))
            if not is_sampled(event):
                return True
            count = counts.pop(key, 0)
            if (count + 1) % period:
                counts.put(key, count + 1)
            return count == 0

        return is_forwarded

    return Filtered(listener, Matcher(f"every_nth({period})", new_predicate))
