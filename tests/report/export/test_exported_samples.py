"""The sampled stacks in the speedscope and Perfetto exports."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from kprof.cli import main
from kprof.tracefile import layout as fmt
from kprof.tracefile.read import reader
from support.forged import MS
from support.forged_samples import SAMPLE_NS, SampledFile, own, typical

SOLVE = "<module> (app.py:6) > solve (app.py:{})"
#: The milliseconds of each stack in the `typical` trace.
IN_SOLVE = {
    SOLVE.format(3) + " > dgemm (OpenBLAS)": 200,
    SOLVE.format(4): 80,
    SOLVE.format(4) + " > thread pool (OpenMP) > (idle)": 20,
    SOLVE.format(5) + " > (compiling)": 40,
    SOLVE.format(5) + " > cached (compiled)": 60,
}
IMPORT = "<module> (app.py:1) > _find_and_load (<frozen importlib._bootstrap>:10) > (importing)"
FIT = "_fit_context.<locals>.wrapper (base.py:10) > KMeans.fit (_kmeans.py:10)"
WAIT = "<module> (app.py:8) > (waiting)"
TYPICAL = IN_SOLVE | {IMPORT: 80, f"<module> (app.py:7) > {FIT}": 20, WAIT: 200}


def read_speedscope(data):
    """Return the milliseconds of each stack, and the file and line of each frame, by name."""
    document = json.loads(data)
    frames, stacks = document["shared"]["frames"], Counter()
    for profile in document["profiles"]:
        if profile["type"] == "sampled":
            assert profile["endValue"] - profile["startValue"] == sum(profile["weights"])
            for stack, weight in zip(profile["samples"], profile["weights"], strict=True):
                stacks[" > ".join(frames[index]["name"] for index in stack)] += weight / MS
    return stacks, {each["name"]: (each.get("file", ""), each.get("line", 0)) for each in frames}


def read_perfetto(data):
    """Return the same as `read_speedscope`, using Perfetto's own definitions of its messages."""
    trace = Trace.FromString(data)
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    stacks, locations, tables, waiting = Counter(), {}, {}, None

    def name_of(callstack_iid):
        names = []
        for frame_id in tables["callstacks", callstack_iid].frame_ids:
            frame = tables["frames", frame_id]
            assert ("mappings", frame.mapping_id) in tables
            names.append(tables["function_names", frame.function_name_id].str.decode())
            path = (
                tables["source_paths", frame.source_path_iid].str if frame.source_path_iid else b""
            )
            locations[names[-1]] = path.decode(), frame.line_number
        return " > ".join(names)

    for packet in trace.packet:
        if packet.trusted_packet_sequence_id == 1:  # the spans
            continue
        if packet.sequence_flags == packet.SEQ_INCREMENTAL_STATE_CLEARED:
            tables.clear()
            period_ns = packet.trace_packet_defaults.perf_sample_defaults.timebase.period
        for field, entries in packet.interned_data.ListFields():
            tables |= {(field.name, entry.iid): entry for entry in entries}
        if packet.HasField("perf_sample"):
            stacks[name_of(packet.perf_sample.callstack_iid)] += period_ns / MS
        elif packet.track_event.type == TrackEvent.TYPE_SLICE_BEGIN:
            waiting = packet
        elif packet.track_event.type == TrackEvent.TYPE_SLICE_END:
            name = waiting.track_event.debug_annotations[0].string_value + " > (waiting)"
            stacks[name] += (packet.timestamp - waiting.timestamp) / MS
    return stacks, locations


@pytest.fixture(params=["speedscope", "perfetto"])
def export(request):
    """Return a function that exports the trace "t" with some flags, and reads the result."""

    def run(*flags):
        assert main(["export", "t", "--format", request.param, "-o", "out", *flags]) == 0
        read = read_speedscope if request.param == "speedscope" else read_perfetto
        return read(Path("out").read_bytes())

    return run


def without_waiting(stacks):
    return {name: ms for name, ms in stacks.items() if name != WAIT}


@pytest.mark.parametrize("batch_size", [1, 1 << 16])
def test_stacks_cross_python_compiled_and_native_code(export, monkeypatch, batch_size):
    monkeypatch.setattr(reader, "BATCH_SIZE", batch_size)
    typical("t")
    stacks, locations = export()
    assert without_waiting(stacks) == without_waiting(TYPICAL) and stacks[WAIT] > 0
    assert locations["solve (app.py:3)"] == ("app.py", 3)
    assert locations["dgemm (OpenBLAS)"] == ("", 0)


def test_each_process_has_its_own_samples(export):
    typical("t")
    typical("t", pid=101, worker=True)
    assert export("--within", "solve")[0] == {name: 2 * ms for name, ms in IN_SOLVE.items()}


def test_a_long_sample_counts_for_its_whole_weight_and_a_wait_is_cut_at_the_window(export):
    file = SampledFile("t")
    for line, flags, weight_ms in [(1, 0, 4)] * 5 + [(2, 0, 40), (8, fmt.SAMPLE_WAITING, 200)]:
        file.ns += weight_ms * MS
        stack = file.chain(fmt.STACK, [file._python_frame(own("<module>", line))])
        file.raw_sample(stack, flags=flags, weight_ns=weight_ms * MS)
    file.end()
    first, second = "<module> (app.py:1)", "<module> (app.py:2)"
    assert export()[0] == {first: 20, second: 40, WAIT: 200}
    assert export("--from", "8ms", "--to", "100ms")[0] == {first: 12, second: 40, WAIT: 40}
    assert export("--from", "200ms")[0] == {WAIT: 60}


def test_within_says_why_it_has_nothing_to_export(capsys):
    typical("t")
    assert main(["export", "t", "-o", "out.pftrace", "--within", "solv"]) == 2
    assert "there are some from inside 'solve'" in capsys.readouterr().err
    assert main(["export", "t", "-o", "out.json", "--within", "solve"]) == 2
    assert "the chrome format has none" in capsys.readouterr().err
    assert not list(Path().glob("out*"))


def test_awkward_names_and_damaged_samples_are_exported_safely(export):
    file = SampledFile("t")
    file.sample([own('a"\x1b\n', 1, file="é\t.py")], count=3)
    next_id = len(file._label_ids) + 1
    cycle = file.define(fmt.Label(fmt.STACK, next_id, "", "", next_id))
    file.ns += SAMPLE_NS
    for weight_ns in (SAMPLE_NS, 0, 1 << 62):
        file.raw_sample(cycle, cycle, cycle, weight_ns=weight_ns)
    file.end()
    stacks, _ = export()
    assert stacks.pop("(unknown)") == 4
    assert [name.isprintable() for name in stacks] == [True]


def test_events_and_the_other_formats_ignore_samples(capsys):
    typical("t")
    assert main(["events", "t"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 6  # the begins and ends of three spans
    assert main(["export", "t", "-o", "out.json"]) == 0
    assert "dgemm" not in Path("out.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["speedscope", "perfetto"])
def test_memory_does_not_grow_with_the_number_of_samples(format_name, monkeypatch):
    # With small buffers, a short trace is enough to fill them.
    monkeypatch.setattr(reader, "BATCH_SIZE", 1000)
    monkeypatch.setattr(fmt, "MAX_CHUNK", 1 << 14)
    monkeypatch.setattr("kprof.report.export.speedscope._EVENTS_PER_READ", 1000)
    monkeypatch.setattr("kprof.analysis.timeline.stream.keep_freed_memory", lambda: None)
    peaks = []
    for count in (1, 5_000, 25_000):  # the first only imports the modules
        file = SampledFile(f"t{count}")
        file.sample([own("<module>", 1), own("f", 2)], count=count)
        file.end()
        tracemalloc.start()
        assert main(["export", f"t{count}", "--format", format_name, "-o", "out"]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
