"""Exporting to speedscope's JSON format.

Each track of spans is an "evented" profile, and each sampled thread is a "sampled" profile.

The format needs each profile's events together, but a trace interleaves its tracks. So the events
are first written to one temporary file in binary, and then read back track by track.
Samples go through a second file in the same way.
"""

import functools
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import IO

import numpy as np

from kprof._version import __version__
from kprof.analysis.timeline.batches import SampleFrame, SpanLabel, TimelineBatch
from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.common.text import visible
from kprof.report.export.bulk_encode import (
    ALL_ROWS,
    as_json,
    decimals,
    encode_records,
    join_columns,
)
from kprof.report.export.source import (
    END,
    MARK,
    ExportSource,
    display_name,
    frame_name,
    span_events,
)
from kprof.tracefile.read.batch import IntArray

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"
# An event in the temporary file. Its code is 2 * frame index for a begin, and 1 more for an end.
_EVENT = np.dtype([("time_ns", "i8"), ("code", "i4")])
# A sample in the temporary file. Its code is 2 * stack index, and 1 more if the thread was waiting.
_SAMPLE = np.dtype([("weight_ns", "i8"), ("code", "i4")])
_WAITING_FRAME = {"name": "(waiting)"}
_EVENTS_PER_READ = 1 << 16
_SAMPLES_PER_BLOCK = 1 << 10  # of output; a deep stack takes a kilobyte or more
# For fewer events, plain Python is faster than NumPy. That matters with many short asyncio tasks.
_MIN_BULK_EVENTS = 256


class _SpillFile:
    """A temporary file of events or samples, which can be read back one track at a time."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[np.void]) -> None:
        self._file = file
        self._dtype = dtype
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
            self._file.seek(first * self._dtype.itemsize)
            buffer += self._file.read(count * self._dtype.itemsize)
            if len(buffer) >= _EVENTS_PER_READ * self._dtype.itemsize or first == extents[-2]:
                yield np.frombuffer(buffer, self._dtype)
                buffer = bytearray()


class _SampledProfiles:
    """Collects the samples of each thread in a temporary file, and then encodes their profiles."""

    def __init__(self, source: ExportSource, file: IO[bytes]) -> None:
        self._source = source
        sampled = source.stream.sampled
        self._frames, self._stacks = (sampled.frames, sampled.stacks) if sampled else ([], [])
        # A profile's key is `process index << 32 | thread id`.
        self._spill = _SpillFile(file, _SAMPLE)
        self._total_ns = Counter[int]()
        self._cpu_ns = Counter[int]()

    def __bool__(self) -> bool:
        return bool(self._total_ns)

    def add(self, batch: TimelineBatch) -> None:
        samples = batch.samples
        if not len(samples.stack):
            return
        packed = np.empty(len(samples.stack), _SAMPLE)
        packed["weight_ns"] = samples.weight_ns
        packed["code"] = 2 * samples.stack + samples.waiting
        keys = batch.process << 32 | samples.thread
        self._spill.add(keys, packed)
        for key in np.unique(keys).tolist():
            self._total_ns[key] += sum(samples.weight_ns[keys == key].tolist())
            self._cpu_ns[key] += sum(samples.weight_ns[(keys == key) & ~samples.waiting].tolist())

    def frames(self) -> list[Mapping[str, object]]:
        """Return the frames that the profiles refer to. The last stands for waiting."""
        return [*map(_sampled_frame, self._frames), _WAITING_FRAME] if self else []

    def encode(self, first_frame: int, warning: str, is_first: bool) -> Iterator[bytes]:
        """Yield the profiles, the busiest thread's first.

        `first_frame` is the index of the first of `frames()` among the file's frames. `warning`
        goes before each name, and `is_first` says that no other profile comes before these.
        """

        @functools.lru_cache(maxsize=1 << 12)
        def stack_json(code: int) -> bytes:
            frames = [*self._stacks[code >> 1], *[len(self._frames)] * (code & 1)]
            return b",\n" + as_json([first_frame + frame for frame in frames])

        for key in sorted(self._total_ns, key=lambda key: (-self._cpu_ns[key], key)):
            profile = {
                "type": "sampled",
                "unit": "nanoseconds",
                "name": warning + self._name(key),
                "startValue": 0,
                "endValue": self._total_ns[key],
            }
            yield (b"\n" if is_first else b",\n") + _open_object(profile)
            is_first = False
            yield from self._array(b"samples", key, "code", stack_json)
            yield from self._array(b"weights", key, "weight_ns", b",%d".__mod__)
            yield b"}"

    def _array(
        self, name: bytes, key: int, column: str, encode_item: Callable[[int], bytes]
    ) -> Iterator[bytes]:
        """Yield a profile's member `name`. `encode_item` returns a comma, and then one item."""
        blocks = (
            b"".join(map(encode_item, packed[column][start : start + _SAMPLES_PER_BLOCK].tolist()))
            for packed in self._spill.read(key)
            for start in range(0, len(packed), _SAMPLES_PER_BLOCK)
        )
        yield b',"%s":[' % name + next(blocks).removeprefix(b",")
        yield from blocks
        yield b"]"

    def _name(self, key: int) -> str:
        process, thread = divmod(key, 1 << 32)
        name = f"samples of {self._source.thread_name(process, thread)}"
        process_names = self._source.process_names
        return f"{process_names[process]}: {name}" if len(process_names) > 1 else name


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the JSON file. The format has no marks or counters."""
    stream = source.stream
    unfinished = Counter[int]()  # the number of unfinished spans, by track
    frames: dict[SpanLabel, int] = {}
    first_ns = last_ns = source.first_ns
    with (
        tempfile.TemporaryFile(dir=source.scratch) as event_file,
        tempfile.TemporaryFile(dir=source.scratch) as sample_file,
    ):
        spill = _SpillFile(event_file, _EVENT)
        sampled_profiles = _SampledProfiles(source, sample_file)
        for batch in source:
            sampled_profiles.add(batch)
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
        notices = filter(None, [*source.losses, source.folding_note])
        header = {
            "$schema": _SCHEMA,
            "exporter": f"kprof@{__version__}",
            "name": warning + " ".join([*notices, source.command or "kprof"]),
            "shared": {"frames": [*map(_frame, frames), *sampled_profiles.frames()]},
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
        yield from sampled_profiles.encode(len(frames), warning, is_first=not tracks)
        if not (tracks or sampled_profiles):  # the viewer refuses a file without a profile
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


def _sampled_frame(frame: SampleFrame) -> dict[str, object]:
    members = {"name": frame_name(frame), "file": visible(frame.file), "line": frame.line}
    return {key: value for key, value in members.items() if value or key == "name"}


def _display_order(source: ExportSource, track_index: int) -> tuple[int, ...]:
    track = source.stream.tracks[track_index]
    return track.process, TRACK_KINDS.index(track.kind), track.number, track_index


def _profile_name(source: ExportSource, track_index: int, unfinished: int) -> str:
    track = source.stream.tracks[track_index]
    name = visible(track.name)
    if len(source.process_names) > 1:
        name = f"{source.process_names[track.process]}: {name}"
    return f"{name} ({unfinished:,} unfinished)" if unfinished else name
