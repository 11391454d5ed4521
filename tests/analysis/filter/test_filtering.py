"""Filtering a summary with `within` and `skip_first`."""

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
from support.filtering import filtered
from support.helpers import MS, assert_one_line_error, recorded

CUDA = ev.device_id("Cuda")


def work(clock, name, ms, **declared):
    """Run a kernel for `ms` milliseconds of the test's clock."""
    with kprof.kernel(name, **declared):
        clock.advance(ms)


def launch(name, size=8):
    """Record a CUDA launch that declares `size` bytes. Return it, to be given a device time."""
    with detailed_events.launching(
        engine.Span(layout.FOR, name, CUDA, "k.py", 3, size)
    ) as launched:
        return launched


@pytest.fixture
def solver(clock):
    """A trace "t" with some set-up, then three steps, of which the first is slow."""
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


def test_within_a_region_every_value_covers_only_its_calls(solver):
    kept = filtered(solver, within="step")
    assert (kept.shape, kept.calls) == ({"step": {"k": {}}}, {"step": 3, "k": 3})
    assert (kept["wall_ns"], kept["untracked_ns"]) == (31 * MS, 0)
    assert [kept.row("k")[key] for key in ("total_ns", "max_ns")] == [28 * MS, 20 * MS]
    assert (kept.row("step")["share"], kept.row("k")["share"]) == (1, 28 / 31)
    assert kept["marks"] == [{"name": "inside", "count": 3}]
    assert kept["narrowing"] == {"within": "step", "skip_first": 0}
    assert (solver["narrowing"], filtered(solver, skip_first=0).data) == (None, solver.data)


def test_skipping_calls_of_the_region_skips_what_is_inside_them_in_every_format(solver, run_main):
    kept, flags = filtered(solver, within="step", skip_first=1), ("--within=step", "--skip-first=1")
    assert (kept["wall_ns"], kept.row("k")["share"]) == (10 * MS, 0.8)
    assert json.loads(run_main("report", "t", *flags, "--format", "json").stdout) == kept.data
    *_, line = csv.DictReader(io.StringIO(run_main("report", "t", *flags, "--format=csv").stdout))
    assert [line[key] for key in ("share", "within", "skip_first")] == ["0.8", "step", "1"]
    text = run_main("report", "t", *flags).stdout
    assert 'Within "step", without its first call.' in text
    assert " 80.0% " in text


def test_without_a_region_the_first_calls_of_each_row_are_skipped(solver):
    kept = filtered(solver, skip_first=2)
    assert (kept.calls, kept.shape) == ({"step": 1, "k": 2}, {"step": {"k": {}}, "k": {}})
    assert (kept["wall_ns"], kept["untracked_ns"]) == (109 * MS, 100 * MS)


def test_a_filter_that_selects_nothing_is_an_error_that_names_the_fix(solver, run_main):
    assert_one_line_error(run_main("report", "t", "--within", "stpe"), '"stpe"', 'mean "step"')
    assert_one_line_error(run_main("report", "t", "--skip-first", "-1"), "--skip-first")
    for keywords, message in [
        ({"within": "Main"}, 'mean "main"'),
        ({"within": "step", "skip_first": 3}, "only 3 calls"),
        ({"skip_first": 10**30}, "more than 4 calls"),
        ({"skip_first": -1}, "0 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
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
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
    kept = filtered(result, within="solve")
    assert (kept.calls, kept["wall_ns"]) == ({"solve": 2, "k": 1}, 5 * MS)
    assert [(f["code"], f["data"]) for f in kept["findings"]] == [("left-out", {"count": 1})]


def test_device_times_follow_their_launches_however_late_they_come():
    x, y = (ev.AllocDescriptor(space, "x", 16, 800) for space in ("Host", "Cuda"))
    with recorded() as result:
        launches = []
        for name in ("warm", "solve", "solve", "after"):
            with kprof.region(name):
                launches.append(launch("k"))
                with detailed_events.copying("c", y, x, CUDA, "a.py", 1) as copy:
                    launches.append(copy)
        launches[0].device_time(0, 1)
        with kprof.region("solve"):
            for power, launched in enumerate(launches[1:], 1):
                launched.device_time(0, 10**power)
    kept = filtered(result, within="solve")
    assert [kept.row(name)["device_ns"] for name in "kc"] == [10_100, 101_000]
    assert filtered(result, within="solve", skip_first=1).row("k")["device_ns"] == 10_000
    assert filtered(result, skip_first=3).row("c")["device_ns"] == 10**7


def test_memory_is_what_the_kept_spans_allocated_wherever_it_was_freed():
    sizes = (1000, 30, 4)
    big, brief, kept = (ev.AllocDescriptor("Host", str(n), 16 * n, n) for n in sizes)
    with recorded() as result:
        token = detailed_events.emit_allocation(big)
        with kprof.region("solve"):
            detailed_events.emit_deallocation(big, token)
            detailed_events.emit_allocation(brief)
            detailed_events.emit_allocation(kept)
        detailed_events.emit_deallocation(brief, token)
    (memory,) = filtered(result, within="solve")["memory"]
    assert [memory[key] for key in ("peak_bytes", "live_bytes", "allocations")] == [34, 4, 2]


def test_findings_cover_only_the_kept_spans(clock):
    with recorded() as result:
        kprof.pop_region()
        for name, calls in (("tiny", 1000), ("solve", 1)):
            with kprof.region(name):
                for _ in range(calls):
                    work(clock, "k", 0)
    assert (result.codes, "tiny-kernels" in result.advice) == (["unbalanced"], True)
    assert filtered(result, within="solve")["findings"] == []
    assert "tiny-kernels" in filtered(result, within="tiny").advice


def test_a_section_counts_if_it_lies_in_one_call_of_the_region(clock):
    inner, across = kprof.Section("inner"), kprof.Section("across")
    with recorded() as result:
        for switch in (across.start, across.stop):
            clock.advance(10)
            with kprof.region("step"):
                switch()
                inner.start()
                clock.advance(2)
                inner.stop()
    assert filtered(result, within="step").calls == {"step": 2, "inner": 2}
    kept = filtered(result, skip_first=1)
    assert (kept.calls, kept["wall_ns"]) == ({"step": 1, "inner": 1}, 12 * MS)
    with pytest.raises(ValueError, match="is a section"):
        result.trace.summary(within="inner")


NAMES = st.sampled_from("abc")
CALLS = st.recursive(st.just([]), lambda more: st.lists(st.tuples(NAMES, more), max_size=4))


@settings(max_examples=60)
@given(CALLS, st.none() | NAMES, st.integers(0, 2), st.integers(1, 9))
def test_filtering_gives_the_rows_and_tree_of_a_run_of_only_the_kept_calls(
    clock, monkeypatch, calls, within, skip, size
):
    def play(calls):
        for name, inside in calls:
            with kprof.region(name):
                clock.advance(ord(name))
                play(inside)

    def kept_calls(calls, kept, in_region):
        """Yield what the filter should keep of a tree of calls."""
        for name, inside in calls:
            is_eligible = within is None or (name == within and not in_region)
            call_counts[name] += is_eligible
            keep = kept or (is_eligible and call_counts[name] > skip)
            kept_inside = list(kept_calls(inside, keep, in_region or name == within))
            yield from [(name, kept_inside)] if keep else kept_inside

    def small_batches(self, *args, **options):
        for batch in batches(self, *args, **options):
            yield from (batch[start : start + size] for start in range(0, len(batch), size))

    call_counts = dict.fromkeys("abc", 0)
    batches = reader.Reader.batches
    with kprof.record(auto=False) as recording:
        play(calls)
    trace = recording.trace()
    with recorded() as expected:
        play(list(kept_calls(calls, False, False)))
    if not expected["rows"] and (within or skip):
        with pytest.raises(kprof.TraceError):
            trace.summary(within=within, skip_first=skip)
        return
    with monkeypatch.context() as patch:
        patch.setattr(reader.Reader, "batches", small_batches)
        kept = trace.summary(within=within, skip_first=skip).to_dict()
    for key in ("rows", "tree", "wall_ns", "untracked_ns"):
        assert kept[key] == expected[key]


def test_rates_are_in_every_format_and_use_the_device_time(clock, run_main):
    with recorded("t") as result:
        for _ in range(2):
            work(clock, "triad", 2, bytes=24 * MS, flops=MS)
            launch("gpu", 8000).device_time(0, 10)
    assert [result.row("triad")[key] for key in ("gb_per_s", "gflop_per_s")] == [12, 0.5]
    assert [result.row("gpu")[key] for key in ("gb_per_s", "gflop_per_s")] == [800, None]
    assert "\n  800 GB/s\n" in run_main("report", "t").stdout.partition("the device's time")[2]
    text = run_main("report", "t", "--full").stdout
    assert "12.0 GB/s, 0.500 GFLOP/s\n" in text
    assert "800 GB/s on the device\n" in text
    line, _ = csv.DictReader(io.StringIO(run_main("report", "t", "--format", "csv").stdout))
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
