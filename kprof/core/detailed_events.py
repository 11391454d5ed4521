"""Events that carry more than a name: allocations, copies, launches and device times."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from kprof import events as ev
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

if TYPE_CHECKING:
    from kprof.core.pyengine.delivery import Builder
    from kprof.core.pyengine.spans import Fields


class Opened(NamedTuple):
    """A launch or a copy that has begun."""

    span: engine.Span
    event_id: int
    epoch: int  # 0 if nobody saw it begin

    def device_time(self, start_ns: int, device_ns: int) -> None:
        """Tell those who saw it begin when the device ran it, and for how long."""
        span, event_id, epoch = self
        if not epoch:
            return
        start_ns, device_ns = max(int(start_ns), 0), max(int(device_ns), 0)
        fields = (
            (fmt.FIELD_STARTED, start_ns),
            (fmt.FIELD_BUSY, device_ns),
            (fmt.FIELD_LAUNCH, event_id),
        )
        values = (span._name, span._dev_id, event_id, start_ns, device_ns)
        engine.emit(fmt.DEVICE_TIME, span, fields, epoch, _builder(ev.DeviceTimeEvent, *values))


class Detailed:
    """A context manager: a span with more fields. The span must have a file, if only ""."""

    def __init__(self, span: engine.Span, fields: "Fields", build: "Builder | None") -> None:
        self.span, self._fields, self._build = span, fields, build

    def __enter__(self) -> Opened:
        return Opened(self.span, *engine.open_detailed(self.span, self._fields, self._build))

    def __exit__(self, *exception: object) -> None:
        self.span.__exit__(*exception)


def launching(
    span: engine.Span, grid: Sequence[int] | None = None, block: Sequence[int] | None = None
) -> Detailed:
    shapes = ((fmt.FIELD_GRID, grid), (fmt.FIELD_BLOCK, block))
    fields = tuple([(tag, fmt.pack_shape(shape)) for tag, shape in shapes if shape is not None])
    return Detailed(span, fields, None)


def copying(
    name: str,
    dst: ev.AllocDescriptor,
    src: ev.AllocDescriptor,
    dev_id: int,
    file: str,
    line: int,
    implicit: bool = False,
) -> Detailed:
    """Return the span of a copy of `src.size` bytes. `name` is its row's."""
    fields: Fields = (
        (fmt.FIELD_DST, _label(dst)),
        (fmt.FIELD_SRC, _label(src)),
        (fmt.FIELD_ADDRESS, dst.ptr),
        (fmt.FIELD_SRC_ADDRESS, src.ptr),
    )
    if implicit:
        fields += ((fmt.FIELD_IMPLICIT, 1),)
    if dst.size != src.size:  # as in Kokkos, a copy has one size
        dst = attrs.evolve(dst, size=src.size)
    span = engine.Span(fmt.COPY, name, dev_id, file, line, src.size)
    return Detailed(span, fields, _builder(ev.BeginDeepCopyEvent, dst, src))


def allocated(block: ev.AllocDescriptor) -> int:
    """Emit an allocation. Return what `deallocated` needs to know of it."""
    epoch = engine.live_epoch()
    _emit_block(fmt.ALLOCATE, ev.AllocateDataEvent, block, epoch)
    return epoch


def deallocated(block: ev.AllocDescriptor, token: int) -> None:
    # Even in a pause, those who saw the allocation must see its end, or it would look leaked.
    _emit_block(fmt.DEALLOCATE, ev.DeallocateDataEvent, block, engine.live_epoch() or token)


def emit_custom(event: ev.Event) -> None:
    """Hand a user's own event, stamped like any other, to listeners."""

    def build(time_ns: int, pid: int, track_id: int) -> ev.Event:
        return attrs.evolve(event, time_ns=time_ns, pid=pid, track_id=track_id)

    if epoch := engine.live_epoch():
        engine.emit(fmt.CUSTOM, None, (), epoch, build)


def _emit_block(kind: int, event_type: type[ev.Event], block: ev.AllocDescriptor, to: int) -> None:
    if to:
        fields = ((fmt.FIELD_ADDRESS, block.ptr), (fmt.FIELD_BYTES, block.size))
        engine.emit(kind, _label(block), fields, to, _builder(event_type, block))


def _label(block: ev.AllocDescriptor) -> engine.Span:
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
    """Build what native code has queued. `file` and `name` are those of its label."""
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
    return lambda time_ns, pid, track: event_type(*values, time_ns=time_ns, pid=pid, track_id=track)


engine.set_block_builder(_native_event)
