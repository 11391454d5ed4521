"""The summary's rows, tree and wall time, from recordings with a clock that the test advances."""

import csv
import io
import json
import math
import random
import threading

import pytest

import kprof
from kprof.tracefile import layout as fmt
from support import forged
from support.helpers import MS, Result, recorded


@pytest.mark.parametrize("depth", [0, 3])
def test_a_10_ms_kernel_in_a_40_ms_run_is_25_percent_in_every_format(depth, clock, run_main):
    @kprof.kernel("k")
    def kernel(n):
        return kernel(n - 1) if n else clock.advance(10)

    def nest(n):
        with kprof.region("outer"), kprof.region("inner"):
            if n:
                nest(n - 1)
            else:
                clock.advance(5)
                kernel(depth)

    with recorded("t") as result:
        nest(depth)
        clock.advance(25)
    row = result.row("k")
    assert (row["share"], row["calls"], row["total_ns"]) == (0.25, depth + 1, 10 * MS)
    assert [result.row("outer")[key] for key in ("total_ns", "self_ns")] == [15 * MS, 0]
    assert [result.row("inner")[key] for key in ("total_ns", "self_ns")] == [15 * MS, 5 * MS]
    assert (result["wall_ns"], result["untracked_ns"]) == (40 * MS, 25 * MS)

    assert json.loads(run_main("report", "t", "--format", "json").stdout) == result.data
    table = csv.DictReader(io.StringIO(run_main("report", "t", "--format", "csv").stdout))
    assert {line["name"]: line["share"] for line in table}["k"] == "0.25"
    lines = [line for line in run_main("report", "t").stdout.splitlines() if " k  " in f" {line}"]
    assert len(lines) == 1
    assert " 25.0% " in lines[0]


def test_the_summary_has_the_documented_keys_and_unknowns_are_null():
    with recorded() as result, kprof.kernel("k"):
        kprof.mark("m")
    assert set(result.data) == {
        *("schema", "complete", "wall_ns", "untracked_ns", "paused_ns", "overhead_ns"),
        *("processes", "dropped_events", "meta", "rows", "tree", "marks", "memory", "findings"),
        *("samples", "running", "unrecorded_ns", "section_only_ns", "overlap_ns"),
        *("narrowing", "repeats", "ranks", "lines", "functions", "sampling", "compiled_loops"),
        *("compile_time", "compilations", "selection", "folded_spans", "folding"),
    }
    assert set(result["meta"]) == {
        *("command", "exit_status", "hosts", "versions", "metadata", "processes"),
    }
    assert result["meta"]["versions"]["kprof"] == kprof.__version__
    row = result.row("k")
    assert (row["space"], row["per_process_ns"]) == ("Serial", [row["total_ns"]])
    assert {key for key, value in row.items() if value is None} == {
        *("signatures", "history", "slowest_calls"),
        *("bytes", "flops", "allocated_bytes", "device_ns", "cached", "idle_ns"),
        *("launch_ns", "imbalance_ns", "preempted_ns"),
        *("device_calls", "grid", "block", "shapes_vary", "src_space", "dst_space", "implicit"),
        *("gb_per_s", "gflop_per_s", "launch_only", "cpu_ns"),
        *("rank_min_ns", "rank_mean_ns", "rank_max_ns", "slowest_rank", "imbalance"),
    }
    assert (result["schema"], result["marks"]) == (1, [{"name": "m", "count": 1}])


def test_one_name_has_a_row_for_each_kind():
    with recorded() as result, kprof.region("x"), kprof.kernel("x"), kprof.kernel("x", "scan"):
        pass
    assert sorted(row["kind"] for row in result["rows"]) == ["for", "region", "scan"]


@pytest.mark.parametrize("seed", range(4))
def test_percentiles_are_within_2_percent_and_the_rest_is_exact(seed, clock):
    generator = random.Random(seed)
    durations = [int(generator.lognormvariate(3 + 4 * seed, 2)) for _ in range(1001)]
    with recorded() as result:
        for ns in durations:
            with kprof.kernel("k"):
                clock.advance(ns=ns)
    row, ordered = result.row("k"), sorted(durations)
    assert (row["min_ns"], row["max_ns"], row["total_ns"]) == (
        ordered[0],
        ordered[-1],
        sum(ordered),
    )
    for percent in (50, 99):
        exact = ordered[math.ceil(len(ordered) * percent / 100) - 1]
        assert row[f"p{percent}_ns"] == pytest.approx(exact, rel=0.02)


def test_untracked_time_is_when_no_thread_is_in_a_span(clock):
    entered, release = threading.Event(), threading.Event()

    def other():
        with kprof.kernel("k"):
            entered.set()
            release.wait()

    with recorded() as result:
        clock.advance(1)
        with kprof.kernel("k"):
            clock.advance(2)
            thread = threading.Thread(target=other)
            thread.start()
            entered.wait()
            clock.advance(4)
        clock.advance(8)
        release.set()
        thread.join()
        clock.advance(16)
    assert result["untracked_ns"] == 17 * MS
    assert result.row("k")["per_thread_ns"] == [6 * MS, 12 * MS]


def test_a_very_deep_tree_is_cut_but_its_rows_are_exact(clock, run_main):
    with recorded("t") as result:
        for level in range(3000):
            kprof.push_region(f"level {level}")
            clock.advance(1)
        for _ in range(3000):
            kprof.pop_region()
    node, depth = result["tree"][0], 1
    while node["children"]:
        node, depth = node["children"][0], depth + 1
    assert (depth, node["self_ns"], node["total_ns"]) == (100, 2901 * MS, 2901 * MS)
    assert result.row("level 2990")["total_ns"] == 10 * MS
    assert json.loads(run_main("report", "t", "--format", "json").stdout)["complete"]


@pytest.mark.parametrize(
    ("attached", "ending", "count"),
    [(True, fmt.STOPPED, 0), (True, fmt.EXITED, 2), (False, fmt.STOPPED, 2)],
)
def test_spans_that_are_open_when_kprof_attach_stops_get_no_finding(attached, ending, count):
    file = forged.File("t", 100, attached=attached)
    file.put(fmt.BEGIN, forged.label("step"))
    file.put(fmt.SECTION_START, forged.label("phase", fmt.SECTION), 0, {fmt.FIELD_SECTION: 1})
    file.ns += forged.MS
    file.end(ending)
    result = Result("t")
    assert [row["unfinished"] for row in result["rows"]] == [1, 1]
    assert result.codes == ["unfinished"] * count
