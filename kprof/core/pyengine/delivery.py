"""Building event objects, and calling listeners with them."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from kprof.core.pyengine import state
from kprof.core.pyengine.tracks import Track, thread
from kprof.tracefile.layout import EVENT_ATTRIBUTES

#: One listener's subscription to one event type: [since, callback, ...]. Setting `since` to 0
#: switches it off.
Entry: TypeAlias = list[Any]
#: The listeners for each type of event:
#: {kind * 256 + category: (event class, indexes of its attributes in EVENT_ATTRIBUTES, entries)}
Routes: TypeAlias = dict[int, tuple[type, bytes, tuple[Entry, ...]]]
#: Builds an event from its time, pid and track id.
Builder: TypeAlias = Callable[[int, int, int], object]
ErrorHandler: TypeAlias = Callable[[Entry, BaseException], None]

#: The key in `Routes` for the edges from which whole spans are made; see kprof/events/_edges.py.
EDGE_ROUTE = 0

edges_wanted = False  # whether any listener takes whole spans
_routes: Routes = {}
_on_error: ErrorHandler


def set_routes(routes: Routes, on_error: ErrorHandler) -> None:
    """Set which listeners get which events.

    `on_error` is called with the entry and the exception when a callback raises. It reports a
    listener's own error, and re-raises an interrupt, such as Ctrl-C, that the program must see.
    """
    global _routes, _on_error, edges_wanted
    _on_error = on_error
    _routes = routes
    state.listening = bool(routes)
    edges_wanted = EDGE_ROUTE in routes


def set_muted(muted: bool, /) -> bool:
    """Set whether this thread's events are kept from listeners. Return the previous setting."""
    was_muted, thread.muted = thread.muted, muted
    return was_muted


def should_deliver() -> bool:
    """Whether this thread's events should go to listeners."""
    return state.listening and not thread.muted


def deliver(
    kind: int,
    category: int,
    time_ns: int,
    track: Track,
    upto: int,
    name: str | Builder = "",
    dev_id: int = 0,
    event_id: int = 0,
    after: int = 0,
) -> None:
    """Call each listener with `after < since <= upto`. Only an interrupt is raised.

    `name` is the event's name, or a function that builds the event. The event is built only if a
    listener wants it. The thread is muted meanwhile, so listeners do not get events that they
    cause.
    """
    route = _routes.get(kind * 256 + category)
    if route is None:
        return
    event_type, attributes, entries = route
    # In the order of EVENT_ATTRIBUTES. A section's id is passed as `event_id`.
    values = (time_ns, os.getpid(), track.id, name, dev_id, event_id, event_id)
    event = interrupt = None
    try:
        thread.muted = True
        for entry in entries:
            if not after < entry[0] <= upto:
                continue
            try:
                if event is None and isinstance(name, str):
                    event = event_type(**{EVENT_ATTRIBUTES[i]: values[i] for i in attributes})
                elif event is None and callable(name):
                    event = name(*values[:3])
                entry[1](event)
            except BaseException as error:
                try:
                    _on_error(entry, error)
                except RecursionError:
                    pass  # the stack is too deep even to report the error
                except BaseException as raised:
                    if interrupt is None:
                        interrupt = raised
    finally:
        thread.muted = False
    if interrupt is not None:
        raise interrupt


def deliver_edge(
    kind: int,
    category: int,
    time_ns: int,
    track: Track,
    upto: int,
    name: str = "",
    dev_id: int = 0,
    event_id: int = 0,
    flags: int = 0,
) -> None:
    """Deliver a `SpanEdge`, as `deliver` does an event."""
    route = _routes.get(EDGE_ROUTE)
    if route is not None:
        values = (kind, category, flags, name, dev_id, event_id)
        deliver(0, 0, time_ns, track, upto, lambda *at: route[0](*values, *at, thread.track.id))
