"""What the exports hold."""

import asyncio
import json
import os
import threading
from pathlib import Path

import numpy as np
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
    exported,
    launch,
    off_track,
    slices_of,
    ties,
)
from support.helpers import MS, only_file, publish_slots, published_slots, recorded

every_format = pytest.mark.parametrize("form", FORMATS)
timelines = pytest.mark.parametrize("form", ["perfetto", "chrome"])


@every_format
def test_odd_names_stay_text(form, clock):
    with recorded("t"):
        for name in FOR_EXPORTS:
            with kprof.kernel(name), kprof.Section(name):
                kprof.mark(name)
                allocate(8, 64, space=name[:100])()
    result = exported(form)
    assert sorted(one.name for one in result.slices) == sorted([*FOR_EXPORTS.values()] * 2)
    assert {f"section {name}" for name in FOR_EXPORTS.values()} < {
        one.track for one in result.slices
    }
    if form in ("perfetto", "chrome"):
        assert [mark.name for mark in result.marks] == list(FOR_EXPORTS.values())
        assert list(result.levels) == [f"{name[:100]} memory" for name in FOR_EXPORTS.values()]
    if form in ("chrome", "speedscope"):
        assert "\\u" not in Path("out").read_text("utf-8").replace("\\\\", "")  # Perfetto shows it


@every_format
@pytest.mark.parametrize("second", ["B", "A"])
def test_overlapping_sections_lie_on_separate_tracks(form, second, clock):
    with recorded("t"):
        a, b = kprof.Section("A"), kprof.Section(second)
        for step, ms in ((a.start, 3), (b.start, 2), (a.stop, 2), (b.stop, 0)):
            step()
            clock.advance(ms)
    assert exported(form).slices == [
        Slice("section A", "A", 0, 5 * MS, 0),
        Slice("section B" if second == "B" else "section A (2)", second, 3 * MS, 7 * MS, 0),
    ]


@every_format
def test_ties_and_empty_spans_nest_as_they_were_emitted(form, clock):
    with recorded("t"):
        expected = ties(clock)
    assert off_track(exported(form).slices) == expected


@every_format
def test_a_window_is_small_and_keeps_whole_the_spans_that_cross_its_edges(form, clock, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_SIZE", 100)
    with recorded("t"), kprof.region("all"), kprof.Section("phase"):
        for _ in range(5000):
            with kprof.kernel("step"):
                clock.advance(ns=30_000_007)
    exported(form)
    whole = os.path.getsize("out")
    result = off_track(exported(form, "--from", "100s", "--to", "101000ms").slices)
    steps = [Slice("", "step", n * 30_000_007, (n + 1) * 30_000_007, 1) for n in range(3333, 3367)]
    assert result == [Slice("", name, 0, 5000 * 30_000_007, 0) for name in ("all", "phase")] + steps
    if form != "parquet":  # steps this regular pack into less than its footer takes
        assert os.path.getsize("out") < whole / 50


@every_format
def test_threads_tasks_and_streams_have_tracks_of_their_own(form, clock):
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
    slices = exported(form).slices
    assert slices[:3] == [
        Slice("Cuda 0 stream 1", "gpu", 4 * MS, 7 * MS, 0),
        Slice("Cuda 0 stream 2", "gpu", 5 * MS, 8 * MS, 0),
        Slice("Cuda 1 stream 1", "gpu", 6 * MS, 9 * MS, 0),
    ]
    assert [one.track.split()[0] for one in slices[3:]] == ["task"] * 2 + ["thread"] * 5
    assert len({one.track for one in slices}) == 7


@timelines
def test_marks_and_pauses_are_instants_inside_what_was_open(form, clock):
    with recorded("t"):
        with kprof.region("r"):
            kprof.mark("inside")
        kprof.mark("after")
        kprof.pause()
        clock.advance(2)
        kprof.resume()
    marks = [(mark.name, mark.start_ns, mark.depth) for mark in exported(form).marks]
    assert marks == [
        ("inside", 0, 1),
        ("after", 0, 0),
        ("(paused)", 0, 0),
        ("(resumed)", 2 * MS, 0),
    ]
    assert [mark.name for mark in exported(form, "--from", "1ms").marks] == ["(resumed)"]


@timelines
def test_memory_is_a_counter_for_each_space_and_a_window_opens_at_its_level(form, clock):
    with recorded("t"):
        release = allocate(100, 64)
        allocate(1 << 40, 64, "Cuda")
        clock.advance(2)
        allocate(50, 128)
        clock.advance(2)
        release()
    assert exported(form).levels == {
        "Host memory": [(0, 100), (2 * MS, 150), (4 * MS, 50)],
        "Cuda memory": [(0, 1 << 40)],
    }
    assert exported(form, "--from", "1ms", "--to", "3ms").levels == {
        "Host memory": [(MS, 100), (2 * MS, 150)],
        "Cuda memory": [(MS, 1 << 40)],
    }


@pytest.mark.parametrize("form", ["perfetto", "chrome", "parquet"])
def test_a_span_carries_its_bytes_and_flops_and_says_if_it_never_ended(form):
    with recorded("t"):
        with kprof.kernel("k", bytes=1 << 50, flops=7), kprof.kernel("plain"):
            pass
        kprof.push_region("open")
    assert exported(form).args == {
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
    place = (__file__, result.row("k")["line"])
    assert (kind.name, (source.file_name, source.line_number)) == ("reduce", place)


def test_ranks_and_a_pid_that_exec_reuses_are_separate_processes_on_one_clock(script, python):
    name = script("""
        import os, sys, kprof
        from kprof.core.backend import engine
        rank = int(os.environ["RANK"])
        engine.set_time(10**9 + 1000 * rank)
        with kprof.record("t", auto=False), kprof.kernel(f"k{rank}"):
            engine.set_time(10**9 + 1000 * rank + 5)
        if not rank:
            os.execve(sys.executable, [sys.executable, __file__], os.environ | {"RANK": "1"})
    """)
    assert python(name, env={"RANK": "0"}).stderr == ""
    for form in FORMATS:
        result = exported(form)
        first, second = off_track(result.slices)
        assert (first[1:4], second.end_ns - second.start_ns) == (("k0", 0, 5), 5)
        assert second.start_ns == 1000
        names = [*result.processes.values()] or [one.track for one in result.slices]
        assert form == "parquet" or [name[:6] for name in names] == ["rank 0", "rank 1"]
    table = kprof.load("t").spans()
    assert (list(table["process"]), list(table["rank"]), len({*table["pid"]})) == (
        [0, 1],
        [0, 1],
        1,
    )


@pytest.mark.parametrize("loss", ["killed", "dropped", "cut"])
def test_lost_data_shows_on_stderr_and_inside_every_export(loss, script, cli, capfd):
    name = script(f"""
        import os, kprof
        with kprof.region("open"):
            for _ in range(5000):
                kprof.fence("f")
            if {loss == "killed"}:
                os.kill(os.getpid(), 9)
    """)
    cli("run", "--no-auto", "-o", "t", *["--max-size", "64k"] * (loss == "dropped"), name)
    if loss == "cut":
        os.truncate(only_file("t"), 30_000)
    calls = sum(r["calls"] + r["unfinished"] for r in kprof.load("t").summary().to_dict()["rows"])
    for form in FORMATS:
        result = exported(form)
        assert loss in result.notice and loss in capfd.readouterr().err
        assert len(result.slices) == calls
        if form == "speedscope":
            assert "INCOMPLETE" in (track := result.slices[0].track) and "unfinished" in track
        else:
            assert result.args["open"] == {"unfinished": True}


@every_format
def test_a_trace_without_spans_gives_a_sound_file_and_says_so(form, capfd):
    with recorded("t"):
        pass
    assert (exported(form).slices, capfd.readouterr().err) == (
        [],
        "kprof: the trace has no spans\n",
    )


def test_any_program_and_window_export_as_a_plain_model_says(clock, monkeypatch):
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
        expected = sorted(one for one in spans if one.end_ns >= from_ns and one.start_ns <= to_ns)
        table = kprof.load("t").spans(from_ns=from_ns, to_ns=to_ns)
        assert off_track(slices_of(table)) == expected
        for form in FORMATS:
            result = exported(form, "--from", f"{from_ns}ns", "--to", f"{to_ns}ns")
            assert result.slices == slices_of(table)

    check()


@given(st.lists(st.integers(0, 62).flatmap(lambda n: st.integers(0, 1 << n)), min_size=1))
def test_numbers_of_any_size_are_encoded_exactly(numbers):
    column = np.array(numbers)
    assert [json.loads(bytes(row)) for row in bulk_encode.decimals(column)] == numbers
    micros = [bytes(row).decode().strip() for row in bulk_encode.decimals(column, 3)]
    assert micros == [f"{number // 1000}.{number % 1000:03}" for number in numbers]
    packets = (b"\x0a%c\x40%s" % (len(row) + 1, bytes(row)) for row in bulk_encode.varints(column))
    assert [one.timestamp for one in Trace.FromString(b"".join(packets)).packet] == numbers


def test_records_that_make_no_sense_still_give_sound_exports(clock):
    with recorded("t"), kprof.region("r"), kprof.Section("s"), kprof.kernel("k", bytes=8):
        kprof.mark("m")
        allocate(8, 64)()
        launch("gpu").device_time(clock.ns, 5)
        clock.advance(1)
    path = only_file("t")
    sound = published_slots(path)
    change = st.tuples(st.integers(0, len(sound) - 1), st.sampled_from([0, 17, 21, 26, 63, 255]))

    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(change, min_size=1, max_size=6))
    def check(changes):
        slots = bytearray(sound)
        for place, value in changes:
            slots[place] = value
        publish_slots(path, bytes(slots))
        assert len({len(exported(form).slices) for form in FORMATS}) == 1

    check()
