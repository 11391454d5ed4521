"""Reporting a window of time: `--from` and `--to`."""

import json
from collections import Counter

import pytest

import kprof
from kprof.cli.times import parse_time
from kprof.common.units import exact_duration
from kprof.tracefile import layout as fmt
from support import forged
from support.filtering import filtered
from support.forged_samples import SAMPLE_NS, SampledFile, own
from support.helpers import MS, Result, assert_one_line_error, recorded


@pytest.fixture
def steps(clock):
    """The trace "t": four steps of 10 ms, each ending with 6 ms in a kernel and a mark."""
    with recorded("t") as result:
        for _ in range(4):
            with kprof.region("step"):
                clock.advance(3)
                with kprof.kernel("axpy", bytes=600):
                    clock.advance(6)
                kprof.mark("done")
                clock.advance(1)
    return result


def window(result, from_ms=None, to_ms=None, **keywords):
    from_ns, to_ns = (None if ms is None else ms * MS for ms in (from_ms, to_ms))
    return filtered(result, from_ns=from_ns, to_ns=to_ns, **keywords)


def test_spans_that_cross_an_edge_are_clipped_and_keep_their_rate(steps):
    part = window(steps, 5, 26)
    assert (part["wall_ns"], part["untracked_ns"], part.codes) == (21 * MS, 0, [])
    assert (part.calls, part.shape) == ({"step": 3, "axpy": 3}, {"step": {"axpy": {}}})
    assert (part.row("step")["total_ns"], part.row("axpy")["total_ns"]) == (21 * MS, 13 * MS)
    assert part.row("axpy")["bytes"] == 1300
    assert part["marks"] == [{"name": "done", "count": 2}]
    assert (part["narrowing"]["from_ns"], part["narrowing"]["to_ns"]) == (5 * MS, 26 * MS)


def test_a_window_includes_its_start_and_not_its_end(steps):
    assert window(steps, 10, 20).calls == {"step": 1, "axpy": 1}
    assert window(steps, 9, 19)["marks"] == [{"name": "done", "count": 1}]


def test_a_window_inside_one_span_and_one_past_the_end(steps):
    assert window(steps, 14, 16).row("axpy")["total_ns"] == 2 * MS
    assert window(steps, 0, 1000)["rows"] == steps["rows"]
    assert window(steps, 35, 1000)["wall_ns"] == 5 * MS


def test_calls_are_chosen_among_those_in_the_window(steps):
    part = window(steps, 15, within="axpy", skip_first=1)
    assert (part.calls, part["wall_ns"]) == ({"axpy": 2}, 12 * MS)
    with pytest.raises(ValueError, match=r'"axpy" has no call in that window'):
        window(steps, 0, 2, within="axpy")


def test_the_peak_counts_blocks_from_before_the_window_but_the_allocations_do_not():
    file = forged.File("t", 100)
    block = forged.label("a", fmt.MEMORY, file="Host")
    changes = [(fmt.ALLOCATE, 1, 9000), (fmt.DEALLOCATE, 1, 9000), (fmt.ALLOCATE, 2, 500)]
    for kind, address, size in [*changes, (fmt.ALLOCATE, 3, 20), (fmt.ALLOCATE, 4, 7000)]:
        file.put(kind, block, 0, {fmt.FIELD_ADDRESS: address, fmt.FIELD_BYTES: size})
        file.ns += MS
    file.end()
    (memory,) = window(Result("t"), 3, 4)["memory"]
    assert (memory["peak_bytes"], memory["allocated_bytes"]) == (520, 20)


def test_lines_have_only_the_samples_in_the_window():
    file = SampledFile("t")
    for line in (1, 2):
        file.sample([own("<module>", line)], count=10)
    file.end()
    part = filtered(Result("t"), from_ns=15 * SAMPLE_NS - SAMPLE_NS // 2)  # the 15th sample's time
    assert [(line["line"], line["self_ns"]) for line in part["lines"]] == [(2, 5 * SAMPLE_NS)]


def additive_figures(summary):
    """Return the figures that two adjacent windows must add up to."""
    figures = Counter({"wall": summary["wall_ns"]})
    for row in summary["rows"]:
        figures[row["name"], row["kind"], row["space"]] += row["total_ns"]
    for mark in summary["marks"]:
        figures["mark", mark["name"]] += mark["count"]
    for memory in summary["memory"]:
        figures["allocated", memory["space"]] += memory["allocated_bytes"]
    return +figures


@pytest.mark.parametrize("seed", range(12))
def test_adjacent_windows_add_up_to_the_whole_run(seed, monkeypatch):
    forged.varied("t", seed, processes=1 + seed % 3)
    whole = Result("t")
    first, second = whole["wall_ns"] * (seed + 1) // 40, whole["wall_ns"] * (seed + 20) // 40
    edges = [(None, first), (first, second), (second, None)]
    parts = [filtered(whole, from_ns=from_ns, to_ns=to_ns) for from_ns, to_ns in edges]
    assert sum(map(additive_figures, parts), Counter()) == additive_figures(whole)


def test_the_commands_take_a_window_and_say_so(steps, run_main):
    text = run_main("report", "t", "--from", "5ms", "--to", "0.026").stdout
    assert "From 5ms to 26ms of the run" in text
    done = run_main("report", "t", "--from", "30ms", "--format", "json")
    assert json.loads(done.stdout) == window(steps, 30).data
    run_main("report", "t", "--from", "30ms", "-o", "late.json")
    assert_one_line_error(run_main("diff", "late.json", "t"), "--from 30ms")
    assert run_main("diff", "late.json", "t", "--from", "30ms").returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--from 2s --to 1s", "the window is empty"),
        ("--from 1h", "nothing ran in the window that starts at 1h, and t covers 40"),
        ("--to soon", "'soon' is not a time"),
    ],
)
def test_a_bad_window_is_one_line(steps, run_main, flags, words):
    assert_one_line_error(run_main("report", "t", *flags.split()), words)


@pytest.mark.parametrize("keywords", [{"from_ns": -1}, {"to_ns": 0}, {"from_ns": float("nan")}])
def test_a_bad_window_is_a_value_error_in_python(steps, keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        steps.trace.summary(**keywords)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("5e-1", 0.5), ("1h30min", 5400), ("1:30:00.5", 5400.5), ("2d", 172_800)],
)
def test_times_have_units_and_are_printed_in_a_form_that_parses(text, seconds):
    assert parse_time(text) == parse_time(exact_duration(parse_time(text))) == seconds * 10**9
