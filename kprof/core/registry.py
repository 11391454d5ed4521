"""Registering listeners, and telling the engine which callbacks want which events.

There are two ways to listen. The global event set (`set_callbacks`) is a single `EventSet`, as in
Kokkos. `register` adds any number of independent listeners, which run after it.
"""

import atexit
import copy
import functools
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kprof.common.console import notify
from kprof.common.forks import fork_safe_lock
from kprof.core import detailed_events, kokkos, sinks, tasks
from kprof.core.backend import announce_fallback, engine
from kprof.core.eventset import (
    SPAN_EDGES,
    USER_DEFINED,
    Callback,
    Callbacks,
    E,
    EventSet,
    SelfFilteringListener,
    callbacks_of,
    check_user_type,
    slot_of,
)
from kprof.core.faults import FaultReporter
from kprof.core.pending_events import flush_pending_events
from kprof.core.startup_filter import without_startup
from kprof.events import Event
from kprof.events._catalog import SLOTS
from kprof.tracefile import layout
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF

L = TypeVar("L")

_EDGE_ROUTE = 0  # as in pyengine/delivery.py
_USER_ROUTE = layout.CUSTOM * 256
# Every key of the engine's `Routes`, with its event type and the attributes that the engine fills.
_ROUTES: dict[int, tuple[type, bytes]] = {
    **{
        kind * 256 + category: (event_type, ATTRIBUTES_OF[event_type])
        for (kind, category), event_type in EVENT_OF.items()
    },
    _USER_ROUTE: (USER_DEFINED, b""),
    _EDGE_ROUTE: (SPAN_EDGES, b""),
}


class _Subscription:
    """A listener's callbacks as the engine takes them: [since, callback, reporter] for each type.

    `since` is the epoch at which the listener was added, or 0 while it gets nothing; see
    `pyengine/state.py`.
    """

    def __init__(self, callbacks: Callbacks, reporter: FaultReporter, since: int = 0) -> None:
        self.since = since
        self.entries = {
            event_type: [since, callback, reporter] for event_type, callback in callbacks.items()
        }

    def start(self) -> None:
        """Start delivery, at a new epoch. The engine must have the routes already.

        The epoch advances last. Otherwise another thread could begin a span in it too early for the
        listener, which would then get only the end.
        """
        with sinks.lock:  # opening a sink also advances the epoch
            self.since = engine.next_epoch() + 1
            for entry in list(self.entries.values()):
                entry[0] = self.since
            engine.next_epoch()

    def cancel(self) -> None:
        """Stop delivery at once, even if an event is being delivered."""
        for entry in self.entries.values():
            entry[0] = 0


class Registration(Generic[L]):
    """A registered listener. As a context manager, it yields the listener and unregisters it."""

    def __init__(self, listener: L, callbacks: Callbacks) -> None:
        self.listener = listener
        self._pid = os.getpid()
        self._reporter = FaultReporter(listener)
        self._subscription = _Subscription(callbacks, self._reporter)

    def unregister(self) -> None:
        """Stop delivery, then call the listener's `finalize()` if it has one. Safe to repeat."""
        flush_pending_events()
        flush()
        if self._stop_without_finalize():
            self._reporter.finalize(self.listener)

    def _keep_only(self, wanted: Callbacks) -> None:
        """Stop delivering the types that are not in `wanted`.

        Unlike registering again, this keeps the listener's epoch, so it still gets the ends of the
        spans that are open.
        """
        with _lock:
            entries = self._subscription.entries
            self._subscription.entries = {
                event_type: entries[event_type] for event_type in entries if event_type in wanted
            }
            _update_routes()

    def _stop_without_finalize(self) -> bool:
        """Stop delivery without calling `finalize()`. Return False if it had stopped already."""
        with _lock:
            if _registered.pop(self, None) is None:
                return False
            self._subscription.cancel()
            _update_routes()
        return True

    def __enter__(self) -> L:
        return self.listener

    def __exit__(self, *exception: object) -> None:
        self.unregister()


_lock = fork_safe_lock()  # never held while a listener runs
_global_set = EventSet()
_global_subscription: _Subscription | None = None  # None while the global set is empty
_registered: dict[Registration[Any], _Subscription] = {}
_change_count = 0  # lets `_update_routes` notice a change that is made while it runs
_exited = False
_user_events_wanted = False


def register(listener: L, *types: type[Event]) -> Registration[L]:
    """Deliver events to `listener`, until the result's `unregister()`.

    A listener is an object with the method `on_span(span)`, which gets each finished span, or with
    methods named like the slots of `EventSet`, which get events. It may also be an `EventSet`, or
    a callable. If `types` are given, it gets only events of those types, which may be traits, and
    the spans that those begin or end. It gets a span, or its end, only if it was registered at the
    begin.
    """
    registration = Registration(listener, callbacks_of(listener, types))
    announce_fallback()
    with _lock:
        _registered[registration] = registration._subscription
        _update_routes()
    registration._subscription.start()
    return registration


def emit(event: Event) -> None:
    """Give listeners an event of a type of your own. It is not stored in any trace.

    Listeners get a copy, with its `time_ns`, `pid` and `track_id` filled in.
    """
    _check_emitted(type(event))  # type: ignore[arg-type]
    if _user_events_wanted:
        detailed_events.emit_custom(event)


@functools.lru_cache(maxsize=1024)
def _check_emitted(event_type: type[Any]) -> None:
    """Raise TypeError unless `emit` accepts events of this type."""
    if not issubclass(event_type, Event):
        given = "a class" if issubclass(event_type, type) else f"a {event_type.__name__}"
        raise TypeError(
            f"kprof.emit needs an instance of a subclass of kprof.events.Event, not {given}"
        )
    check_user_type(event_type)
    for cls in event_type.__mro__[:-1]:
        if issubclass(cls, Event) and "__attrs_attrs__" not in vars(cls):
            raise TypeError(f"decorate the event class {cls.__name__} with @attrs.frozen")


def get_callbacks() -> EventSet:
    """Return a copy of the process's global event set."""
    return copy.copy(_global_set)


def set_callbacks(event_set: EventSet) -> None:
    """Replace the process's global event set, which runs before the registered listeners."""
    global _global_set, _global_subscription
    if not isinstance(event_set, EventSet):
        raise TypeError(f"expected a kprof.EventSet, not {event_set!r}; or use kprof.register")
    event_set = copy.copy(event_set)
    callbacks = {
        event_type: getattr(event_set, slot)
        for event_type, slot in SLOTS.items()
        if getattr(event_set, slot) is not None
    }
    callbacks = without_startup(callbacks)
    if callbacks:
        announce_fallback()
    if _global_subscription:
        flush_pending_events()
    flush()
    with _lock:
        # Keep the old epoch, so that a set that is changed inside a span still gets the span's end.
        since = _global_subscription.since if _global_subscription else 0
        if _global_subscription:
            _global_subscription.cancel()
        _global_subscription = (
            _Subscription(callbacks, FaultReporter(event_set), since) if callbacks else None
        )
        _global_set = event_set
        _update_routes()
        if _global_subscription and not since:
            _global_subscription.start()


def get_callback_setter(event_type: type[E]) -> Callable[[Callback[E] | None], None]:
    """Return a function that sets the global set's callback for `event_type`; None clears it."""
    slot = slot_of(event_type)

    def set_callback(callback: Callback[E] | None) -> None:
        with _lock:
            event_set = get_callbacks()
            setattr(event_set, slot, callback)
            set_callbacks(event_set)

    return set_callback


def flush() -> None:
    """Deliver the events that native code has queued, and report any that the queue lost."""
    if missed := engine.flush():
        reason = (
            f"missed {missed:,} events from compiled code or allocators, as their queue was full. "
            "Record a trace, which has no such limit, and replay it."
        )
        for registration in list(_registered):
            if isinstance(registration.listener, SelfFilteringListener):
                registration.listener._on_events_lost(reason)
        notify(f"listeners {reason}")


def _update_routes() -> None:
    """Give the engine the current table of callbacks by event type. The caller holds `_lock`."""
    global _change_count, _user_events_wanted
    _change_count += 1
    applied_count = None
    while applied_count != _change_count:  # a finalizer may register or unregister while this runs
        applied_count = _change_count
        subscriptions = _active_subscriptions()
        routes = {}
        for key, (event_type, attributes) in _ROUTES.items():
            entries = tuple(s.entries[event_type] for s in subscriptions if event_type in s.entries)
            if entries:
                routes[key] = (event_type, attributes, entries)
        _user_events_wanted = _USER_ROUTE in routes
        engine.set_routes(routes, _on_error)
        kokkos.set_wanted("listeners", bool(routes))
        tasks.set_wanted("listeners", bool(routes))


def _active_subscriptions() -> list[_Subscription]:
    """Return the subscriptions in the order in which their callbacks run."""
    if _exited:
        return []
    registered = list(_registered.copy().values())
    return [_global_subscription, *registered] if _global_subscription else registered


def _on_error(entry: list[Any], error: BaseException) -> None:
    """Handle an exception from a listener. The engine calls this."""
    reporter: FaultReporter = entry[2]
    reporter.handle(error)


@atexit.register
def _stop_delivery() -> None:
    """At exit: deliver the last events, and finalize the listeners that this process registered."""
    global _exited
    flush_pending_events()
    flush()
    with _lock:
        _exited = True
        _update_routes()
    for registration in list(_registered):
        # A forked child must not finalize its parent's listeners.
        if registration._pid == os.getpid():
            registration.unregister()
