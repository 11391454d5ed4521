import csv
import io
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout
from kprof.tracefile.read import reader
from support.helpers import MS, Result, assert_one_line_error, c_engine_only, recorded

CUDA = ev.device_id("Cuda")


def narrowed(source, **keywords):
    result = Result()
    result.data = source.trace.summary(**keywords).to_dict()
    return result


def work(clock, name, ms, **declared):
    with kprof.kernel(name, **declared):
        clock.advance(ms)


def launch(name, size=8):
    with detailed_events.launching(engine.Span(layout.FOR, name, CUDA, "k.py", 3, size)) as opened:
        return opened


@pytest.fixture
def solver(clock):
    with recorded("t") as result:
        clock.advance(100)
        with kprof.region("main"):
            work(clock, "k", 50)
            kprof.mark("outside")
            for ms in (20, 4, 4):
                with kprof.region("step"):
                    clock.advance(1)
                    work(clock, "k", ms)
                    kprof.mark("inside")
                clock.advance(7)
    return result


def test_within_a_region_every_figure_is_of_that_part(solver):
    part = narrowed(solver, within="step")
    assert (part.shape, part.calls) == ({"step": {"k": {}}}, {"step": 3, "k": 3})
    assert (part["wall_ns"], part["untracked_ns"]) == (31 * MS, 0)
    assert [part.row("k")[key] for key in ("total_ns", "max_ns")] == [28 * MS, 20 * MS]
    assert (part.row("step")["share"], part.row("k")["share"]) == (1, 28 / 31)
    assert part["marks"] == [{"name": "inside", "count": 3}]
    assert part["narrowing"] == {"within": "step", "skip_first": 0}
    assert (solver["narrowing"], narrowed(solver, skip_first=0).data) == (None, solver.data)


def test_skipping_calls_of_the_region_skips_what_is_inside_them_in_every_format(solver, cli):
    part, flags = narrowed(solver, within="step", skip_first=1), ("--within=step", "--skip-first=1")
    assert (part["wall_ns"], part.row("k")["share"]) == (10 * MS, 0.8)
    assert json.loads(cli("report", "t", *flags, "--format", "json").stdout) == part.data
    *_, line = csv.DictReader(io.StringIO(cli("report", "t", *flags, "--format=csv").stdout))
    assert [line[key] for key in ("share", "within", "skip_first")] == ["0.8", "step", "1"]
    text = cli("report", "t", *flags).stdout
    assert 'Within "step", without its first call.' in text
    assert " 80.0% " in text


def test_without_a_region_the_first_calls_of_each_row_are_skipped(solver):
    part = narrowed(solver, skip_first=2)
    assert (part.calls, part.shape) == ({"step": 1, "k": 2}, {"step": {"k": {}}, "k": {}})
    assert (part["wall_ns"], part["untracked_ns"]) == (109 * MS, 100 * MS)


def test_a_part_that_is_not_there_is_an_error_that_names_the_fix(solver, cli):
    assert_one_line_error(cli("report", "t", "--within", "stpe"), '"stpe"', 'mean "step"')
    assert_one_line_error(cli("report", "t", "--skip-first", "-1"), "--skip-first")
    for keywords, words in [
        ({"within": "Main"}, 'mean "main"'),
        ({"within": "step", "skip_first": 3}, "only 3 calls"),
        ({"skip_first": 10**30}, "more than 4 calls"),
        ({"skip_first": -1}, "0 or more"),
    ]:
        with pytest.raises(ValueError, match=words):
            solver.trace.summary(**keywords)
    for keywords in ({"within": 1}, {"skip_first": "1"}, {"skip_first": True}):
        with pytest.raises(TypeError):
            solver.trace.summary(**keywords)


def test_another_threads_spans_are_left_out_and_the_report_says_so(clock):
    def other():
        work(clock, "elsewhere", 2)
        with kprof.region("solve"):
            work(clock, "k", 3)

    with recorded() as result, kprof.region("solve"):
        (thread := threading.Thread(target=other)).start()
        thread.join()
    part = narrowed(result, within="solve")
    assert (part.calls, part["wall_ns"]) == ({"solve": 2, "k": 1}, 5 * MS)
    assert [(f["code"], f["data"]) for f in part["findings"]] == [("left-out", {"count": 1})]


def test_device_times_follow_their_launches_however_late_they_come():
    x, y = (ev.AllocDescriptor(space, "x", 16, 800) for space in ("Host", "Cuda"))
    with recorded() as result:
        opened = []
        for name in ("warm", "solve", "solve", "after"):
            with kprof.region(name):
                opened.append(launch("k"))
                with detailed_events.copying("c", y, x, CUDA, "a.py", 1) as copy:
                    opened.append(copy)
        opened[0].device_time(0, 1)
        with kprof.region("solve"):
            for power, one in enumerate(opened[1:], 1):
                one.device_time(0, 10**power)
    part = narrowed(result, within="solve")
    assert [part.row(name)["device_ns"] for name in "kc"] == [10_100, 101_000]
    assert narrowed(result, within="solve", skip_first=1).row("k")["device_ns"] == 10_000
    assert narrowed(result, skip_first=3).row("c")["device_ns"] == 10**7


def test_memory_is_what_the_part_allocated_wherever_it_was_freed():
    sizes = (1000, 30, 4)
    big, brief, kept = (ev.AllocDescriptor("Host", str(n), 16 * n, n) for n in sizes)
    with recorded() as result:
        token = detailed_events.allocated(big)
        with kprof.region("solve"):
            detailed_events.deallocated(big, token)
            detailed_events.allocated(brief)
            detailed_events.allocated(kept)
        detailed_events.deallocated(brief, token)
    (memory,) = narrowed(result, within="solve")["memory"]
    assert [memory[key] for key in ("peak_bytes", "live_bytes", "allocations")] == [34, 4, 2]


def test_findings_are_of_the_part(clock):
    with recorded() as result:
        kprof.pop_region()
        for name, calls in (("tiny", 1000), ("solve", 1)):
            with kprof.region(name):
                for _ in range(calls):
                    work(clock, "k", 0)
    assert (result.codes, "tiny-kernels" in result.advice) == (["unbalanced"], True)
    assert narrowed(result, within="solve")["findings"] == []
    assert "tiny-kernels" in narrowed(result, within="tiny").advice


def test_a_section_counts_if_it_lies_in_one_call_of_the_region(clock):
    inner, across = kprof.Section("inner"), kprof.Section("across")
    with recorded() as result:
        for switch in (across.start, across.stop):
            clock.advance(10)
            with kprof.region("step"):
                switch()
                inner.start(), clock.advance(2), inner.stop()
    assert narrowed(result, within="step").calls == {"step": 2, "inner": 2}
    part = narrowed(result, skip_first=1)
    assert (part.calls, part["wall_ns"]) == ({"step": 1, "inner": 1}, 12 * MS)
    with pytest.raises(ValueError, match="is a section"):
        result.trace.summary(within="inner")


def test_a_region_that_was_open_at_a_kill_counts_up_to_then(script, cli):
    source = "import kprof, os\nwith kprof.region('a'), kprof.region('b'): os._exit(0)"
    cli("run", "-o", "t", script(source))
    whole = Result("t")
    part = narrowed(whole, within="b")
    assert (part["complete"], part.row("b")["unfinished"]) == (False, 1)
    assert part["wall_ns"] == whole.row("b")["total_ns"]


def test_processes_skip_their_own_first_calls_and_overlap_in_wall_time(script, cli):
    source = """
        import kprof, os, time
        child = os.fork()
        for _ in range(3):
            with kprof.region("step"):
                time.sleep(0.05)
        os.wait() if child else os._exit(0)
    """
    cli("run", "-o", "t", script(source))
    part = narrowed(Result("t"), within="step", skip_first=1)
    row = part.row("step")
    assert row["calls"] == 4
    assert max(row["per_process_ns"]) <= part["wall_ns"] <= row["total_ns"]


@c_engine_only
def test_workers_of_parallel_loops_and_compilation_go_with_their_launcher(script, cli):
    source = """
        import kprof, numba, numpy as np

        @numba.njit(parallel=True)
        def fill(a):
            for i in numba.prange(len(a)):
                with kprof.region("cell"):
                    a[i] = i

        with kprof.region("main"):
            for name, size in [("step", 10), ("other", 200), ("step", 3000), ("step", 40000)]:
                with kprof.region(name):
                    fill(np.empty(size))
    """
    cli("run", "-o", "t", script(source), env={"NUMBA_NUM_THREADS": "2"})
    whole = Result("t")
    for skip, cells in enumerate([43010, 43000, 40000]):
        part = narrowed(whole, within="step", skip_first=skip)
        assert (part.shape, part.calls["cell"]) == ({"step": {"fill": {"cell": {}}}}, cells)
        kinds = {row["kind"]: row["calls"] for row in part["rows"]}
        assert (kinds["loop"], "compile" in kinds) == (3 - skip, not skip)
    part = narrowed(whole, within="cell")
    assert (part.shape, part.calls) == ({"cell": {}}, {"cell": 43210})
    part = narrowed(whole, skip_first=1)
    assert (part.calls["fill"], part.calls["cell"]) == (3, 43209)
    assert "main" not in part.shape


NAMES = st.sampled_from("abc")
CALLS = st.recursive(st.just([]), lambda more: st.lists(st.tuples(NAMES, more), max_size=4))


@settings(max_examples=60)
@given(CALLS, st.none() | NAMES, st.integers(0, 2), st.integers(1, 9))
def test_a_part_has_the_rows_and_tree_of_a_run_of_only_that_part(
    clock, monkeypatch, calls, within, skip, size
):
    def play(calls):
        for name, inside in calls:
            with kprof.region(name):
                clock.advance(ord(name))
                play(inside)

    def chosen(calls, kept, in_region):
        for name, inside in calls:
            counts = within is None or (name == within and not in_region)
            seen[name] += counts
            keep = kept or (counts and seen[name] > skip)
            below = list(chosen(inside, keep, in_region or name == within))
            yield from [(name, below)] if keep else below

    def small_batches(self, *args, **options):
        for batch in batches(self, *args, **options):
            yield from (batch[start : start + size] for start in range(0, len(batch), size))

    seen, batches = dict.fromkeys("abc", 0), reader.Reader.batches
    with recorded() as whole:
        play(calls)
    with recorded() as expected:
        play(list(chosen(calls, False, False)))
    if not expected["rows"] and (within or skip):
        with pytest.raises(kprof.TraceError):
            whole.trace.summary(within=within, skip_first=skip)
        return
    with monkeypatch.context() as patch:
        patch.setattr(reader.Reader, "batches", small_batches)
        part = narrowed(whole, within=within, skip_first=skip)
    for key in ("rows", "tree", "wall_ns", "untracked_ns"):
        assert part[key] == expected[key]


def test_rates_are_in_every_format_and_by_the_devices_time(clock, cli):
    with recorded("t") as result:
        for _ in range(2):
            work(clock, "triad", 2, bytes=24 * MS, flops=MS)
            launch("gpu", 8000).device_time(0, 10)
    assert [result.row("triad")[key] for key in ("gb_per_s", "gflop_per_s")] == [12, 0.5]
    assert [result.row("gpu")[key] for key in ("gb_per_s", "gflop_per_s")] == [800, None]
    text = cli("report", "t").stdout
    assert "12.0 GB/s, 0.500 GFLOP/s\n" in text
    assert "800 GB/s on the device\n" in text
    line, _ = csv.DictReader(io.StringIO(cli("report", "t", "--format", "csv").stdout))
    assert (line["gb_per_s"], line["gflop_per_s"]) == ("12.0", "0.5")


def test_a_rate_is_unknown_unless_amount_and_time_are_of_the_same_calls(clock):
    with recorded() as result:
        work(clock, "sometimes", 1, bytes=8)
        work(clock, "sometimes", 1)
        work(clock, "instant", 0, bytes=8)
        launch("partly timed", 8).device_time(0, 10)
        launch("partly timed", 8)
        with detailed_events.launching(engine.Span(layout.FOR, "untimed", CUDA, "k.py", 3, 8)):
            clock.advance(1)
    assert [row["gb_per_s"] for row in result["rows"]] == [None] * 4
