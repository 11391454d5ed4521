"""What each export format contains, checked by parsing the exported files."""

import asyncio
import os
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import kprof
from kprof.report.export import bulk_encode
from kprof.tracefile.read import reader
from support.awkward import FOR_EXPORTS
from support.export_helpers import (
    FORMATS,
    Slice,
    allocate,
    emit_tied_spans,
    exported,
    launch,
    slices_of,
    without_tracks,
)
from support.helpers import MS, only_file, publish_slots, published_slots, recorded

every_format = pytest.mark.parametrize("format_name", FORMATS)
timeline_formats = pytest.mark.parametrize("format_name", ["perfetto", "chrome"])


@every_format
def test_names_with_special_characters_are_exported_as_plain_text(format_name, clock):
    with recorded("t"):
        for name in FOR_EXPORTS:
            with kprof.kernel(name), kprof.Section(name):
                kprof.mark(name)
                allocate(8, 64, space=name[:100])()
    result = exported(format_name)
    assert sorted(span.name for span in result.slices) == sorted([*FOR_EXPORTS.values()] * 2)
    assert {f"section {name}" for name in FOR_EXPORTS.values()} < {
        span.track for span in result.slices
    }
    if format_name in ("perfetto", "chrome"):
        assert [mark.name for mark in result.marks] == list(FOR_EXPORTS.values())
        assert list(result.levels) == [f"{name[:100]} memory" for name in FOR_EXPORTS.values()]
    if format_name in ("chrome", "speedscope"):
        # Perfetto would display such an escape without decoding it.
        assert "\\u" not in Path("out").read_text("utf-8").replace("\\\\", "")


@every_format
@pytest.mark.parametrize("second", ["B", "A"])
def test_overlapping_sections_lie_on_separate_tracks(format_name, second, clock):
    with recorded("t"):
        a, b = kprof.Section("A"), kprof.Section(second)
        for step, ms in ((a.start, 3), (b.start, 2), (a.stop, 2), (b.stop, 0)):
            step()
            clock.advance(ms)
    assert exported(format_name).slices == [
        Slice("section A", "A", 0, 5 * MS, 0),
        Slice("section B" if second == "B" else "section A (2)", second, 3 * MS, 7 * MS, 0),
    ]


@every_format
def test_spans_with_equal_times_nest_as_they_were_emitted(format_name, clock):
    with recorded("t"):
        expected = emit_tied_spans(clock)
    assert without_tracks(exported(format_name).slices) == expected


@every_format
def test_a_window_is_small_and_keeps_whole_the_spans_that_cross_its_edges(
    format_name, clock, monkeypatch
):
    monkeypatch.setattr(reader, "BATCH_SIZE", 100)
    with recorded("t"), kprof.region("all"), kprof.Section("phase"):
        for _ in range(5000):
            with kprof.kernel("step"):
                clock.advance(ns=30_000_007)
    exported(format_name)
    whole = os.path.getsize("out")
    result = without_tracks(exported(format_name, "--from", "100s", "--to", "101000ms").slices)
    steps = [Slice("", "step", n * 30_000_007, (n + 1) * 30_000_007, 1) for n in range(3333, 3367)]
    assert result == [Slice("", name, 0, 5000 * 30_000_007, 0) for name in ("all", "phase")] + steps
    if format_name != "parquet":  # such regular spans compress to less than its footer
        assert os.path.getsize("out") < whole / 50


@every_format
def test_threads_tasks_and_streams_have_tracks_of_their_own(format_name, clock):
    @kprof.region("task")
    async def task():
        clock.advance(1)
        await asyncio.sleep(0)

    async def tasks():
        await asyncio.gather(task(), task())

    with recorded("t"), kprof.region("main"):
        start_ns = clock.ns
        thread = threading.Thread(target=kprof.region("thread")(lambda: clock.advance(1)))
        thread.start()
        thread.join()
        asyncio.run(tasks())
        launches = [launch("gpu"), launch("gpu", stream=2), launch("gpu", device=1)]
        clock.advance(10)
        for ms, opened in enumerate(launches, 4):
            opened.device_time(start_ns + ms * MS, 3 * MS)
    slices = exported(format_name).slices
    assert slices[:3] == [
        Slice("Cuda 0 stream 1", "gpu", 4 * MS, 7 * MS, 0),
        Slice("Cuda 0 stream 2", "gpu", 5 * MS, 8 * MS, 0),
        Slice("Cuda 1 stream 1", "gpu", 6 * MS, 9 * MS, 0),
    ]
    assert [span.track.split()[0] for span in slices[3:]] == ["task"] * 2 + ["thread"] * 5
    assert len({span.track for span in slices}) == 7


@timeline_formats
def test_marks_and_pauses_are_instants_inside_the_open_spans(format_name, clock):
    with recorded("t"):
        with kprof.region("r"):
            kprof.mark("inside")
        kprof.mark("after")
        kprof.pause()
        clock.advance(2)
        kprof.resume()
    marks = [(mark.name, mark.start_ns, mark.depth) for mark in exported(format_name).marks]
    assert marks == [
        ("inside", 0, 1),
        ("after", 0, 0),
        ("(paused)", 0, 0),
        ("(resumed)", 2 * MS, 0),
    ]
    assert [mark.name for mark in exported(format_name, "--from", "1ms").marks] == ["(resumed)"]


@timeline_formats
def test_each_memory_space_is_a_counter_that_starts_a_window_at_its_current_level(
    format_name, clock
):
    with recorded("t"):
        release = allocate(100, 64)
        allocate(1 << 40, 64, "Cuda")
        clock.advance(2)
        allocate(50, 128)
        clock.advance(2)
        release()
    assert exported(format_name).levels == {
        "Host memory": [(0, 100), (2 * MS, 150), (4 * MS, 50)],
        "Cuda memory": [(0, 1 << 40)],
    }
    assert exported(format_name, "--from", "1ms", "--to", "3ms").levels == {
        "Host memory": [(MS, 100), (2 * MS, 150)],
        "Cuda memory": [(MS, 1 << 40)],
    }


@pytest.mark.parametrize("format_name", ["perfetto", "chrome", "parquet"])
def test_a_span_carries_its_bytes_and_flops_and_says_if_it_never_ended(format_name):
    with recorded("t"):
        with kprof.kernel("k", bytes=1 << 50, flops=7), kprof.kernel("plain"):
            pass
        kprof.push_region("open")
    assert exported(format_name).args == {
        "k": {"bytes": 1 << 50, "flops": 7},
        "plain": {},
        "open": {"unfinished": True},
    }


def test_perfetto_gets_each_spans_kind_and_source():
    with recorded("t") as result, kprof.kernel("k", "reduce"):
        pass
    exported("perfetto")
    packets = Trace.FromString(Path("out").read_bytes()).packet
    (data,) = [packet.interned_data for packet in packets if packet.HasField("interned_data")]
    (event,) = [packet.track_event for packet in packets if packet.track_event.name_iid]
    (kind,), (source,) = data.event_categories, data.source_locations
    assert (event.category_iids, event.source_location_iid) == ([kind.iid], source.iid)
    location = (__file__, result.row("k")["line"])
    assert (kind.name, (source.file_name, source.line_number)) == ("reduce", location)


@every_format
def test_a_trace_without_spans_gives_a_valid_file_and_a_notice(format_name, capfd):
    with recorded("t"):
        pass
    assert (exported(format_name).slices, capfd.readouterr().err) == (
        [],
        "kprof: the trace has no spans\n",
    )


def test_the_export_of_any_program_and_window_matches_a_simple_model(clock, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_SIZE", 1)
    monkeypatch.setattr(bulk_encode, "_OUTPUT_BLOCK_BYTES", 500)
    steps = st.lists(st.sampled_from(["push", "push", "pop", "pop", 0, 1, 2, "wait"]), max_size=25)

    @settings(max_examples=15)
    @given(steps, st.integers(1, 40), st.integers(0, 20), st.integers(1, 40))
    def check(steps, repeats, from_ns, length):
        stack, running, spans, now = [], {}, [], 0
        with recorded("t", force=True), kprof.region("all"):
            sections = [kprof.Section("s") for _ in range(3)]
            for step in steps * repeats + ["wait"] * 20 + ["pop"] * (len(steps) * repeats):
                if step == "push":
                    stack.append((f"r{len(spans) % 3}", now))
                    kprof.push_region(stack[-1][0])
                elif step == "pop" and stack:
                    kprof.pop_region()
                    spans.append(Slice("", *stack.pop(), now, len(stack) + 1))
                elif step == "wait":
                    clock.advance(ns=1)
                    now += 1
                elif step in running:
                    sections[step].stop()
                    spans.append(Slice("", "s", running.pop(step), now, 0))
                elif step != "pop":
                    sections[step].start()
                    running[step] = now
            for step, start in running.items():
                sections[step].stop()
                spans.append(Slice("", "s", start, now, 0))
        spans.append(Slice("", "all", 0, now, 0))
        to_ns = from_ns + length
        expected = sorted(
            span for span in spans if span.end_ns >= from_ns and span.start_ns <= to_ns
        )
        table = kprof.load("t").spans(from_ns=from_ns, to_ns=to_ns)
        assert without_tracks(slices_of(table)) == expected
        for format_name in FORMATS:
            result = exported(format_name, "--from", f"{from_ns}ns", "--to", f"{to_ns}ns")
            assert result.slices == slices_of(table)

    check()


def test_meaningless_records_still_give_valid_exports(clock):
    with recorded("t"), kprof.region("r"), kprof.Section("s"), kprof.kernel("k", bytes=8):
        kprof.mark("m")
        allocate(8, 64)()
        launch("gpu").device_time(clock.ns, 5)
        clock.advance(1)
    path = only_file("t")
    original = published_slots(path)
    change = st.tuples(st.integers(0, len(original) - 1), st.sampled_from([0, 17, 21, 26, 63, 255]))

    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(change, min_size=1, max_size=6))
    def check(changes):
        slots = bytearray(original)
        for offset, value in changes:
            slots[offset] = value
        publish_slots(path, bytes(slots))
        assert len({len(exported(format_name).slices) for format_name in FORMATS}) == 1

    check()
