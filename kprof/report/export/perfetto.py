"""Exporting to Perfetto's native format: a protobuf `Trace` message of track events.

perfetto_proto.py has the messages' field numbers, and perfetto_samples.py adds the sampled stacks.
"""

from collections.abc import Iterator

from kprof.analysis.timeline.batches import MemoryLevels
from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL_ROWS, encode_records, join_columns, varints
from kprof.report.export.perfetto_proto import (
    CounterDescriptor,
    DebugAnnotation,
    InternedData,
    ProcessDescriptor,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
    encode_field,
    field_start,
    varint_tag,
)
from kprof.report.export.perfetto_samples import SampleEncoder
from kprof.report.export.source import (
    BEGIN,
    END,
    MARK,
    ExportSource,
    SpanEvents,
    display_name,
    group_by_arguments,
    span_events,
)
from kprof.tracefile.read.batch import IntArray


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the `Trace` message."""
    encoder = _Encoder(source)
    sample_encoder = SampleEncoder(source, encoder.new_uuid)
    yield _packet(encode_field(TracePacket.SEQUENCE_FLAGS, TracePacket.STATE_CLEARED))
    ordering = encode_field(TrackDescriptor.CHILD_ORDERING, TrackDescriptor.EXPLICIT)
    for index, name in enumerate(source.process_names):
        yield _track_packet(index + 1, _process_field(source.pids[index], name) + ordering)
    for batch in source:
        yield from encoder.new_tracks()
        yield from encoder.events(span_events(batch, source.stream.start_ns))
        yield from encoder.levels(batch.levels)
        yield from sample_encoder.packets(batch)
    if source.losses:
        titles = "this trace is incomplete", "why it is incomplete"
        yield from _notices(source, encoder, *titles, source.losses)
    if source.folding_note:
        titles = "part of the timeline is missing", "why it is missing"
        yield from _notices(source, encoder, *titles, [source.folding_note])


def _notices(
    source: ExportSource, encoder: "_Encoder", title: str, track_name: str, messages: list[str]
) -> Iterator[bytes]:
    """Yield a process called `title`, with one track that has a mark for each message.

    The viewer would collapse any other kind of track, under a title of its own choosing.
    """
    process_uuid, track_uuid = encoder.new_uuid(), encoder.new_uuid()
    yield _track_packet(process_uuid, _process_field(next(source.spare_pids), f"kprof: {title}"))
    yield _track_packet(track_uuid, _parent_and_name(process_uuid, track_name))
    timestamp = encode_field(TracePacket.TIMESTAMP, source.first_ns)
    for message in messages:
        event = _TYPE_FIELDS[MARK] + encode_field(TrackEvent.TRACK_UUID, track_uuid)
        event += encode_field(TrackEvent.NAME, message)
        yield _packet(timestamp + encode_field(TracePacket.TRACK_EVENT, event))


class _Encoder:
    """Encodes tracks and events, and remembers the ids that it has given to tracks and strings.

    Perfetto "interns" names, categories and source locations: each is sent once, with an id (its
    iid), and events refer to that id.
    """

    def __init__(self, source: ExportSource) -> None:
        self._stream = source.stream
        self._last_uuid = len(source.pids)  # process `i` has the uuid `i + 1`
        self._uuids: list[int] = []  # by track index
        self._task_group_uuids: dict[int, int] = {}  # by process index
        self._iids: dict[int, dict[bytes, int]] = {}  # by table, and then by encoded entry
        self._iid_fields: dict[int, bytes] = {}  # by label index

    def new_uuid(self) -> int:
        self._last_uuid += 1
        return self._last_uuid

    def new_tracks(self) -> Iterator[bytes]:
        """Yield a descriptor for each track that the stream has added since the last call."""
        for track in self._stream.tracks[len(self._uuids) :]:
            parent = track.process + 1
            fields = encode_field(TrackDescriptor.SIBLING_ORDER_RANK, TRACK_KINDS.index(track.kind))
            if track.kind == "task":  # there can be thousands, so put them in a collapsible group
                if track.process not in self._task_group_uuids:
                    self._task_group_uuids[track.process] = group = self.new_uuid()
                    yield _track_packet(group, _parent_and_name(parent, "tasks") + fields)
                parent = self._task_group_uuids[track.process]
            elif track.kind == "memory":
                unit = encode_field(CounterDescriptor.UNIT, CounterDescriptor.SIZE_BYTES)
                fields += encode_field(TrackDescriptor.COUNTER, unit)
            self._uuids.append(self.new_uuid())
            fields += _parent_and_name(parent, visible(track.name))
            yield _track_packet(self._uuids[-1], fields)

    def events(self, events: SpanEvents) -> Iterator[bytes]:
        """Yield the packets for begins, ends and marks, after any interned data that they need."""
        # A packet's suffix is the end of its event, which is any annotations, and then its time.
        timestamps = join_columns(varint_tag(TracePacket.TIMESTAMP), varints(events.time_ns))
        suffixes = [
            (rows, join_columns(*_annotations(unfinished, metrics), timestamps[rows]))
            for rows, unfinished, metrics in group_by_arguments(events)
        ]
        interned_packets: list[bytes] = []

        def prefix(width: int, phase: int, track: int, label: int) -> bytes:
            event = _TYPE_FIELDS[phase] + encode_field(TrackEvent.TRACK_UUID, self._uuids[track])
            packet = _SEQUENCE_FIELD
            if phase != END:
                if label not in self._iid_fields:
                    self._iid_fields[label] = self._intern(label, interned_packets)
                event += self._iid_fields[label]
                packet += _NEEDS_STATE_FIELD
            packet += field_start(TracePacket.TRACK_EVENT, event, width - timestamps.shape[1])
            return field_start(Trace.PACKET, packet, width)

        for block in encode_records(prefix, [events.phase, events.track, events.label], suffixes):
            yield from interned_packets  # all the prefixes were made before the first block
            interned_packets.clear()
            yield block

    def _intern(self, label_index: int, packets: list[bytes]) -> bytes:
        """Return the fields by which an event refers to a label's category, name and location.

        If any of those is new, append the packet that defines it to `packets`.
        """
        label = self._stream.labels[label_index]
        category = encode_field(InternedData.NAME, label.kind)
        name = encode_field(InternedData.NAME, display_name(label))
        entries = [
            (TrackEvent.CATEGORY_IID, InternedData.EVENT_CATEGORIES, category),
            (TrackEvent.NAME_IID, InternedData.EVENT_NAMES, name),
        ]
        if label.file:
            location = encode_field(InternedData.FILE_NAME, visible(label.file))
            location += encode_field(InternedData.LINE_NUMBER, label.line)
            entries.append(
                (TrackEvent.SOURCE_LOCATION_IID, InternedData.SOURCE_LOCATIONS, location)
            )
        iid_fields = definitions = b""
        for event_field, table, entry in entries:
            iids = self._iids.setdefault(table, {})
            if entry not in iids:
                iids[entry] = len(iids) + 1
                definitions += encode_field(
                    table, encode_field(InternedData.IID, iids[entry]) + entry
                )
            iid_fields += encode_field(event_field, iids[entry])
        if definitions:
            interned_data = encode_field(TracePacket.INTERNED_DATA, definitions)
            packets.append(_packet(_NEEDS_STATE_FIELD + interned_data))
        return iid_fields

    def levels(self, levels: MemoryLevels) -> Iterator[bytes]:
        """Yield a counter event for each memory level."""
        values = varints(levels.bytes.clip(0))
        times = varints((levels.time_ns - self._stream.start_ns).clip(0))
        suffixes = join_columns(values, varint_tag(TracePacket.TIMESTAMP), times)

        def prefix(width: int, track: int) -> bytes:
            event = encode_field(TrackEvent.TYPE, TrackEvent.COUNTER)
            event += encode_field(TrackEvent.TRACK_UUID, self._uuids[track])
            event += varint_tag(TrackEvent.COUNTER_VALUE)
            event_field = field_start(TracePacket.TRACK_EVENT, event, values.shape[1])
            return field_start(Trace.PACKET, _SEQUENCE_FIELD + event_field, width)

        return encode_records(prefix, [levels.track], [(ALL_ROWS, suffixes)])


def _annotations(unfinished: bool, metrics: dict[str, IntArray]) -> Iterator[IntArray | bytes]:
    """Yield the parts of the events' debug annotations, for `join_columns`."""
    if unfinished:
        annotation = encode_field(DebugAnnotation.NAME, "unfinished")
        annotation += encode_field(DebugAnnotation.BOOL_VALUE, True)
        yield encode_field(TrackEvent.DEBUG_ANNOTATION, annotation)
    for name, column in metrics.items():
        values = varints(column)
        annotation = encode_field(DebugAnnotation.NAME, name) + varint_tag(
            DebugAnnotation.INT_VALUE
        )
        yield field_start(TrackEvent.DEBUG_ANNOTATION, annotation, values.shape[1])
        yield values


def _process_field(pid: int, name: str) -> bytes:
    process = encode_field(ProcessDescriptor.PID, pid) + encode_field(
        ProcessDescriptor.PROCESS_NAME, name
    )
    return encode_field(TrackDescriptor.PROCESS, process)


def _parent_and_name(parent_uuid: int, name: str) -> bytes:
    return encode_field(TrackDescriptor.PARENT_UUID, parent_uuid) + encode_field(
        TrackDescriptor.NAME, name
    )


def _track_packet(uuid: int, fields: bytes) -> bytes:
    """Return the packet that describes a track, given the descriptor's other fields."""
    descriptor = encode_field(TrackDescriptor.UUID, uuid) + fields
    return _packet(encode_field(TracePacket.TRACK_DESCRIPTOR, descriptor))


def _packet(fields: bytes) -> bytes:
    return encode_field(Trace.PACKET, _SEQUENCE_FIELD + fields)


_SEQUENCE_FIELD = encode_field(TracePacket.SEQUENCE_ID, 1)  # all packets are in one sequence
_NEEDS_STATE_FIELD = encode_field(TracePacket.SEQUENCE_FLAGS, TracePacket.NEEDS_STATE)
_TYPE_FIELDS = {
    BEGIN: encode_field(TrackEvent.TYPE, TrackEvent.SLICE_BEGIN),
    END: encode_field(TrackEvent.TYPE, TrackEvent.SLICE_END),
    MARK: encode_field(TrackEvent.TYPE, TrackEvent.INSTANT),
}
