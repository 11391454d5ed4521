"""The `Span` context manager, and the events of pushed regions, marks and sections."""

import itertools
import sys
from types import FrameType
from typing import Any, TypeAlias

from kprof.core.naming import checked_name
from kprof.core.pyengine import counters, delivery, sinks, state, tracks
from kprof.core.pyengine.delivery import Builder, deliver, deliver_edge, should_deliver
from kprof.core.pyengine.sinks import InternedLabel
from kprof.core.pyengine.tracks import Frame, Track
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label

#: The source of owner tokens. A span is closed by giving the token with which it was opened.
owners = itertools.count(1)
_event_ids = itertools.count(1)
# The owner of a span that could not be closed. It is closed along with the enclosing span.
_NO_OWNER = -1
_NUMBERED_CATEGORIES = frozenset(filter(fmt.is_numbered, range(fmt.LOOP)))
_WRAPPERS = ("hook.<locals>.hooked", "Proxy.__call__")  # those that `current_call` understands


class Span:
    """A reusable context manager that records a span each time it is entered.

    If `file` is None, each entry takes the file and line of the calling code. `bytes` and `flops`
    are negative if not declared. `subject` is the `id()` of the callable that it times, or 0.
    """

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
        self._category = category
        self._name = name
        self._dev_id = dev_id
        self._file = file
        self._line = line
        self._bytes = bytes
        self._flops = flops
        self._subject = subject  # keep this name: pickles of a `Section` use it
        self._owner = next(owners)

    def __enter__(self) -> None:
        if state.recording or state.listening:
            open_span(self, self._owner, _label(self))

    def __exit__(self, *exception: object) -> None:
        close_span(self._owner, 0)

    def _exit_with_flags(self, flags: int) -> None:
        """Exit as `__exit__` does, with END_* flags on the end record."""
        close_span(self._owner, flags)


# A record's extra fields, as (tag, value). A span as a value is stored as its label's id.
Fields: TypeAlias = tuple[tuple[int, int | Span], ...]


def _label(span: Span) -> InternedLabel:
    """Return a span's label.

    If the span has no file, this takes the location two frames up. So call it directly from the
    function that the user's code called.
    """
    if not state.recording:
        return sinks.NO_LABEL
    file, line = span._file, span._line
    if file is None:
        caller = sys._getframe(1).f_back
        file, line = (caller.f_code.co_filename, caller.f_lineno or 0) if caller else ("", 0)
    return sinks.intern(Label(span._category, span._dev_id, span._name, file, line))


def open_hooked_call(span: Span, owner: int) -> None:
    """Begin the span of a call to a hooked method."""
    open_span(span, owner, _label(span), fmt.BEGIN_HOOK)


def open_span(
    span: Span,
    owner: int,
    label: InternedLabel,
    origin: int = 0,
    extra_fields: Fields = (),
    build: Builder | None = None,
) -> tuple[int, int]:
    """Begin a span, and return its event id and epoch. Both are 0 if the stack is full.

    `owner` is the token that closes it, or 0 for a pushed region. `origin` is a BEGIN_* flag for
    how it was made. `build`, if given, makes the begin event for listeners.
    """
    track = tracks.current()
    if len(track.frames) >= fmt.MAX_DEPTH:
        if owner:
            track.too_deep_spans += 1
        else:
            track.unrecorded_pushes += 1
        sinks.drop_span()
        return 0, 0
    category = span._category
    epoch = sinks.live_epoch()
    delivered = should_deliver()
    event_id = next(_event_ids) if category in _NUMBERED_CATEGORIES else 0
    flags = origin | (0 if owner else fmt.BEGIN_PUSHED) | (fmt.BEGIN_NUMBERED if event_id else 0)
    fields, mentioned = _resolve_labels(extra_fields) if extra_fields else ((), ())
    if span._bytes >= 0 or span._flops >= 0:
        declared = ((fmt.FIELD_BYTES, span._bytes), (fmt.FIELD_FLOPS, span._flops))
        fields = (*[field for field in declared if field[1] >= 0], *fields)
    context = tracks.context_of(track)
    frame = Frame(
        owner,
        span._subject,
        category,
        label,
        event_id,
        epoch,
        delivered,
        context,
        track.unrecorded_pushes,
        counters.read() if counters.READERS else None,
    )
    track.unrecorded_pushes = 0
    try:
        upto = epoch if label[0] else 0
        time_ns = sinks.write(
            fmt.BEGIN, flags, label, context, upto, event_id, fields,
            stack=track.frames, frame=frame, mentioned=mentioned,
        )  # fmt: skip
        if delivered:
            name_or_builder = span._name if build is None else build
            dev_id = span._dev_id
            try:
                deliver(
                    fmt.BEGIN, category, time_ns, track, epoch, name_or_builder, dev_id, event_id
                )
            finally:
                if delivery.edges_wanted:
                    deliver_edge(
                        fmt.BEGIN, category, time_ns, track, epoch, span._name, dev_id, event_id
                    )
    except BaseException:
        # An interrupt came after the begin. The caller will not end the span, so end it here.
        if owner and any(other is frame for other in track.frames):
            close_span(owner, 0)
        raise
    return event_id, epoch


def current_call() -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """For a listener: return the callable, args and kwargs of the call whose begin it is getting.

    That works for a hooked call, and for a call of an annotated numba function. Otherwise the
    result may be None. Here it is read from the wrapper's frame, so that other calls pay nothing.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not open_span.__code__:
        frame = frame.f_back
    wrapper = frame and frame.f_back and frame.f_back.f_back
    if not wrapper or wrapper.f_code.co_qualname not in _WRAPPERS:
        return None
    variables = wrapper.f_locals
    return variables["self"], variables["args"], variables["kwargs"]


def open_detailed(span: Span, fields: Fields, build: Builder | None, /) -> tuple[int, int]:
    """Enter a span with extra fields. Return its event id and epoch, as `open_span` does.

    The epoch is 0 if no watcher got the begin.
    """
    if not (state.recording or state.listening):
        return 0, 0
    return open_span(span, span._owner, _label(span), 0, fields, build)


def emit(kind: int, span: Span | None, fields: Fields, upto: int, build: Builder, /) -> None:
    """Emit a single record to the watchers with `since <= upto`.

    `span` supplies its label and category. If it is None, the event goes only to listeners.
    """
    track = tracks.current()
    label = _label(span) if span else sinks.NO_LABEL
    values, mentioned = _resolve_labels(fields)
    context = tracks.context_of(track)
    time_ns = sinks.write(
        kind, 0, label, context, upto if label[0] else 0, 0, values, mentioned=mentioned
    )
    if should_deliver():
        deliver(kind, span._category if span else 0, time_ns, track, upto, build)


def _resolve_labels(
    fields: Fields,
) -> tuple[tuple[tuple[int, int], ...], tuple[InternedLabel, ...]]:
    """Return the fields with each span replaced by its label's id, and those labels."""
    labels = {tag: _label(value) for tag, value in fields if isinstance(value, Span)}
    values = ((tag, labels[tag][0] if isinstance(value, Span) else value) for tag, value in fields)
    return tuple(values), tuple(labels.values())


def close_span(owner: int, flags: int) -> None:
    """End the innermost span with this owner, and first any spans that are open inside it.

    An interrupt does not stop that. It is raised once the span has ended.
    """
    track = tracks.current()
    if track.too_deep_spans:
        track.too_deep_spans -= 1
        return
    interrupt = None
    while (frame := _innermost_frame(track, owner)) is not None:
        top = track.frames[-1]
        try:
            _end_top(track, flags if top is frame else fmt.END_FORCED)
        except (RecursionError, MemoryError):  # trying again would not help
            frame.owner = _NO_OWNER
            raise
        except BaseException as raised:
            interrupt = raised
        # An interrupt may have come before the frame was popped. If so, try again.
        if top is frame and not (track.frames and track.frames[-1] is top):
            break
    if interrupt is not None:
        raise interrupt


def _innermost_frame(track: Track, owner: int) -> Frame | None:
    for frame in reversed(track.frames):
        if frame.owner == owner:
            return frame
    return None


def _end_top(track: Track, flags: int) -> None:
    """End the track's innermost span, and deliver the end."""
    frame = track.frames[-1]
    track.unrecorded_pushes = frame.unrecorded_pushes_below
    upto = frame.epoch if frame.label[0] else 0
    fields = counters.fields_since(frame.counters) if frame.counters else ()
    time_ns = sinks.write(
        fmt.END,
        flags,
        frame.label,
        tracks.context_of(track),
        upto,
        fields=fields,
        stack=track.frames,
    )
    if frame.delivered and should_deliver():
        try:
            deliver(fmt.END, frame.category, time_ns, track, frame.epoch, "", 0, frame.event_id)
        finally:
            if delivery.edges_wanted:
                deliver_edge(
                    fmt.END, frame.category, time_ns, track, frame.epoch,
                    event_id=frame.event_id, flags=flags,
                )  # fmt: skip


def push_region(name: str) -> None:
    """Begin a region, which the next `pop_region` ends."""
    checked_name("push_region", name)
    if state.recording or state.listening:
        span = Span(fmt.REGION, name)
        open_span(span, 0, _label(span))
    else:
        # Count it, so that its pop is not reported as stray if a recording starts before then.
        tracks.current().unrecorded_pushes += 1


def pop_region() -> None:
    """End the region of the last `push_region` on this track."""
    track = tracks.current()
    if track.unrecorded_pushes:
        track.unrecorded_pushes -= 1
    elif track.frames and not track.frames[-1].owner:
        _end_top(track, 0)
    else:
        label = _label(Span(fmt.REGION, ""))
        if label[0]:
            sinks.write(fmt.STRAY_POP, 0, label, tracks.context_of(track), sinks.live_epoch())


def mark(name: str) -> None:
    """Record that something happened at this instant."""
    checked_name("mark", name)
    if epoch := sinks.live_epoch():
        track = tracks.current()
        label = _label(Span(fmt.INSTANT, name))
        upto = epoch if label[0] else 0
        time_ns = sinks.write(fmt.MARK, 0, label, tracks.context_of(track), upto)
        if should_deliver():
            deliver(fmt.MARK, fmt.INSTANT, time_ns, track, epoch, name)


def emit_section(
    kind: int, span: Span, section_id: int, after: int, upto: int, started_ns: int = -1, /
) -> int:
    """Emit a section's event to the watchers with `after < since <= upto`, and return its time.

    For a stop, `started_ns` is the time of the matching start.
    """
    track = tracks.current()
    label = _label(span)
    fields: tuple[tuple[int, int], ...] = ((fmt.FIELD_SECTION, section_id),)
    if started_ns >= 0:
        fields += ((fmt.FIELD_STARTED, started_ns),)
    context = tracks.context_of(track)
    time_ns = sinks.write(kind, 0, label, context, upto if label[0] else 0, 0, fields, after)
    if should_deliver():
        deliver(kind, span._category, time_ns, track, upto, span._name, 0, section_id, after)
        if delivery.edges_wanted and kind in (fmt.SECTION_START, fmt.SECTION_STOP):
            deliver_edge(kind, span._category, time_ns, track, upto, span._name, 0, section_id)
    return time_ns


def set_paused(paused: bool) -> None:
    """Pause or resume the emitting of events, and record the change in every sink."""
    if state.paused != paused:
        state.paused = paused
        context = tracks.context_of(tracks.thread.track)
        sinks.write(fmt.PAUSE if paused else fmt.RESUME, 0, sinks.NO_LABEL, context, state.ALWAYS)
