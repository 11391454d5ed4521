"""The process's own event set, and its registered listeners."""

import atexit
import copy
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from kprof.core import detailed_events, kokkos
from kprof.core.backend import announce_fallback, engine
from kprof.core.eventset import (
    USER_DEFINED,
    Callback,
    Callbacks,
    E,
    EventSet,
    Selective,
    callbacks_of,
    check_user_type,
    slot_of,
)
from kprof.core.faults import FaultReporter
from kprof.core.notices import notify
from kprof.core.stopping import settle
from kprof.events import Event
from kprof.events._catalog import SLOTS
from kprof.tracefile import layout
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF

L = TypeVar("L")


class _Subscription:
    """A listener's callbacks, in the engine's form: [since, callback, reporter] for each type."""

    def __init__(self, callbacks: Callbacks, reporter: FaultReporter, since: int) -> None:
        self.since = since
        self.entries = {kind: [since, callback, reporter] for kind, callback in callbacks.items()}

    def cancel(self) -> None:
        """Stop at once, even in the middle of an event's delivery."""
        for entry in self.entries.values():
            entry[0] = 0


class Registration(Generic[L]):
    """A registered listener. As a context manager, it yields the listener and unregisters it."""

    def __init__(self, listener: L, callbacks: Callbacks) -> None:
        self.listener = listener
        self._pid = os.getpid()
        self._reporter = FaultReporter(listener)
        self._subscription = _Subscription(callbacks, self._reporter, engine.next_epoch())

    def unregister(self) -> None:
        """Stop delivery, then call the listener's `finalize()` if it has one. Safe to repeat."""
        settle()
        flush()
        if self._withdraw():
            self._reporter.finalize(self.listener)

    def _narrow(self, wanted: Callbacks) -> None:
        """Stop the delivery of other types, and keep that of open spans' ends."""
        with _lock:
            entries = self._subscription.entries
            self._subscription.entries = {kind: entries[kind] for kind in entries if kind in wanted}
            _publish()

    def _withdraw(self) -> bool:
        with _lock:
            if _registered.pop(self, None) is None:
                return False
            self._subscription.cancel()
            _publish()
        return True

    def __enter__(self) -> L:
        return self.listener

    def __exit__(self, *exception: object) -> None:
        self.unregister()


_lock = threading.RLock()  # never held while a listener runs
_own_set = EventSet()
_own: _Subscription | None = None
_registered: dict[Registration[Any], _Subscription] = {}
_changes = 0
_exited = False
_user_events_wanted = False


def register(listener: L, *types: type[Event]) -> Registration[L]:
    """Deliver events to `listener`, until the result's `unregister()`.

    A listener is an `EventSet`, an object with methods named like its slots, or a callable.
    `types`, which may be traits, narrow what it gets. It gets an end only if it got the begin.
    """
    registration = Registration(listener, callbacks_of(listener, types))
    announce_fallback()
    with _lock:
        _registered[registration] = registration._subscription
        _publish()
    return registration


def emit(event: Event) -> None:
    """Give listeners an event of a type of your own. It is not stored in any trace.

    They get a copy, with its `time_ns`, `pid` and `track_id` filled in.
    """
    _check_emitted(type(event))  # type: ignore[arg-type]
    if _user_events_wanted:
        detailed_events.emit_custom(event)


@functools.lru_cache(maxsize=1024)
def _check_emitted(event_type: type[Any]) -> None:
    if not issubclass(event_type, Event):
        found = "a class" if issubclass(event_type, type) else f"a {event_type.__name__}"
        raise TypeError(
            f"kprof.emit needs an instance of a subclass of kprof.events.Event, not {found}"
        )
    check_user_type(event_type)
    for cls in event_type.__mro__[:-1]:
        if issubclass(cls, Event) and "__attrs_attrs__" not in vars(cls):
            raise TypeError(f"decorate the event class {cls.__name__} with @attrs.frozen")


def get_callbacks() -> EventSet:
    """Return a copy of the process's own event set."""
    return copy.copy(_own_set)


def set_callbacks(event_set: EventSet) -> None:
    """Replace the process's own event set, which runs before the registered listeners."""
    global _own_set, _own
    if not isinstance(event_set, EventSet):
        raise TypeError(f"expected a kprof.EventSet, not {event_set!r}; or use kprof.register")
    event_set = copy.copy(event_set)
    callbacks = {
        t: call for t, slot in SLOTS.items() if (call := getattr(event_set, slot)) is not None
    }
    if callbacks:
        announce_fallback()
    if _own:
        settle()
    flush()
    with _lock:
        # Changing one slot inside a span must not cost the set that span's end.
        since = _own.since if _own else engine.next_epoch()
        if _own:
            _own.cancel()
        _own = _Subscription(callbacks, FaultReporter(event_set), since) if callbacks else None
        _own_set = event_set
        _publish()


def get_callback_setter(event_type: type[E]) -> Callable[[Callback[E] | None], None]:
    """Return a function that sets the process's own callback for `event_type`; None clears it."""
    slot = slot_of(event_type)

    def set_callback(callback: Callback[E] | None) -> None:
        with _lock:
            event_set = get_callbacks()
            setattr(event_set, slot, callback)
            set_callbacks(event_set)

    return set_callback


def flush() -> None:
    """Deliver what compiled code has queued."""
    if missed := engine.flush():
        reason = (
            f"missed {missed:,} events from compiled code or allocators, as their queue was full. "
            "Record a trace, which has no such limit, and replay it."
        )
        for registration in list(_registered):
            if isinstance(registration.listener, Selective):
                registration.listener._note_loss(reason)
        notify(f"listeners {reason}")


def _publish() -> None:
    global _changes, _user_events_wanted
    _changes += 1
    published = None
    while published != _changes:  # a finalizer may register or unregister while this runs
        published = _changes
        subscriptions = [] if _exited else [*([_own] if _own else []), *_registered.copy().values()]
        routes: dict[int, tuple[type, bytes, tuple[list[Any], ...]]] = {}
        for (kind, category), event_type in EVENT_OF.items():
            entries = tuple(s.entries[event_type] for s in subscriptions if event_type in s.entries)
            if entries:
                routes[kind * 256 + category] = (event_type, ATTRIBUTES_OF[event_type], entries)
        users = tuple(s.entries[USER_DEFINED] for s in subscriptions if USER_DEFINED in s.entries)
        if users:
            routes[layout.CUSTOM * 256] = (Event, b"", users)
        _user_events_wanted = bool(users)
        engine.set_routes(routes, _on_error)
        kokkos.offer("listeners", bool(routes))


def _on_error(entry: list[Any], error: BaseException) -> None:
    entry[2].handle(error)


@atexit.register
def _stop_delivery() -> None:
    global _exited
    settle()
    flush()
    with _lock:
        _exited = True
        _publish()
    for registration in list(_registered):
        if registration._pid == os.getpid():  # a forked child must not finish its parent's work
            registration.unregister()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
