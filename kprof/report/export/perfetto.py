"""Perfetto's own format: a protobuf `Trace` of track events.

The field numbers are those of perfetto_trace.proto. Its library makes one message at a time, which
is far too slow for millions of spans.
"""

from collections.abc import Iterator

from kprof.analysis.timeline.batches import Levels
from kprof.analysis.timeline.tracks import KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL, beside, varints, weave
from kprof.report.export.source import (
    BEGIN,
    END,
    MARK,
    Edges,
    Source,
    details_of,
    edges_of,
    title_of,
)
from kprof.tracefile.read.batch import Column

# TracePacket
_TIMESTAMP, _SEQUENCE, _TRACK_EVENT, _INTERNED, _FLAGS, _DESCRIPTOR = 8, 10, 11, 12, 13, 60
_STATE_CLEARED, _NEEDS_STATE = 1, 2
# TrackEvent
_CATEGORY_IID, _ANNOTATION, _TYPE, _NAME_IID, _TRACK = 3, 4, 9, 10, 11
_NAME, _COUNTER_VALUE, _LOCATION_IID = 23, 30, 34
_COUNTER = 4
# TrackDescriptor
_UUID, _TRACK_NAME, _PROCESS, _PARENT, _COUNTER_FACTS, _ORDERING, _RANK = 1, 2, 3, 5, 8, 11, 12
_EXPLICIT_ORDER, _UNIT_BYTES = 3, 3
# InternedData
_CATEGORIES, _NAMES, _LOCATIONS = 1, 2, 4


def encode(source: Source) -> Iterator[bytes]:
    stream, encoder = source.stream, _Encoder(source)
    yield _field(1, _field(_SEQUENCE, 1) + _field(_FLAGS, _STATE_CLEARED))
    for index, name in enumerate(source.process_names):
        facts = _field(1, source.pids[index]) + _field(6, name)
        yield _describe(index + 1, _field(_PROCESS, facts) + _field(_ORDERING, _EXPLICIT_ORDER))
    for piece in source:
        yield from encoder.new_tracks()
        yield from encoder.edges(edges_of(piece, stream.start_ns))
        yield from encoder.levels(piece.levels)
    if source.losses:
        # As a process, since the viewer folds other tracks away under a title of its own.
        group, uuid = encoder.new_uuid(), encoder.new_uuid()
        facts = _field(1, next(source.spare_pids)) + _field(6, "kprof: this trace is incomplete")
        yield _describe(group, _field(_PROCESS, facts))
        yield _describe(uuid, _field(_PARENT, group) + _field(_TRACK_NAME, "why it is incomplete"))
        for message in source.losses:
            event = _TYPES[MARK] + _field(_TRACK, uuid) + _field(_NAME, message)
            yield _packet(_field(_TIMESTAMP, source.first_ns) + _field(_TRACK_EVENT, event))


class _Encoder:
    def __init__(self, source: Source) -> None:
        self._stream = source.stream
        self._last_uuid = len(source.pids)  # the first are the processes'
        self._uuids: list[int] = []  # by track
        self._task_groups: dict[int, int] = {}  # by process
        self._iids: dict[int, dict[bytes, int]] = {_CATEGORIES: {}, _NAMES: {}, _LOCATIONS: {}}
        self._references: dict[int, bytes] = {}  # by label

    def new_uuid(self) -> int:
        self._last_uuid += 1
        return self._last_uuid

    def new_tracks(self) -> Iterator[bytes]:
        for track in self._stream.tracks[len(self._uuids) :]:
            parent, facts = track.process + 1, _field(_RANK, KINDS.index(track.kind))
            if track.kind == "task":  # there can be thousands, so they fold away
                if track.process not in self._task_groups:
                    self._task_groups[track.process] = group = self.new_uuid()
                    name = _field(_TRACK_NAME, "asyncio tasks")
                    yield _describe(group, _field(_PARENT, parent) + name + facts)
                parent = self._task_groups[track.process]
            elif track.kind == "memory":
                facts += _field(_COUNTER_FACTS, _field(3, _UNIT_BYTES))
            self._uuids.append(self.new_uuid())
            facts += _field(_PARENT, parent) + _field(_TRACK_NAME, visible(track.name))
            yield _describe(self._uuids[-1], facts)

    def edges(self, edges: Edges) -> Iterator[bytes]:
        times, interned = beside(_varint(_TIMESTAMP << 3), varints(edges.time_ns)), list[bytes]()
        tails = [
            (rows, beside(*_annotations(unfinished, figures), times[rows]))
            for rows, unfinished, figures in details_of(edges)
        ]

        def head(width: int, step: int, track: int, label: int) -> bytes:
            event = _TYPES[step] + _field(_TRACK, self._uuids[track])
            if step != END:
                event += self._references.get(label) or self._intern(label, interned)
            start = _IN_SEQUENCE if step == END else _USING_NAMES
            return _opening(1, start + _opening(_TRACK_EVENT, event, width - times.shape[1]), width)

        keys = [edges.step, edges.track, edges.label]
        for lot in weave(head, keys, tails):  # every head is made before the first lot
            yield from interned
            interned.clear()
            yield lot

    def _intern(self, place: int, packets: list[bytes]) -> bytes:
        label = self._stream.labels[place]
        entries = [
            (_CATEGORY_IID, _CATEGORIES, _field(2, label.kind)),
            (_NAME_IID, _NAMES, _field(2, title_of(label))),
        ]
        if label.file:
            where = _field(2, visible(label.file)) + _field(4, label.line)
            entries.append((_LOCATION_IID, _LOCATIONS, where))
        references = new = b""
        for number, table, entry in entries:
            iids = self._iids[table]
            if entry not in iids:
                iids[entry] = len(iids) + 1
                new += _field(table, _field(1, iids[entry]) + entry)
            references += _field(number, iids[entry])
        if new:
            packets.append(_packet(_field(_FLAGS, _NEEDS_STATE) + _field(_INTERNED, new)))
        self._references[place] = references
        return references

    def levels(self, levels: Levels) -> Iterator[bytes]:
        values = varints(levels.bytes.clip(0))
        times = varints((levels.time_ns - self._stream.start_ns).clip(0))
        tails = beside(values, _varint(_TIMESTAMP << 3), times)

        def head(width: int, track: int) -> bytes:
            event = _field(_TYPE, _COUNTER) + _field(_TRACK, self._uuids[track])
            event = _opening(_TRACK_EVENT, event + _varint(_COUNTER_VALUE << 3), values.shape[1])
            return _opening(1, _IN_SEQUENCE + event, width)

        return weave(head, [levels.track], [(ALL, tails)])


def _annotations(unfinished: bool, figures: dict[str, Column]) -> Iterator[Column | bytes]:
    # A DebugAnnotation has its name in field 10, a bool in 2, and an integer in 4.
    if unfinished:
        yield _field(_ANNOTATION, _field(10, "unfinished") + _field(2, True))
    for name, column in figures.items():
        values = varints(column)
        yield _opening(_ANNOTATION, _field(10, name) + _varint(4 << 3), values.shape[1])
        yield values


def _describe(uuid: int, facts: bytes) -> bytes:
    return _packet(_field(_DESCRIPTOR, _field(_UUID, uuid) + facts))


def _packet(fields: bytes) -> bytes:
    return _field(1, _IN_SEQUENCE + fields)


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _opening(number, value.encode() if isinstance(value, str) else value, 0)


def _opening(number: int, start: bytes, more: int) -> bytes:
    """Return the start of a message's field, which `more` bytes will finish."""
    return _varint(number << 3 | 2) + _varint(len(start) + more) + start


def _varint(number: int) -> bytes:
    result = b""
    while number > 0x7F:
        result, number = result + bytes([number & 0x7F | 0x80]), number >> 7
    return result + bytes([number])


_IN_SEQUENCE = _field(_SEQUENCE, 1)
_USING_NAMES = _IN_SEQUENCE + _field(_FLAGS, _NEEDS_STATE)
_TYPES = {BEGIN: _field(_TYPE, 1), END: _field(_TYPE, 2), MARK: _field(_TYPE, 3)}
