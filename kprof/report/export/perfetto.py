"""Exporting to Perfetto's native format: a protobuf `Trace` message of track events.

The protobuf is encoded by hand, because Perfetto's library builds one message at a time, which is
far too slow for millions of spans. The classes below have the field numbers and enum values of the
messages with the same names in perfetto_trace.proto.
"""

from collections.abc import Iterator

from kprof.analysis.timeline.batches import MemoryLevels
from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL_ROWS, encode_records, join_columns, varints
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


class _Trace:
    PACKET = 1


class _TracePacket:
    TIMESTAMP = 8
    SEQUENCE_ID = 10
    TRACK_EVENT = 11
    INTERNED_DATA = 12
    SEQUENCE_FLAGS = 13
    TRACK_DESCRIPTOR = 60
    # Values of SEQUENCE_FLAGS.
    STATE_CLEARED = 1
    NEEDS_STATE = 2


class _TrackEvent:
    CATEGORY_IID = 3
    DEBUG_ANNOTATION = 4
    TYPE = 9
    NAME_IID = 10
    TRACK_UUID = 11
    NAME = 23
    COUNTER_VALUE = 30
    SOURCE_LOCATION_IID = 34
    # Values of TYPE.
    SLICE_BEGIN = 1
    SLICE_END = 2
    INSTANT = 3
    COUNTER = 4


class _DebugAnnotation:
    BOOL_VALUE = 2
    INT_VALUE = 4
    NAME = 10


class _TrackDescriptor:
    UUID = 1
    NAME = 2
    PROCESS = 3
    PARENT_UUID = 5
    COUNTER = 8
    CHILD_ORDERING = 11
    SIBLING_ORDER_RANK = 12
    EXPLICIT = 3  # a value of CHILD_ORDERING


class _ProcessDescriptor:
    PID = 1
    PROCESS_NAME = 6


class _CounterDescriptor:
    UNIT = 3
    SIZE_BYTES = 3  # a value of UNIT


class _InternedData:
    EVENT_CATEGORIES = 1
    EVENT_NAMES = 2
    SOURCE_LOCATIONS = 4
    # The fields of an entry in one of those tables.
    IID = 1
    NAME = 2
    FILE_NAME = 2
    LINE_NUMBER = 4


_LENGTH_DELIMITED = 2  # protobuf's wire type for strings and messages; that of a varint is 0


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the `Trace` message."""
    encoder = _Encoder(source)
    yield _packet(_field(_TracePacket.SEQUENCE_FLAGS, _TracePacket.STATE_CLEARED))
    ordering = _field(_TrackDescriptor.CHILD_ORDERING, _TrackDescriptor.EXPLICIT)
    for index, name in enumerate(source.process_names):
        yield _track_packet(index + 1, _process_field(source.pids[index], name) + ordering)
    for batch in source:
        yield from encoder.new_tracks()
        yield from encoder.events(span_events(batch, source.stream.start_ns))
        yield from encoder.levels(batch.levels)
    if source.losses:
        # Show the warning as a process. The viewer would collapse any other track, under a title
        # of its own choosing.
        process_uuid, track_uuid = encoder.new_uuid(), encoder.new_uuid()
        process = _process_field(next(source.spare_pids), "kprof: this trace is incomplete")
        yield _track_packet(process_uuid, process)
        yield _track_packet(track_uuid, _parent_and_name(process_uuid, "why it is incomplete"))
        timestamp = _field(_TracePacket.TIMESTAMP, source.first_ns)
        for message in source.losses:
            event = _TYPE_FIELDS[MARK] + _field(_TrackEvent.TRACK_UUID, track_uuid)
            event += _field(_TrackEvent.NAME, message)
            yield _packet(timestamp + _field(_TracePacket.TRACK_EVENT, event))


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
            fields = _field(_TrackDescriptor.SIBLING_ORDER_RANK, TRACK_KINDS.index(track.kind))
            if track.kind == "task":  # there can be thousands, so put them in a collapsible group
                if track.process not in self._task_group_uuids:
                    self._task_group_uuids[track.process] = group = self.new_uuid()
                    yield _track_packet(group, _parent_and_name(parent, "asyncio tasks") + fields)
                parent = self._task_group_uuids[track.process]
            elif track.kind == "memory":
                unit = _field(_CounterDescriptor.UNIT, _CounterDescriptor.SIZE_BYTES)
                fields += _field(_TrackDescriptor.COUNTER, unit)
            self._uuids.append(self.new_uuid())
            fields += _parent_and_name(parent, visible(track.name))
            yield _track_packet(self._uuids[-1], fields)

    def events(self, events: SpanEvents) -> Iterator[bytes]:
        """Yield the packets for begins, ends and marks, after any interned data that they need."""
        # A packet's suffix is the end of its event, which is any annotations, and then its time.
        timestamps = join_columns(_varint_tag(_TracePacket.TIMESTAMP), varints(events.time_ns))
        suffixes = [
            (rows, join_columns(*_annotations(unfinished, metrics), timestamps[rows]))
            for rows, unfinished, metrics in group_by_arguments(events)
        ]
        interned_packets: list[bytes] = []

        def prefix(width: int, phase: int, track: int, label: int) -> bytes:
            event = _TYPE_FIELDS[phase] + _field(_TrackEvent.TRACK_UUID, self._uuids[track])
            packet = _SEQUENCE_FIELD
            if phase != END:
                if label not in self._iid_fields:
                    self._iid_fields[label] = self._intern(label, interned_packets)
                event += self._iid_fields[label]
                packet += _NEEDS_STATE_FIELD
            packet += _field_start(_TracePacket.TRACK_EVENT, event, width - timestamps.shape[1])
            return _field_start(_Trace.PACKET, packet, width)

        for block in encode_records(prefix, [events.phase, events.track, events.label], suffixes):
            yield from interned_packets  # all the prefixes were made before the first block
            interned_packets.clear()
            yield block

    def _intern(self, label_index: int, packets: list[bytes]) -> bytes:
        """Return the fields by which an event refers to a label's category, name and location.

        If any of those is new, append the packet that defines it to `packets`.
        """
        label = self._stream.labels[label_index]
        category = _field(_InternedData.NAME, label.kind)
        name = _field(_InternedData.NAME, display_name(label))
        entries = [
            (_TrackEvent.CATEGORY_IID, _InternedData.EVENT_CATEGORIES, category),
            (_TrackEvent.NAME_IID, _InternedData.EVENT_NAMES, name),
        ]
        if label.file:
            location = _field(_InternedData.FILE_NAME, visible(label.file))
            location += _field(_InternedData.LINE_NUMBER, label.line)
            entries.append(
                (_TrackEvent.SOURCE_LOCATION_IID, _InternedData.SOURCE_LOCATIONS, location)
            )
        iid_fields = definitions = b""
        for event_field, table, entry in entries:
            iids = self._iids.setdefault(table, {})
            if entry not in iids:
                iids[entry] = len(iids) + 1
                definitions += _field(table, _field(_InternedData.IID, iids[entry]) + entry)
            iid_fields += _field(event_field, iids[entry])
        if definitions:
            interned_data = _field(_TracePacket.INTERNED_DATA, definitions)
            packets.append(_packet(_NEEDS_STATE_FIELD + interned_data))
        return iid_fields

    def levels(self, levels: MemoryLevels) -> Iterator[bytes]:
        """Yield a counter event for each memory level."""
        values = varints(levels.bytes.clip(0))
        times = varints((levels.time_ns - self._stream.start_ns).clip(0))
        suffixes = join_columns(values, _varint_tag(_TracePacket.TIMESTAMP), times)

        def prefix(width: int, track: int) -> bytes:
            event = _field(_TrackEvent.TYPE, _TrackEvent.COUNTER)
            event += _field(_TrackEvent.TRACK_UUID, self._uuids[track])
            event += _varint_tag(_TrackEvent.COUNTER_VALUE)
            event_field = _field_start(_TracePacket.TRACK_EVENT, event, values.shape[1])
            return _field_start(_Trace.PACKET, _SEQUENCE_FIELD + event_field, width)

        return encode_records(prefix, [levels.track], [(ALL_ROWS, suffixes)])


def _annotations(unfinished: bool, metrics: dict[str, IntArray]) -> Iterator[IntArray | bytes]:
    """Yield the parts of the events' debug annotations, for `join_columns`."""
    if unfinished:
        annotation = _field(_DebugAnnotation.NAME, "unfinished")
        annotation += _field(_DebugAnnotation.BOOL_VALUE, True)
        yield _field(_TrackEvent.DEBUG_ANNOTATION, annotation)
    for name, column in metrics.items():
        values = varints(column)
        annotation = _field(_DebugAnnotation.NAME, name) + _varint_tag(_DebugAnnotation.INT_VALUE)
        yield _field_start(_TrackEvent.DEBUG_ANNOTATION, annotation, values.shape[1])
        yield values


def _process_field(pid: int, name: str) -> bytes:
    process = _field(_ProcessDescriptor.PID, pid) + _field(_ProcessDescriptor.PROCESS_NAME, name)
    return _field(_TrackDescriptor.PROCESS, process)


def _parent_and_name(parent_uuid: int, name: str) -> bytes:
    return _field(_TrackDescriptor.PARENT_UUID, parent_uuid) + _field(_TrackDescriptor.NAME, name)


def _track_packet(uuid: int, fields: bytes) -> bytes:
    """Return the packet that describes a track, given the descriptor's other fields."""
    descriptor = _field(_TrackDescriptor.UUID, uuid) + fields
    return _packet(_field(_TracePacket.TRACK_DESCRIPTOR, descriptor))


def _packet(fields: bytes) -> bytes:
    return _field(_Trace.PACKET, _SEQUENCE_FIELD + fields)


def _field(number: int, value: int | str | bytes) -> bytes:
    """Return a protobuf field that holds an integer, a string or an encoded message."""
    if isinstance(value, int):
        return _varint_tag(number) + _varint(value)
    return _field_start(number, value.encode() if isinstance(value, str) else value, 0)


def _field_start(number: int, start: bytes, remaining: int) -> bytes:
    """Return the first part of a field whose value is `start` and then `remaining` more bytes."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(start) + remaining) + start


def _varint_tag(number: int) -> bytes:
    """Return the bytes that precede the value of the integer field `number`."""
    return _varint(number << 3)


def _varint(number: int) -> bytes:
    result = b""
    while number > 0x7F:
        result += bytes([number & 0x7F | 0x80])
        number >>= 7
    return result + bytes([number])


_SEQUENCE_FIELD = _field(_TracePacket.SEQUENCE_ID, 1)  # all packets are in one sequence
_NEEDS_STATE_FIELD = _field(_TracePacket.SEQUENCE_FLAGS, _TracePacket.NEEDS_STATE)
_TYPE_FIELDS = {
    BEGIN: _field(_TrackEvent.TYPE, _TrackEvent.SLICE_BEGIN),
    END: _field(_TrackEvent.TYPE, _TrackEvent.SLICE_END),
    MARK: _field(_TrackEvent.TYPE, _TrackEvent.INSTANT),
}
