"""Events that carry more than a name: allocations, copies, GPU launches and device times.

Each is passed to the engine in two forms: the fields of its record, for the trace, and a builder.
The engine calls the builder to make the event object, and only if a listener wants it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from kprof import events as ev
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

if TYPE_CHECKING:
    from kprof.core.pyengine.delivery import Builder
    from kprof.core.pyengine.spans import Fields


class OpenedSpan(NamedTuple):
    """A launch or a copy that has begun. Its device time can be added later."""

    span: engine.Span
    event_id: int
    epoch: int  # of its begin; 0 if no sink or listener got that

    def device_time(self, start_ns: int, device_ns: int) -> None:
        """Emit when the device started this work and how long it took, in nanoseconds.

        The event goes only to the sinks and listeners that got the begin.
        """
        span, event_id, epoch = self
        if not epoch:
            return
        start_ns = max(int(start_ns), 0)
        device_ns = max(int(device_ns), 0)
        fields = (
            (fmt.FIELD_STARTED, start_ns),
            (fmt.FIELD_BUSY, device_ns),
            (fmt.FIELD_LAUNCH, event_id),
        )
        values = (span._name, span._dev_id, event_id, start_ns, device_ns)
        engine.emit(fmt.DEVICE_TIME, span, fields, epoch, _builder(ev.DeviceTimeEvent, *values))


class DetailedSpan:
    """A context manager for a span whose begin record has extra fields.

    The span's file must not be None, though it may be "". `build` makes the begin event for
    listeners; with None they get the usual event for the span's category. The C engine passes it
    on in place of the span's name, so it must have that name as its attribute `span_name`.
    """

    def __init__(self, span: engine.Span, fields: "Fields", build: "Builder | None") -> None:
        self.span = span
        self._fields = fields
        self._build = build

    def __enter__(self) -> OpenedSpan:
        return OpenedSpan(self.span, *engine.open_detailed(self.span, self._fields, self._build))

    def __exit__(self, *exception: object) -> None:
        self.span.__exit__(*exception)


def launching(
    span: engine.Span, grid: Sequence[int] | None = None, block: Sequence[int] | None = None
) -> DetailedSpan:
    """Return the span of a GPU kernel's launch, with its grid and block shapes if known."""
    shapes = ((fmt.FIELD_GRID, grid), (fmt.FIELD_BLOCK, block))
    fields = tuple([(tag, fmt.pack_shape(shape)) for tag, shape in shapes if shape is not None])
    return DetailedSpan(span, fields, None)


def copying(
    name: str,
    dst: ev.AllocDescriptor,
    src: ev.AllocDescriptor,
    dev_id: int,
    file: str,
    line: int,
    implicit: bool = False,
) -> DetailedSpan:
    """Return the span of a copy of `src.size` bytes.

    `name` is the name of its row in the report. `implicit` marks a copy that the program did not
    ask for, such as that of a host array passed to a GPU kernel.
    """
    fields: Fields = (
        (fmt.FIELD_DST, _block_label(dst)),
        (fmt.FIELD_SRC, _block_label(src)),
        (fmt.FIELD_ADDRESS, dst.ptr),
        (fmt.FIELD_SRC_ADDRESS, src.ptr),
    )
    if implicit:
        fields += ((fmt.FIELD_IMPLICIT, 1),)
    if dst.size != src.size:  # as in Kokkos, a copy has one size
        dst = attrs.evolve(dst, size=src.size)
    span = engine.Span(fmt.COPY, name, dev_id, file, line, src.size)
    build: Any = _builder(ev.BeginDeepCopyEvent, dst, src)
    build.span_name = name
    return DetailedSpan(span, fields, build)


def emit_allocation(block: ev.AllocDescriptor) -> int:
    """Emit an allocation. Return a token, its epoch, to pass to `emit_deallocation`."""
    epoch = engine.live_epoch()
    _emit_block(fmt.ALLOCATE, ev.AllocateDataEvent, block, epoch)
    return epoch


def emit_deallocation(block: ev.AllocDescriptor, token: int) -> None:
    """Emit a deallocation. `token` is what `emit_allocation` returned for the block."""
    # During a pause it still goes to the sinks and listeners that got the allocation, or the block
    # would look leaked.
    _emit_block(fmt.DEALLOCATE, ev.DeallocateDataEvent, block, engine.live_epoch() or token)


def emit_custom(event: ev.Event) -> None:
    """Give listeners a copy of a user-defined event, with its time, pid and track id filled in."""

    def build(time_ns: int, pid: int, track_id: int) -> ev.Event:
        return attrs.evolve(event, time_ns=time_ns, pid=pid, track_id=track_id)

    if epoch := engine.live_epoch():
        engine.emit(fmt.CUSTOM, None, (), epoch, build)


def _emit_block(
    kind: int, event_type: type[ev.Event], block: ev.AllocDescriptor, upto: int
) -> None:
    """Emit an allocation or a deallocation to the watchers with `since <= upto`."""
    if upto:
        fields = ((fmt.FIELD_ADDRESS, block.ptr), (fmt.FIELD_BYTES, block.size))
        engine.emit(kind, _block_label(block), fields, upto, _builder(event_type, block))


def _block_label(block: ev.AllocDescriptor) -> engine.Span:
    """Return a span that is never entered, and only stands for the block's label."""
    return engine.Span(fmt.MEMORY, block.name, 0, block.space)


def _native_event(
    event_type: Callable[..., ev.Event],
    file: str,
    name: str,
    address: int,
    size: int,
    source: tuple[str, str, int] | None,
    flags: int,
    time_ns: int,
    pid: int,
    track: int,
) -> ev.Event:
    """Build an event that native code has queued. The C engine calls this.

    `name` and `file` are those of the event's label. `file` is a memory block's space, or a
    metadata event's value. For a copy, the other arguments describe the destination, and `source`
    is (space, name, address).
    """
    values: tuple[object, ...]
    if event_type is ev.DeclareMetadataEvent:
        values = name, file
    elif event_type in (ev.DualViewModifyEvent, ev.DualViewSyncEvent):
        values = name, address, bool(flags & fmt.DUAL_VIEW_ON_DEVICE)
    else:
        values = (ev.AllocDescriptor(file, name, address, size),)
        if source:
            values += (ev.AllocDescriptor(*source, size),)
    return event_type(*values, time_ns=time_ns, pid=pid, track_id=track)


def _builder(event_type: Callable[..., ev.Event], *values: Any) -> "Builder":
    """Return a function that builds the event from `values`, given the time, pid and track id."""
    return lambda time_ns, pid, track: event_type(*values, time_ns=time_ns, pid=pid, track_id=track)


engine.set_native_event_builder(_native_event)
