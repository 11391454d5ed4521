"""Spans, pushed regions, marks and sections."""

import itertools
import sys
from typing import TypeAlias

from kprof.core.naming import checked_name
from kprof.core.pyengine import sinks, state, tracks
from kprof.core.pyengine.delivery import Builder, can_hear, deliver
from kprof.core.pyengine.tracks import Frame, Track
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label

owners = itertools.count(1)
_event_ids = itertools.count(1)
_NOBODY = -1  # owns a span that could not be closed, which the span round it then closes


class Span:
    """A reusable context manager. With no `file`, each entry looks at its caller."""

    __slots__ = (
        "_bytes",
        "_category",
        "_dev_id",
        "_file",
        "_flops",
        "_line",
        "_name",
        "_owner",
        "_subject",
    )

    def __init__(
        self,
        category: int,
        name: str,
        dev_id: int = 0,
        file: str | None = None,
        line: int = 0,
        bytes: int = -1,
        flops: int = -1,
        subject: int = 0,
        /,
    ) -> None:
        self._category, self._name, self._dev_id = category, name, dev_id
        self._file, self._line = file, line
        self._bytes, self._flops = bytes, flops  # negative if not declared
        self._subject = subject
        self._owner = next(owners)

    def __enter__(self) -> None:
        if state.recording or state.listening:
            open_span(self, self._owner, _label(self))

    def __exit__(self, *exception: object) -> None:
        close_span(self._owner, 0)

    def _leave(self, flags: int) -> None:
        """Leave as `__exit__` does, with flags on the end."""
        close_span(self._owner, flags)


Fields: TypeAlias = tuple[tuple[int, int | Span], ...]  # tags and values; a span gives its label


def _label(span: Span) -> tuple[int, Label | None]:
    """Return a span's label. Call it straight from a function that the user called."""
    if not state.recording:
        return sinks.NO_LABEL
    file, line = span._file, span._line
    if file is None:
        caller = sys._getframe(1).f_back
        file, line = (caller.f_code.co_filename, caller.f_lineno or 0) if caller else ("", 0)
    return sinks.intern(Label(span._category, span._dev_id, span._name, file, line))


def open_call(span: Span, owner: int) -> None:
    """Open the span of a hooked call."""
    open_span(span, owner, _label(span), fmt.BEGIN_HOOK)


def open_span(
    span: Span,
    owner: int,
    label: tuple[int, Label | None],
    origin: int = 0,
    details: Fields = (),
    build: Builder | None = None,
) -> tuple[int, int]:
    """Return the span's event id and epoch."""
    track = tracks.current()
    if len(track.frames) >= fmt.MAX_DEPTH:
        if owner:
            track.overflow += 1
        else:
            track.silent += 1
        sinks.drop_span()
        return 0, 0
    category, epoch, heard = span._category, state.live_epoch(), can_hear()
    event_id = next(_event_ids) if fmt.is_numbered(category) else 0
    flags = origin | (0 if owner else fmt.BEGIN_PUSHED) | (fmt.BEGIN_NUMBERED if event_id else 0)
    declared = ((fmt.FIELD_BYTES, span._bytes), (fmt.FIELD_FLOPS, span._flops))
    fields, mentioned = _resolved(details) if details else ((), ())
    fields = (*[field for field in declared if field[1] >= 0], *fields)
    context = tracks.context_of(track)
    frame = Frame(
        owner, span._subject, category, label, event_id, epoch, heard, context, track.silent
    )
    track.silent = 0
    try:
        upto = epoch if label[0] else 0
        time_ns = sinks.write(
            fmt.BEGIN, flags, label, context, upto, event_id, fields,
            stack=track.frames, frame=frame, mentioned=mentioned,
        )  # fmt: skip
        if heard:
            told = build or span._name
            deliver(fmt.BEGIN, category, time_ns, track, epoch, told, span._dev_id, event_id)
    except BaseException:
        if owner and any(other is frame for other in track.frames):
            close_span(owner, 0)
        raise
    return event_id, epoch


def open_detailed(span: Span, fields: Fields, build: Builder | None, /) -> tuple[int, int]:
    """Enter a span with more fields. Return its event id and epoch, which is 0 if it is unseen."""
    if not (state.recording or state.listening):
        return 0, 0
    return open_span(span, span._owner, _label(span), 0, fields, build)


def emit(kind: int, span: Span | None, fields: Fields, upto: int, build: Builder, /) -> None:
    """Emit an instant to those with `since <= upto`. With no span, it is only for listeners."""
    track, label = tracks.current(), _label(span) if span else sinks.NO_LABEL
    values, mentioned = _resolved(fields)
    context = tracks.context_of(track)
    time_ns = sinks.write(
        kind, 0, label, context, label[0] and upto, 0, values, mentioned=mentioned
    )
    if can_hear():
        deliver(kind, span._category if span else 0, time_ns, track, upto, build)


def _resolved(
    fields: Fields,
) -> tuple[tuple[tuple[int, int], ...], tuple[tuple[int, Label | None], ...]]:
    """Return the fields with label ids in place of spans, and those labels."""
    labels = {tag: _label(value) for tag, value in fields if isinstance(value, Span)}
    values = ((tag, labels[tag][0] if isinstance(v, Span) else v) for tag, v in fields)
    return tuple(values), tuple(labels.values())


def close_span(owner: int, flags: int) -> None:
    """Close the owner's innermost span on this track, and first whatever is open inside it."""
    track = tracks.current()
    if track.overflow:
        track.overflow -= 1
        return
    interrupt = None
    while own := next((frame for frame in reversed(track.frames) if frame.owner == owner), None):
        top = track.frames[-1]
        try:
            _end_top(track, flags if top is own else fmt.END_FORCED)
        except (RecursionError, MemoryError):  # trying again would not help
            own.owner = _NOBODY
            raise
        except BaseException as raised:
            interrupt = raised
        if top is own and not (track.frames and track.frames[-1] is top):
            break
    if interrupt is not None:
        raise interrupt


def _end_top(track: Track, flags: int) -> None:
    frame = track.frames[-1]
    track.silent = frame.silent_below
    upto = frame.epoch if frame.label[0] else 0
    time_ns = sinks.write(
        fmt.END, flags, frame.label, tracks.context_of(track), upto, stack=track.frames
    )
    if frame.heard and can_hear():
        deliver(fmt.END, frame.category, time_ns, track, frame.epoch, event_id=frame.event_id)


def push_region(name: str) -> None:
    """Begin a region, which the next `pop_region` ends."""
    checked_name("push_region", name)
    if state.recording or state.listening:
        span = Span(fmt.REGION, name)
        open_span(span, 0, _label(span))
    else:
        tracks.current().silent += 1  # so that its pop is no stray, should recording start


def pop_region() -> None:
    """End the region of the last `push_region` on this track."""
    track = tracks.current()
    if track.silent:
        track.silent -= 1
    elif track.frames and not track.frames[-1].owner:
        _end_top(track, 0)
    elif (label := _label(Span(fmt.REGION, "")))[0]:
        sinks.write(fmt.STRAY_POP, 0, label, tracks.context_of(track), state.live_epoch())


def mark(name: str) -> None:
    """Note that something happened at this instant."""
    checked_name("mark", name)
    if epoch := state.live_epoch():
        track, label = tracks.current(), _label(Span(fmt.INSTANT, name))
        time_ns = sinks.write(fmt.MARK, 0, label, tracks.context_of(track), label[0] and epoch)
        if can_hear():
            deliver(fmt.MARK, fmt.INSTANT, time_ns, track, epoch, name)


def emit_section(
    kind: int, span: Span, section_id: int, after: int, upto: int, started_ns: int = -1, /
) -> int:
    """Emit a section's event to those with `after < since <= upto`, and return its time."""
    track, label = tracks.current(), _label(span)
    fields: tuple[tuple[int, int], ...] = ((fmt.FIELD_SECTION, section_id),)
    if started_ns >= 0:
        fields += ((fmt.FIELD_STARTED, started_ns),)
    context = tracks.context_of(track)
    time_ns = sinks.write(kind, 0, label, context, label[0] and upto, 0, fields, after)
    if can_hear():
        deliver(kind, span._category, time_ns, track, upto, span._name, 0, section_id, after)
    return time_ns


def set_paused(paused: bool) -> None:
    if state.paused != paused:
        state.paused = paused
        context = tracks.context_of(tracks.thread.track)
        sinks.write(fmt.PAUSE if paused else fmt.RESUME, 0, sinks.NO_LABEL, context, state.ALWAYS)
