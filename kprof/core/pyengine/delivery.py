"""Building event objects, and handing them to listeners."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from kprof.core.pyengine import state
from kprof.core.pyengine.tracks import Track, thread
from kprof.tracefile.layout import EVENT_ATTRIBUTES

Entry: TypeAlias = list[Any]  # [since, callback]; a since of 0 switches it off
# {kind * 256 + category: (event class, indexes of its attributes, entries)}
Routes: TypeAlias = dict[int, tuple[type, bytes, tuple[Entry, ...]]]
Builder: TypeAlias = Callable[[int, int, int], object]  # makes an event from time, pid and track
ErrorHandler: TypeAlias = Callable[[Entry, BaseException], None]

_routes: Routes = {}
_on_error: ErrorHandler


def set_routes(routes: Routes, on_error: ErrorHandler) -> None:
    """Say who gets what. `on_error` reports a listener's fault, or raises the program's own."""
    global _routes, _on_error
    _on_error, _routes = on_error, routes
    state.listening = bool(routes)


def set_muted(muted: bool, /) -> bool:
    """Keep this thread's events from listeners, or stop doing so. Return the earlier setting."""
    before, thread.delivering = thread.delivering, muted
    return before


def can_hear() -> bool:
    return state.listening and not thread.delivering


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
    """Call each listener with `after < since <= upto`. Only an interrupt gets out."""
    route = _routes.get(kind * 256 + category)
    if route is None:
        return
    event_type, attributes, entries = route
    values = (time_ns, os.getpid(), track.id, name, dev_id, event_id, event_id)
    event = interrupt = None
    try:
        thread.delivering = True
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
                    pass  # no room even to report it
                except BaseException as raised:
                    interrupt = interrupt or raised
    finally:
        thread.delivering = False
    if interrupt is not None:
        raise interrupt
