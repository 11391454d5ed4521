"""Parsing each export format strictly into one common form, and emitting spans to export."""

import gzip
import json
from collections import defaultdict
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import kprof
from kprof import events as ev
from kprof.cli import main
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout

FORMATS = ("perfetto", "chrome", "speedscope", "parquet")


class Slice(NamedTuple):
    """A span, or a mark, as an export has it."""

    track: str
    name: str
    start_ns: int
    end_ns: int
    depth: int


class Export:
    """The contents of an exported file. A parser calls `begin`, `end` and `mark` for each event.

    Their `key` identifies a track, and `track` is its name. They assert that the events of each
    track nest, and are in time order.
    """

    def __init__(self):
        self.slices = []
        self.marks = []
        self.levels = defaultdict(list)  # (time_ns, bytes) pairs, by the name of a memory track
        self.args = defaultdict(dict)  # by the name of a span
        self.processes = {}  # names, by pid
        self.notice = ""  # what the file says about lost data
        self._stacks = defaultdict(list)
        self._last_ns = defaultdict(int)

    def begin(self, key, name, time_ns):
        self._check_time_order(key, time_ns)
        self._stacks[key].append((name, time_ns))

    def end(self, key, track, time_ns, args, expected_name=None):
        self._check_time_order(key, time_ns)
        name, start_ns = self._stacks[key].pop()
        assert expected_name in (None, name)
        self.slices.append(Slice(track, name, start_ns, time_ns, len(self._stacks[key])))
        self.args[name] |= args

    def mark(self, key, track, name, time_ns):
        self._check_time_order(key, time_ns)
        self.marks.append(Slice(track, name, time_ns, time_ns, len(self._stacks[key])))

    def _check_time_order(self, key, time_ns):
        assert time_ns >= self._last_ns[key]
        self._last_ns[key] = time_ns

    def finished(self):
        assert not any(self._stacks.values())
        self.slices.sort()
        return self


def exported(format_name, *flags, trace="t"):
    """Run `kprof export` in this process, writing the file "out". Return it as an `Export`."""
    assert main(["export", trace, "--format", format_name, "-o", "out", *flags]) == 0
    return read(format_name, Path("out").read_bytes())


def read(format_name, data):
    """Parse the bytes of an export, which may be gzipped, into an `Export`."""
    result = Export()
    _READERS[format_name](gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data, result)
    return result.finished()


def slices_of(table):
    """Return the sorted slices of a table such as `trace.spans()` returns."""
    return sorted(map(Slice, *(list(table[name]) for name in Slice._fields)))


def _read_perfetto(data, result):
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

    trace = Trace.FromString(data)
    tracks, names = {}, {}
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    for packet in trace.packet:
        for entry in packet.interned_data.event_names:
            assert entry.name not in names.values()
            names[entry.iid] = entry.name
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid not in tracks and track.parent_uuid in (0, *tracks)
            tracks[track.uuid] = track.name
            if track.HasField("process"):
                result.processes[track.process.pid] = track.process.process_name
        if not packet.HasField("track_event"):
            continue
        event, time_ns = packet.track_event, packet.timestamp
        key, track = event.track_uuid, tracks[event.track_uuid]
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            result.begin(key, names[event.name_iid], time_ns)
        elif event.type == TrackEvent.TYPE_SLICE_END:
            args = {a.name: getattr(a, a.WhichOneof("value")) for a in event.debug_annotations}
            result.end(key, track, time_ns, args)
        elif event.type == TrackEvent.TYPE_COUNTER:
            result.levels[track].append((time_ns, event.counter_value))
        elif "incomplete" in track:
            result.notice += event.name
        else:
            result.mark(key, track, names[event.name_iid], time_ns)


def _read_chrome(data, result):
    document, tracks = json.loads(data.decode(), parse_float=Decimal), {}
    for event in document["traceEvents"]:
        phase, name, args = event["ph"], event["name"], event.get("args", {})
        key, time_ns = (event["pid"], event.get("tid")), int(event.get("ts", 0) * 1000)
        if (phase, name) == ("M", "thread_name"):
            tracks[key] = args["name"]
        elif (phase, name) == ("M", "process_name"):
            result.processes[event["pid"]] = args["name"]
        elif phase == "B":
            result.begin(key, name, time_ns)
        elif phase == "E":
            result.end(key, tracks[key], time_ns, args, name)
        elif phase == "C":
            result.levels[name].append((time_ns, args["bytes"]))
        elif phase == "i" and event["s"] == "g":
            result.notice += name
        elif phase == "i":
            result.mark(key, tracks[key], name, time_ns)
    assert document["otherData"]["kprof"]["complete"] == (not result.notice)


def _read_speedscope(data, result):
    document = json.loads(data.decode())
    if document["name"].startswith("INCOMPLETE"):
        result.notice = document["name"]
    assert document["profiles"]
    for key, profile in enumerate(document["profiles"]):
        for event in profile["events"]:
            assert profile["startValue"] <= event["at"] <= profile["endValue"]
            name = document["shared"]["frames"][event["frame"]]["name"]
            if event["type"] == "O":
                result.begin(key, name, event["at"])
            else:
                result.end(key, profile["name"], event["at"], {}, name)


def _read_parquet(data, result):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = pq.ParquetFile(pa.BufferReader(data))
    table = file.read(use_threads=False)
    result.slices = slices_of(table.to_pydict())
    result.notice = " ".join(json.loads(file.metadata.metadata[b"kprof"])["losses"])
    for row in table.to_pylist():
        result.args[row["name"]] |= {k: row[k] for k in ("bytes", "flops", "unfinished") if row[k]}


_READERS = {
    "perfetto": _read_perfetto,
    "chrome": _read_chrome,
    "speedscope": _read_speedscope,
    "parquet": _read_parquet,
}


def launch(name, stream=1, device=0):
    """Emit a CUDA kernel launch. Return an object whose `device_time` reports its execution."""
    span = engine.Span(layout.FOR, name, ev.device_id("Cuda", device, stream), "", 0)
    with detailed_events.launching(span) as opened:
        return opened


def allocate(size, address, space="Host", name="block"):
    """Emit an allocation. Return a function that emits its deallocation."""
    block = ev.AllocDescriptor(space, name, address, size)
    token = detailed_events.emit_allocation(block)
    return lambda: detailed_events.emit_deallocation(block, token)


def emit_tied_spans(clock):
    """Emit spans with equal times, whose nesting only their order shows.

    Returns the expected slices, with "" for their track.
    """
    with kprof.region("empty before"):
        pass
    with kprof.region("outer"), kprof.region("same"):
        with kprof.region("empty first"), kprof.region("empty inside"):
            pass
        with kprof.region("same"):
            clock.advance(ns=1001)
        with kprof.region("empty last"):
            pass
    with kprof.region("empty after"):
        pass
    spans = [("empty before", 0, 0, 0), ("outer", 0, 1001, 0), ("same", 0, 1001, 1)]
    spans += [("empty first", 0, 0, 2), ("empty inside", 0, 0, 3), ("same", 0, 1001, 2)]
    spans += [("empty last", 1001, 1001, 2), ("empty after", 1001, 1001, 0)]
    return sorted(Slice("", *span) for span in spans)


def without_tracks(slices):
    """Return the slices sorted, with "" for each track, since threads' numbers vary."""
    return sorted(item._replace(track="") for item in slices)
