"""`EventSet`, and the code that turns any listener into a callback for each event type.

A slot is the name of the callback for one event type, such as `begin_parallel_for`. It is a field
of `EventSet`, or a method of a listener object. A listener object may also have the method
`on_span`, which gets whole spans.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs

from kprof import events as ev
from kprof.common.console import notify_once
from kprof.core.startup_filter import takes_startup, without_startup
from kprof.events._catalog import SLOTS
from kprof.events._edges import SpanEdge
from kprof.tracefile import layout as fmt
from kprof.tracefile.event_map import EVENT_OF

E = TypeVar("E", bound=ev.Event)
Callback: TypeAlias = Callable[[E], object]
Callbacks: TypeAlias = dict[type, Callback[Any]]
EventTypes: TypeAlias = tuple[type[ev.Event], ...]

USER_DEFINED = ev.Event  # The key in `Callbacks` that stands for all user-defined event types.
SPAN_EDGES = SpanEdge  # The key in `Callbacks` for the edges from which whole spans are made.
_SLOT_NAMES = tuple(SLOTS.values())
_OWN_KEYS = frozenset([*SLOTS, SPAN_EDGES])  # the types that are keys in `Callbacks` themselves
_SPAN_METHOD = "on_span"
_EDGE_KINDS = (fmt.BEGIN, fmt.END, fmt.SECTION_START, fmt.SECTION_STOP)


def check_callback(slot: str, callback: object) -> None:
    """Raise TypeError unless `callback` can be called with one event. `slot` is for the message."""
    argument = "span" if slot == _SPAN_METHOD else "event"
    if not callable(callback):
        raise TypeError(f"{slot} must be a function that takes the {argument}, not {callback!r}")
    if inspect.isfunction(callback) or inspect.ismethod(callback):
        if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
            raise TypeError(
                f"{slot} would never run: make it a plain function, with no async or yield"
            )
        try:
            inspect.signature(callback, follow_wrapped=False).bind(None)
        except TypeError as error:
            raise TypeError(f"{slot} must take one argument, the {argument}: {error}") from None


def _nearest_slot(name: str, cutoff: float = 0.0) -> str | None:
    """Return the slot whose name is most like `name`, if their similarity reaches `cutoff`."""
    matches = difflib.get_close_matches(name.lower(), _SLOT_NAMES, 1, cutoff)
    return matches[0] if matches else None


@attrs.define(kw_only=True, on_setattr=attrs.setters.NO_OP)
class EventSet:
    """One optional callback for each type of event. A callback is called with the event."""

    begin_parallel_for: Callback[ev.BeginParallelForEvent] | None = None
    end_parallel_for: Callback[ev.EndParallelForEvent] | None = None
    begin_parallel_reduce: Callback[ev.BeginParallelReduceEvent] | None = None
    end_parallel_reduce: Callback[ev.EndParallelReduceEvent] | None = None
    begin_parallel_scan: Callback[ev.BeginParallelScanEvent] | None = None
    end_parallel_scan: Callback[ev.EndParallelScanEvent] | None = None
    begin_fence: Callback[ev.BeginFenceEvent] | None = None
    end_fence: Callback[ev.EndFenceEvent] | None = None
    allocate_data: Callback[ev.AllocateDataEvent] | None = None
    deallocate_data: Callback[ev.DeallocateDataEvent] | None = None
    begin_deep_copy: Callback[ev.BeginDeepCopyEvent] | None = None
    end_deep_copy: Callback[ev.EndDeepCopyEvent] | None = None
    create_profile_section: Callback[ev.CreateProfileSectionEvent] | None = None
    start_profile_section: Callback[ev.StartProfileSectionEvent] | None = None
    stop_profile_section: Callback[ev.StopProfileSectionEvent] | None = None
    destroy_profile_section: Callback[ev.DestroyProfileSectionEvent] | None = None
    push_region: Callback[ev.PushRegionEvent] | None = None
    pop_region: Callback[ev.PopRegionEvent] | None = None
    profile_event: Callback[ev.ProfileEvent] | None = None
    begin_compile: Callback[ev.BeginCompileEvent] | None = None
    end_compile: Callback[ev.EndCompileEvent] | None = None
    device_time: Callback[ev.DeviceTimeEvent] | None = None
    dual_view_modify: Callback[ev.DualViewModifyEvent] | None = None
    dual_view_sync: Callback[ev.DualViewSyncEvent] | None = None
    declare_metadata: Callback[ev.DeclareMetadataEvent] | None = None

    if not TYPE_CHECKING:  # hidden so that type checkers check against the fields above

        def __init__(self, **callbacks):
            for slot, callback in (dict.fromkeys(_SLOT_NAMES) | callbacks).items():
                setattr(self, slot, callback)

        def __setattr__(self, slot, callback):
            if slot not in _SLOT_NAMES:
                raise TypeError(f"no slot is named {slot!r}; did you mean {_nearest_slot(slot)!r}?")
            if callback is not None:
                check_callback(slot, callback)
            object.__setattr__(self, slot, callback)


def slot_of(event_type: type[ev.Event]) -> str:
    """Return the slot for a built-in event type, or raise TypeError."""
    name = ev.get_name(event_type)
    if event_type not in SLOTS:
        raise TypeError(f"{name} has no slot; pass one of kprof.events.ALL_EVENT_TYPES")
    return SLOTS[event_type]


def get_callback_from_eventset(event_type: type[E], event_set: EventSet) -> Callback[E] | None:
    """Return the callback that `event_set` holds for `event_type`."""
    callback: Callback[E] | None = getattr(event_set, slot_of(event_type))
    return callback


class SelfFilteringListener:
    """A listener that does its own filtering by the types passed to `register`.

    Its matcher has state, and must see every event, including those that are then filtered out.
    """

    def _on_events_lost(self, reason: str, cause: Exception | None = None) -> None:
        """Called when the listener has missed some events, with the reason."""

    def _callbacks(self, types: EventTypes) -> Callbacks:
        """Return the callbacks to register. `types` is what the user asked for; () means all."""
        raise NotImplementedError


def callbacks_of(listener: object, types: Iterable[type[ev.Event]] = ()) -> Callbacks:
    """Return a listener's callback for each of `types` that it handles; no types means all.

    Raises TypeError, with advice, if it is not a valid listener or would never be called.
    """
    callbacks = _chosen_callbacks(listener, checked_types(types))
    return callbacks if takes_startup(listener) else without_startup(callbacks)


def _chosen_callbacks(listener: object, types: EventTypes) -> Callbacks:
    if isinstance(listener, type):
        raise TypeError(f"{listener.__name__} is a class; register {listener.__name__}() instead")
    if not isinstance(listener, EventSet):
        _refuse_misspelt_slots(listener)
    methods = _slot_methods(listener)
    takes_events = bool(methods) or callable(listener)
    spans = _span_callbacks(listener, types, takes_events)
    if methods or isinstance(listener, EventSet):
        wanted = _built_in_types(types)
        chosen = {event_type: methods[event_type] for event_type in wanted if event_type in methods}
    elif isinstance(listener, SelfFilteringListener):
        return listener._callbacks(types) | spans
    elif callable(listener):
        check_callback("a listener", listener)
        return callbacks_for_function(listener, types) | spans
    elif spans:
        return spans
    elif _has_span_method(listener):
        raise TypeError(
            f"this listener would get no span, since {types[0].__name__} neither begins nor ends "
            "one; register it with no types, or with one such as BeginEvent"
        )
    else:
        raise TypeError(_no_slot_message(listener))
    if not (chosen or spans):
        if wanted:
            fix = f"give it a callback such as {SLOTS[wanted[0]]}"
        else:
            fix = f"{types[0].__name__} has no slot, so register a function for it"
        raise TypeError(f"this listener would get no event; {fix}")
    return chosen | spans


def _has_span_method(listener: object) -> bool:
    # `dir` leaves out what a catch-all `__getattr__` would supply.
    return _SPAN_METHOD in dir(listener) and getattr(listener, _SPAN_METHOD) is not None


def _span_callbacks(listener: object, types: EventTypes, takes_events: bool) -> Callbacks:
    """Return the callback that feeds the listener's `on_span`, if it has one and `types` allow.

    A listener that `takes_events` may have a helper of that name with other arguments, since the
    name once meant nothing to kprof. That gets a notice, and not an error.
    """
    if not _has_span_method(listener):
        return {}
    on_span = getattr(listener, _SPAN_METHOD)
    try:
        check_callback(_SPAN_METHOD, on_span)
    except TypeError as error:
        if not takes_events:
            raise
        if callable(on_span):
            notify_once(f"the listener {type(listener).__qualname__} gets no spans, as {error}")
        return {}
    categories = {
        category
        for (kind, category), event_type in EVENT_OF.items()
        if kind in _EDGE_KINDS and (not types or issubclass(event_type, types))
    }
    if not categories:
        return {}
    if not types:
        categories.add(fmt.LOOP)  # it has no events

    from kprof.core.finished_spans import SpanAssembler

    return {SPAN_EDGES: SpanAssembler(on_span, categories).add}


def callbacks_for_function(callback: Callback[Any], types: EventTypes) -> Callbacks:
    """Return callbacks that pass one function the events of `types`, or all events if it is ()."""

    def call_if_wanted(event: ev.Event) -> None:
        if isinstance(event, types):
            callback(event)

    callbacks: Callbacks = dict.fromkeys(_built_in_types(types), callback)
    if not types or not all(event_type in SLOTS for event_type in types):
        callbacks[USER_DEFINED] = call_if_wanted if types else callback
    return callbacks


def callback_for(callbacks: Callbacks, event: ev.Event | SpanEdge) -> Callback[Any] | None:
    """Return the callback for an event's type, or for an edge, if there is one."""
    return callbacks.get(type(event) if type(event) in _OWN_KEYS else USER_DEFINED)


def checked_types(types: Iterable[type[ev.Event]]) -> EventTypes:
    """Return `types` as a tuple, or raise TypeError if one is not a valid event type."""
    types = tuple(types)
    for event_type in types:
        ev.get_name(event_type)  # raises TypeError unless it is an event class
        if event_type not in SLOTS:
            check_user_type(event_type)
    return types


def check_user_type(event_type: type[ev.Event]) -> None:
    """Raise TypeError if a user's event type derives from a built-in one.

    Listeners pair the built-in begins and ends, so a user's event must not be mistaken for one.
    """
    if issubclass(event_type, ev.ALL_EVENT_TYPES):
        raise TypeError(
            f"{event_type.__name__} is or derives from a built-in event type, which only kprof "
            "may emit. Derive your own events from kprof.events.Event or another trait, "
            "and use kprof.region, kernel or mark for the built-in ones"
        )


def has_slots(listener: object) -> bool:
    """Whether an object has any attribute that is named after a slot, or `on_span`."""
    return not set(dir(listener)).isdisjoint([*_SLOT_NAMES, _SPAN_METHOD])


def _built_in_types(types: EventTypes) -> list[type[ev.Event]]:
    """Return the built-in event types that are among `types` or derive from them; all for ()."""
    return [built_in for built_in in SLOTS if not types or issubclass(built_in, types)]


def _slot_methods(listener: object) -> Callbacks:
    """Return the listener's callback for each slot that it has filled, after checking it."""
    names = set(dir(listener))
    methods = {
        event_type: callback
        for event_type, slot in SLOTS.items()
        if slot in names and (callback := getattr(listener, slot)) is not None
    }
    for event_type, callback in methods.items():
        check_callback(SLOTS[event_type], callback)
    return methods


def _method_names(listener: object) -> list[str]:
    """Return the names of the listener's public methods, without running any property."""
    public = (name for name in dir(listener) if not name.startswith("_"))
    return [name for name in public if callable(inspect.getattr_static(listener, name, None))]


def _refuse_misspelt_slots(listener: object) -> None:
    """Raise TypeError if a method's name looks like a misspelt slot, since it would never run."""
    names = _method_names(listener)
    for name in names:
        slot = None if name in _SLOT_NAMES else _nearest_slot(name, cutoff=0.85)
        if slot and slot not in names:
            raise TypeError(
                f"{type(listener).__name__}.{name} is not a slot; did you mean {slot!r}? "
                "If it is a helper, start its name with an underscore"
            )


def _no_slot_message(listener: object) -> str:
    """Return the error message for an object that is not a listener, with a likely fix."""
    message = f"{listener!r} is not a listener: it is not callable, and has no slot method"
    for name in _method_names(listener):
        for slot in difflib.get_close_matches(name.lower(), [*_SLOT_NAMES, _SPAN_METHOD], 1, 0.6):
            return f"{message}. It has {name!r}; did you mean {slot!r}?"
    return (
        f"{message}, such as 'begin_parallel_for', nor 'on_span'. "
        "Pass a function or a kprof.EventSet"
    )
