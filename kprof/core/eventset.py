"""`EventSet`, and turning any listener into a callback for each event type."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs

from kprof import events as ev
from kprof.events._catalog import SLOTS

E = TypeVar("E", bound=ev.Event)
Callback: TypeAlias = Callable[[E], object]
Callbacks: TypeAlias = dict[type[ev.Event], Callback[Any]]
Types: TypeAlias = tuple[type[ev.Event], ...]

USER_DEFINED = ev.Event  # in `Callbacks`, the one key for all types that users define
_SLOT_NAMES = tuple(SLOTS.values())


def check_callback(slot: str, callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"{slot} must be a function that takes the event, not {callback!r}")
    if inspect.isfunction(callback) or inspect.ismethod(callback):
        if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
            raise TypeError(
                f"{slot} would never run: make it a plain function, with no async or yield"
            )
        try:
            inspect.signature(callback, follow_wrapped=False).bind(None)
        except TypeError as error:
            raise TypeError(f"{slot} must take one argument, the event: {error}") from None


def _nearest_slot(name: str, cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), _SLOT_NAMES, 1, cutoff)), None)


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

    if not TYPE_CHECKING:  # type checkers see the fields; a running program gets these errors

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
    name = ev.get_name(event_type)
    if event_type not in SLOTS:
        raise TypeError(f"{name} has no slot; pass one of kprof.events.ALL_EVENT_TYPES")
    return SLOTS[event_type]


def get_callback_from_eventset(event_type: type[E], event_set: EventSet) -> Callback[E] | None:
    """Return the callback that `event_set` holds for `event_type`."""
    callback: Callback[E] | None = getattr(event_set, slot_of(event_type))
    return callback


class Selective:
    """A listener that applies `register`'s types itself, as its matcher must see every event."""

    def _note_loss(self, reason: str, cause: Exception | None = None) -> None:
        """Hear that it has not been given some events that it should have."""

    def _callbacks(self, types: Types) -> Callbacks:
        raise NotImplementedError


def callbacks_of(listener: object, types: Iterable[type[ev.Event]] = ()) -> Callbacks:
    """Return a listener's callback for each of `types` that it handles, or refuse it."""
    types = checked_types(types)
    if isinstance(listener, type):
        raise TypeError(f"{listener.__name__} is a class; register {listener.__name__}() instead")
    if not isinstance(listener, EventSet):
        _refuse_misspelt_slots(listener)
    found = _slot_methods(listener)
    if found or isinstance(listener, EventSet):
        wanted = _built_in(types)
        chosen = {event_type: found[event_type] for event_type in wanted if event_type in found}
    elif isinstance(listener, Selective):
        return listener._callbacks(types)
    elif callable(listener):
        check_callback("a listener", listener)
        return for_types(listener, types)
    else:
        raise TypeError(_no_slot_message(listener))
    if not chosen:
        fix = (
            f"give it a callback such as {SLOTS[wanted[0]]}"
            if wanted
            else f"{types[0].__name__} has no slot, so register a function for it"
        )
        raise TypeError(f"this listener would get no event; {fix}")
    return chosen


def for_types(callback: Callback[Any], types: Types) -> Callbacks:
    """Return the callbacks that give one function the events of `types`, or all events."""

    def if_wanted(event: ev.Event) -> None:
        if isinstance(event, types):
            callback(event)

    callbacks: Callbacks = dict.fromkeys(_built_in(types), callback)
    if not types or not all(event_type in SLOTS for event_type in types):
        callbacks[USER_DEFINED] = if_wanted if types else callback
    return callbacks


def callback_for(callbacks: Callbacks, event: ev.Event) -> Callback[Any] | None:
    return callbacks.get(type(event) if type(event) in SLOTS else USER_DEFINED)


def checked_types(types: Iterable[type[ev.Event]]) -> Types:
    types = tuple(types)
    for event_type in types:
        ev.get_name(event_type)
        if event_type not in SLOTS:
            check_user_type(event_type)
    return types


def check_user_type(event_type: type[ev.Event]) -> None:
    """A user's event must not pass for one of kprof's: listeners pair those."""
    if issubclass(event_type, ev.ALL_EVENT_TYPES):
        raise TypeError(
            f"kprof emits no {event_type.__name__} for you: derive your own events from "
            "kprof.events.Event or another trait, and use kprof.region, kernel or mark for kprof's"
        )


def has_slots(listener: object) -> bool:
    return not set(dir(listener)).isdisjoint(_SLOT_NAMES)


def _built_in(types: Types) -> list[type[ev.Event]]:
    return [known for known in SLOTS if not types or issubclass(known, types)]


def _slot_methods(listener: object) -> Callbacks:
    names = set(dir(listener))
    found = {
        event_type: callback
        for event_type, slot in SLOTS.items()
        if slot in names and (callback := getattr(listener, slot)) is not None
    }
    for event_type, callback in found.items():
        check_callback(SLOTS[event_type], callback)
    return found


def _method_names(listener: object) -> list[str]:
    public = (name for name in dir(listener) if not name.startswith("_"))
    return [name for name in public if callable(inspect.getattr_static(listener, name, None))]


def _refuse_misspelt_slots(listener: object) -> None:
    """Refuse a method named nearly like a slot that the listener lacks: it would never run."""
    names = _method_names(listener)
    for name in names:
        slot = None if name in _SLOT_NAMES else _nearest_slot(name, cutoff=0.85)
        if slot and slot not in names:
            raise TypeError(
                f"{type(listener).__name__}.{name} is not a slot; did you mean {slot!r}? "
                "If it is a helper, start its name with an underscore"
            )


def _no_slot_message(listener: object) -> str:
    message = f"{listener!r} is not a listener: it is not callable, and has no slot's method"
    for name in _method_names(listener):
        if slot := _nearest_slot(name, cutoff=0.6):
            return f"{message}. It has {name!r}; did you mean {slot!r}?"
    return f"{message}, such as 'begin_parallel_for'. Pass a function or a kprof.EventSet"
