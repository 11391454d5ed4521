"""Events as indented lines."""

from collections.abc import Iterator, Sequence

from kprof import events as ev
from kprof.common.text import visible
from kprof.listeners._pairs import FAMILY, NESTING, Bounded, Track, track_of

_DEEPEST = 20


class Layout:
    def __init__(self) -> None:
        self._depths: Bounded[Track, int] = Bounded()

    def indent(self, event: ev.Event) -> str:
        track, family = track_of(event), FAMILY.get(type(event))
        depth = self._depths.get(track, 0)
        if family in NESTING and family is type(event):
            self._depths.put(track, depth + 1)
        elif family in NESTING and depth:
            self._depths[track] = depth = depth - 1
            if not depth:
                del self._depths[track]
        return "  " * min(depth, _DEEPEST)


def text_of(event: ev.Event) -> str:
    return visible(str(event))  # the fields of a user's event may print anything


def listing(events: Sequence[ev.Event]) -> Iterator[str]:
    """Yield a numbered line for each event, which names its track if there are several."""
    tracks = set(map(track_of, events))
    several = len({pid for pid, _ in tracks}) > 1
    labels = {(pid, track): f"pid {pid} " * several + f"t{track} " for pid, track in tracks}
    width = max(map(len, labels.values())) if len(tracks) > 1 else 0
    ended = {FAMILY[kind] for kind in set(map(type, events)) if FAMILY.get(kind, kind) is not kind}
    layout, digits = Layout(), len(str(max(len(events) - 1, 0)))
    for index, event in enumerate(events):
        # If only begins were kept, they would seem to nest for ever.
        indent = layout.indent(event if FAMILY.get(type(event)) in ended else _instant(event))
        label = labels[track_of(event)].ljust(width) if width else ""
        yield f"{index:{digits + 2}}  {label}{indent}{text_of(event)}"


def _instant(event: ev.Event) -> ev.Event:
    return ev.Event(pid=event.pid, track_id=event.track_id)
