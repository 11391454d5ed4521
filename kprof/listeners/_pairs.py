"""Finding the begin that an end belongs to, over many tracks and processes, in bounded memory."""

from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

from kprof import events as ev
from kprof.common.devices import HOST_INDEXES, SPACE_SHIFT

K = TypeVar("K")
T = TypeVar("T")
Track: TypeAlias = tuple[int, int]  # a pid and a `track_id`

KERNELS = (ev.BeginParallelForEvent, ev.BeginParallelReduceEvent, ev.BeginParallelScanEvent)
#: The begins of the spans that nest on a track.
NESTING = frozenset(
    [*KERNELS, ev.BeginFenceEvent, ev.PushRegionEvent, ev.BeginDeepCopyEvent, ev.BeginCompileEvent]
)
OPENERS = NESTING | {
    ev.AllocateDataEvent,
    ev.CreateProfileSectionEvent,
    ev.StartProfileSectionEvent,
}
#: {a type that opens or closes a pair: the type that opens it}
FAMILY: dict[type[ev.Event], type[ev.Event]] = {
    **{opener: opener for opener in OPENERS},
    **{ev.paired_event(opener): opener for opener in OPENERS},
}
CLOSERS = frozenset(FAMILY) - OPENERS
_NUMBERED = frozenset([*KERNELS, ev.BeginFenceEvent])
_NAMELESS = CLOSERS - {ev.DeallocateDataEvent, ev.DestroyProfileSectionEvent}
# No event says that a thread or task has died inside a span, or that a device time will not come.
LIMIT = 100_000


class Bounded(dict[K, T]):
    """A table that forgets its oldest entries."""

    def put(self, key: K, value: T) -> T:
        self[key] = value
        if len(self) > LIMIT:
            for oldest in list(islice(self, LIMIT // 16 + 1)):  # one at a time would be quadratic
                del self[oldest]
        return value


def track_of(event: ev.Event) -> Track:
    return event.pid, event.track_id


def _key(event: Any, family: type[ev.Event]) -> object:
    if family in _NUMBERED:
        return family, event.pid, event.event_id
    if family is ev.AllocateDataEvent:
        return family, event.pid, event.alloc.space, event.alloc.ptr
    if family is ev.CreateProfileSectionEvent or family is ev.StartProfileSectionEvent:
        return family, event.pid, event.section_id
    return family, event.pid, event.track_id


class Pairs(Generic[T]):
    """Carries a value from a begin to its end. None stands for a begin that was not chosen."""

    def __init__(self) -> None:
        self._spans: Bounded[object, list[T | None]] = Bounded()
        self._blocks: dict[object, list[T | None]] = {}  # the program's memory bounds these

    def open(self, event: ev.Event, value: T | None) -> None:
        family = type(event)
        if value is None and not (self._spans or self._blocks):
            return
        key = _key(event, family)
        stack = (self._blocks if family is ev.AllocateDataEvent else self._spans).get(key)
        if stack is not None:
            stack.append(value)
        elif value is not None and family is ev.AllocateDataEvent:
            self._blocks[key] = [value]
        elif value is not None:
            self._spans.put(key, [value])

    def close(self, event: ev.Event) -> T | None:
        family = FAMILY[type(event)]
        table = self._blocks if family is ev.AllocateDataEvent else self._spans
        if not table or (stack := table.get(key := _key(event, family))) is None:
            return None
        if len(stack) == 1:
            del table[key]
        return stack.pop()


class Launches(Generic[T]):
    """Carries a value from a kernel's launch on a device to its `DeviceTimeEvent`."""

    def __init__(self) -> None:
        self._waiting: Bounded[tuple[int, int], T] = Bounded()

    def note(self, event: Any, value: T) -> None:
        if type(event) in KERNELS and event.dev_id >> SPACE_SHIFT not in HOST_INDEXES:
            self._waiting.put((event.pid, event.event_id), value)

    def take(self, event: ev.DeviceTimeEvent, default: T) -> T:
        return self._waiting.pop((event.pid, event.event_id), default)


class Names:
    """Gives each event its names: a block's label, a copy's two, or that of a section it starts."""

    def __init__(self) -> None:
        self._sections: Bounded[tuple[int, int], str] = Bounded()

    def __call__(self, event: ev.Event) -> tuple[str, ...]:
        if type(event) in _NAMELESS:
            return ()
        if isinstance(event, ev.NamedEvent):
            if type(event) is ev.CreateProfileSectionEvent:
                self._sections.put((event.pid, event.section_id), event.name)
            return (event.name,)
        if isinstance(event, ev.DataEvent):
            return (event.alloc.name,)
        if type(event) is ev.BeginDeepCopyEvent:
            return event.src.name, event.dst.name
        if type(event) is ev.StartProfileSectionEvent:
            name = self._sections.get((event.pid, event.section_id))
            return () if name is None else (name,)
        if type(event) is ev.DestroyProfileSectionEvent:
            self._sections.pop((event.pid, event.section_id), None)
        name = getattr(event, "name", None)
        return (name,) if isinstance(name, str) else ()
