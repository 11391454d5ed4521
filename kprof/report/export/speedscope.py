"""Exporting to speedscope's JSON format, with an "evented" profile for each track.

The format needs each profile's events together, but a trace interleaves its tracks. So the events
are first written to one temporary file in binary, and then read back track by track.
"""

import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from kprof._version import __version__
from kprof.analysis.timeline.batches import SpanLabel
from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import (
    ALL_ROWS,
    as_json,
    decimals,
    encode_records,
    join_columns,
)
from kprof.report.export.source import END, MARK, ExportSource, display_name, span_events
from kprof.tracefile.read.batch import IntArray

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
# An event in the temporary file. Its code is 2 * frame index for a begin, and 1 more for an end.
_EVENT = np.dtype([("time_ns", "i8"), ("code", "i4")])
_EVENTS_PER_READ = 1 << 16
# For fewer events, plain Python is faster than NumPy. That matters with many short asyncio tasks.
_MIN_BULK_EVENTS = 256


class _SpillFile:
    """A temporary file of events, which can be read back one track at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = 0
        # Where each track's events are, as a flat array of (index of first event, count) pairs.
        self.extents: dict[int, array[int]] = {}

    def add(self, tracks: IntArray, events: IntArray) -> None:
        """Append events, grouped by track. `tracks` has the track of each."""
        self._file.write(events[tracks.argsort(kind="stable")].data)
        distinct_tracks, counts = np.unique(tracks, return_counts=True)
        for track, count in zip(distinct_tracks.tolist(), counts.tolist(), strict=True):
            self.extents.setdefault(track, array("q")).extend((self._count, count))
            self._count += count

    def read(self, track: int) -> Iterator[IntArray]:
        """Yield a track's events in order, in arrays of bounded size."""
        extents = self.extents[track]
        buffer = bytearray()
        for first, count in zip(extents[::2], extents[1::2], strict=True):
            self._file.seek(first * _EVENT.itemsize)
            buffer += self._file.read(count * _EVENT.itemsize)
            if len(buffer) >= _EVENTS_PER_READ * _EVENT.itemsize or first == extents[-2]:
                yield np.frombuffer(buffer, _EVENT)
                buffer = bytearray()


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the JSON file. The format has no marks or counters."""
    stream = source.stream
    unfinished = Counter[int]()  # the number of unfinished spans, by track
    frames: dict[SpanLabel, int] = {}
    first_ns = last_ns = source.first_ns
    with tempfile.TemporaryFile(dir=source.scratch) as file:
        spill = _SpillFile(file)
        for batch in source:
            events = span_events(batch, stream.start_ns)
            kept = events.phase != MARK
            if not kept.any():
                continue
            labels, index = np.unique(events.label[kept], return_inverse=True)
            frame_of_label = [
                frames.setdefault(stream.labels[label], len(frames)) for label in labels.tolist()
            ]
            packed = np.empty(len(index), _EVENT)
            packed["time_ns"] = times = events.time_ns[kept]
            packed["code"] = 2 * np.array(frame_of_label)[index] + (events.phase[kept] == END)
            spill.add(events.track[kept], packed)
            first_ns = min(first_ns, int(times.min()))
            last_ns = max(last_ns, int(times.max()))
            unfinished.update(batch.spans.track[batch.spans.unfinished].tolist())

        # The viewer shows the file's name in its title, and a profile's name above the chart. So
        # those are where a warning will be seen.
        warning = "INCOMPLETE: " if source.losses else ""
        header = {
            "$schema": _SCHEMA,
            "exporter": f"kprof@{__version__}",
            "name": warning + " ".join([*source.losses, source.command or "kprof"]),
            "shared": {"frames": list(map(_frame, frames))},
        }
        yield _open_object(header) + b',"profiles":['
        profile = {"type": "evented", "unit": "nanoseconds"}
        limits = {"startValue": first_ns, "endValue": last_ns}
        tracks = sorted(spill.extents, key=lambda track: _display_order(source, track))
        for number, track in enumerate(tracks):
            title = {"name": warning + _profile_name(source, track, unfinished[track])}
            yield (b",\n" if number else b"\n") + _open_object(profile | title | limits)
            blocks = (block for packed in spill.read(track) for block in _encode_events(packed))
            yield b',"events":[' + next(filter(None, blocks)).removeprefix(b",")
            yield from blocks
            yield b"]}"
        if not tracks:  # the viewer refuses a file without a profile
            yield as_json(profile | limits | {"name": warning + "no spans", "events": []})
        yield b"]}\n"


def _open_object(members: Mapping[str, object]) -> bytes:
    """Return a JSON object without its closing brace, so that more members can follow."""
    return as_json(members).removesuffix(b"}")


def _encode_events(events: IntArray) -> Iterator[bytes]:
    """Yield the JSON for an array of `_EVENT`, with a comma before each event."""
    if len(events) < _MIN_BULK_EVENTS:
        yield b"".join([b"%s%d}" % (_event_prefix(0, code), ns) for ns, code in events.tolist()])
    else:
        suffixes = join_columns(decimals(events["time_ns"]), b"}")
        yield from encode_records(
            _event_prefix, [events["code"].astype(np.int64)], [(ALL_ROWS, suffixes)]
        )


def _event_prefix(_width: int, code: int) -> bytes:
    event_type = b"C" if code & 1 else b"O"  # close or open
    return b',\n{"type":"%s","frame":%d,"at":' % (event_type, code >> 1)


def _frame(label: SpanLabel) -> dict[str, object]:
    location = {"file": visible(label.file), "line": label.line} if label.file else {}
    return {"name": display_name(label)} | location


def _display_order(source: ExportSource, track_index: int) -> tuple[int, ...]:
    track = source.stream.tracks[track_index]
    return track.process, TRACK_KINDS.index(track.kind), track.number, track_index


def _profile_name(source: ExportSource, track_index: int, unfinished: int) -> str:
    track = source.stream.tracks[track_index]
    name = visible(track.name)
    if len(source.process_names) > 1:
        name = f"{source.process_names[track.process]}: {name}"
    return f"{name} ({unfinished:,} unfinished)" if unfinished else name
