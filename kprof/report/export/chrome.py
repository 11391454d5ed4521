"""Exporting to Chrome's Trace Event Format, which is JSON.

Each span is written as a begin and an end, not as one "complete" event. Where times are equal, only
the order of begins and ends shows which span lies inside which.
"""

import functools
from collections.abc import Iterator

from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.common.text import short_path, visible
from kprof.report.export.bulk_encode import (
    ALL_ROWS,
    as_json,
    decimals,
    encode_records,
    join_columns,
)
from kprof.report.export.source import (
    BEGIN,
    END,
    MARK,
    ExportSource,
    display_name,
    group_by_arguments,
    span_events,
)
from kprof.tracefile.read.batch import IntArray

_PHASES = {BEGIN: b'"B"', END: b'"E"', MARK: b'"i","s":"t"'}


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the JSON file."""
    stream = source.stream
    described = 0  # the number of tracks whose metadata has been written

    @functools.lru_cache(4096)
    def phase_and_name(phase: int, label_index: int) -> bytes:
        label = stream.labels[label_index]
        text = b',\n{"ph":%s,"name":%s' % (_PHASES[phase], as_json(display_name(label)))
        if phase != END:
            text += b',"cat":%s' % as_json(label.kind)
        if phase != END and label.file:
            location = f"{visible(short_path(label.file))}:{label.line}"
            text += b',"args":%s' % as_json({"source": location})
        return text

    def event_prefix(_width: int, phase: int, track: int, label: int) -> bytes:
        pid = source.pids[stream.tracks[track].process]
        return b'%s,"pid":%d,"tid":%d,"ts":' % (phase_and_name(phase, label), pid, track + 1)

    def counter_prefix(_width: int, track_index: int) -> bytes:
        track = stream.tracks[track_index]
        name_and_pid = as_json(visible(track.name)), source.pids[track.process]
        return b',\n{"ph":"C","name":%s,"pid":%d,"args":{"bytes":' % name_and_pid

    yield b'{"displayTimeUnit":"ns","traceEvents":[\n' + b",\n".join(
        as_json({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for pid, name in zip(source.pids, source.process_names, strict=True)
    )
    for batch in source:
        for track in range(described, len(stream.tracks)):
            yield _track_metadata(source, track)
        described = len(stream.tracks)
        events = span_events(batch, stream.start_ns)
        times = decimals(events.time_ns, 3)  # the format's unit is the microsecond
        suffixes = [
            (rows, join_columns(times[rows], *_args_columns(unfinished, metrics), b"}"))
            for rows, unfinished, metrics in group_by_arguments(events)
        ]
        yield from encode_records(
            event_prefix, [events.phase, events.track, events.label], suffixes
        )
        levels = batch.levels
        times = decimals((levels.time_ns - stream.start_ns).clip(0), 3)
        values = join_columns(decimals(levels.bytes.clip(0)), b'},"ts":', times, b"}")
        yield from encode_records(counter_prefix, [levels.track], [(ALL_ROWS, values)])
    notices = [f"this trace is incomplete. {message}" for message in source.losses]
    for index, notice in enumerate(filter(None, [*notices, source.folding_note])):
        event = {"ph": "i", "s": "g", "name": f"kprof: {notice}"}
        position = {"pid": source.pids[0] if source.pids else 0, "ts": source.first_ns / 1000}
        separator = b",\n" if index or source.pids else b""
        yield separator + as_json(event | position)
    yield b'\n],"otherData":%s}\n' % as_json({"kprof": source.metadata()})


def _args_columns(unfinished: bool, metrics: dict[str, IntArray]) -> list[IntArray | bytes]:
    """Return the parts of an event's "args" member, for `join_columns`, or none if it is empty."""
    parts: list[IntArray | bytes] = [b",", b'"unfinished":true'] if unfinished else []
    for name, column in metrics.items():
        parts += [b",", as_json(name) + b":", decimals(column)]
    return [b',"args":{', *parts[1:], b"}"] if parts else []  # without the first comma


def _track_metadata(source: ExportSource, track_index: int) -> bytes:
    """Return the events that name a track and sort it. A memory counter needs none."""
    track = source.stream.tracks[track_index]
    if track.kind == "memory":
        return b""
    event = {"ph": "M", "pid": source.pids[track.process], "tid": track_index + 1}
    name = {"name": "thread_name", "args": {"name": visible(track.name)}}
    order = {"name": "thread_sort_index", "args": {"sort_index": TRACK_KINDS.index(track.kind)}}
    return b",\n%s,\n%s" % (as_json(event | name), as_json(event | order))
