"""Connecting an event to the earlier one that it completes, across tracks and processes.

An end completes a begin, a deallocation completes an allocation, and a device time completes a
kernel's launch. Here "begin" and "end" cover all the pairs of `kprof.events.paired_event`.
"""

from typing import Any, Generic, TypeAlias, TypeVar

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.common.devices import HOST_INDEXES, SPACE_SHIFT

T = TypeVar("T")
Track: TypeAlias = tuple[int, int]  # (pid, track_id)
SectionKey: TypeAlias = tuple[int, int]  # (pid, section_id)

KERNEL_BEGIN_TYPES = (
    ev.BeginParallelForEvent,
    ev.BeginParallelReduceEvent,
    ev.BeginParallelScanEvent,
)
#: The begins of the spans that nest on a track.
NESTING_BEGIN_TYPES = frozenset(KERNEL_BEGIN_TYPES) | {
    ev.BeginFenceEvent,
    ev.PushRegionEvent,
    ev.BeginDeepCopyEvent,
    ev.BeginCompileEvent,
}
BEGIN_TYPES = NESTING_BEGIN_TYPES | {
    ev.AllocateDataEvent,
    ev.CreateProfileSectionEvent,
    ev.StartProfileSectionEvent,
}
#: Maps both types of each pair to the pair's begin type.
BEGIN_TYPE_OF: dict[type[ev.Event], type[ev.Event]] = {
    **{begin_type: begin_type for begin_type in BEGIN_TYPES},
    **{ev.paired_event(begin_type): begin_type for begin_type in BEGIN_TYPES},
}
END_TYPES = frozenset(BEGIN_TYPE_OF) - BEGIN_TYPES
_PAIRED_BY_EVENT_ID = frozenset([*KERNEL_BEGIN_TYPES, ev.BeginFenceEvent])
#: The ends for which `EventNames` has nothing to return and nothing to update.
_UNNAMED_END_TYPES = END_TYPES - {ev.DeallocateDataEvent, ev.DestroyProfileSectionEvent}


def track_of(event: ev.Event) -> Track:
    return event.pid, event.track_id


def _pair_key(event: Any, begin_type: type[ev.Event]) -> object:
    """Return a key that is the same for a begin and for its end."""
    if begin_type in _PAIRED_BY_EVENT_ID:
        return begin_type, event.pid, event.event_id
    if begin_type is ev.AllocateDataEvent:
        return begin_type, event.pid, event.alloc.space, event.alloc.ptr
    if begin_type is ev.CreateProfileSectionEvent or begin_type is ev.StartProfileSectionEvent:
        return begin_type, event.pid, event.section_id
    return begin_type, event.pid, event.track_id


class OpenPairs(Generic[T]):
    """Stores a value for each begin event, and returns it at the corresponding end event."""

    def __init__(self) -> None:
        # Each key has a stack of values, since pairs with the same key may nest.
        self._spans: BoundedDict[object, list[T | None]] = BoundedDict()
        # This needs no limit: it has one entry for each of the program's live allocations.
        self._allocations: dict[object, list[T | None]] = {}

    def open(self, event: ev.Event, value: T | None) -> None:
        """Store `value` for a begin event.

        Pass None for a begin that is of no interest, so that its end is not mistaken for the end
        of an enclosing span. None is stored only if there is such a span.
        """
        if value is None and not (self._spans or self._allocations):
            return
        begin_type = type(event)
        key = _pair_key(event, begin_type)
        stack = (self._allocations if begin_type is ev.AllocateDataEvent else self._spans).get(key)
        if stack is not None:
            stack.append(value)
        elif value is not None and begin_type is ev.AllocateDataEvent:
            self._allocations[key] = [value]
        elif value is not None:
            self._spans.put(key, [value])

    def close(self, event: ev.Event) -> T | None:
        """Remove and return the value that was stored for an end event's begin, or else None."""
        begin_type = BEGIN_TYPE_OF[type(event)]
        stacks = self._allocations if begin_type is ev.AllocateDataEvent else self._spans
        if not stacks:
            return None
        key = _pair_key(event, begin_type)
        stack = stacks.get(key)
        if stack is None:
            return None
        if len(stack) == 1:
            del stacks[key]
        return stack.pop()


class PendingLaunches(Generic[T]):
    """Stores a value for each kernel launched on a device, until its `DeviceTimeEvent` arrives."""

    def __init__(self) -> None:
        self._values: BoundedDict[tuple[int, int], T] = BoundedDict()  # by (pid, event_id)

    def add(self, event: Any, value: T) -> None:
        """Store `value` if `event` begins a kernel on a device. Ignore any other event."""
        if type(event) in KERNEL_BEGIN_TYPES and event.dev_id >> SPACE_SHIFT not in HOST_INDEXES:
            self._values.put((event.pid, event.event_id), value)

    def pop(self, event: ev.DeviceTimeEvent, default: T) -> T:
        """Remove and return the value that was stored for this kernel, or else `default`."""
        return self._values.pop((event.pid, event.event_id), default)


class EventNames:
    """A function that returns an event's names. It must be given every event, in order.

    An allocation or a deallocation has its label. A copy has the labels of its source and its
    destination. A section's start has the name that the section was created with. Other end
    events have none.
    """

    def __init__(self) -> None:
        self._section_names: BoundedDict[SectionKey, str] = BoundedDict()

    def __call__(self, event: ev.Event) -> tuple[str, ...]:
        if type(event) in _UNNAMED_END_TYPES:
            return ()
        if isinstance(event, ev.NamedEvent):
            if type(event) is ev.CreateProfileSectionEvent:
                self._section_names.put((event.pid, event.section_id), event.name)
            return (event.name,)
        if isinstance(event, ev.DataEvent):
            return (event.alloc.name,)
        if type(event) is ev.BeginDeepCopyEvent:
            return event.src.name, event.dst.name
        if type(event) is ev.StartProfileSectionEvent:
            name = self._section_names.get((event.pid, event.section_id))
            return () if name is None else (name,)
        if type(event) is ev.DestroyProfileSectionEvent:
            self._section_names.pop((event.pid, event.section_id), None)
        name = getattr(event, "name", None)  # a user's event type may have such a field
        return (name,) if isinstance(name, str) else ()
