"""The results of files merge exactly, however the files are divided among readers."""

import json
import os
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.columns import COLUMNS
from kprof.analysis.filter.reader import make_filter
from kprof.analysis.intervals import Union, length_of_union
from kprof.analysis.parallel import map_reduce
from kprof.analysis.summary.build import summarize
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support import forged
from support.forged import MS, File, label
from support.forged_compilations import CompilingFile

SEEDS = range(int(os.environ.get("KPROF_TEST_EXAMPLES", 100)) // 10 + 2)


def to_json(summary):
    return json.dumps(summary, default=list)


def split_at_random(pick):
    """Return a `ReadFiles` function that merges files in random order, pickling at each step."""

    def read(tasks, on_progress):
        if len(tasks) == 1:
            return pickle.loads(
                pickle.dumps(map_reduce.read_files(pickle.loads(pickle.dumps(tasks))))
            )
        tasks, cut = pick.sample(tasks, len(tasks)), pick.randrange(1, len(tasks))
        merged = read(tasks[:cut], on_progress)
        merged.merge(read(tasks[cut:], on_progress))
        return pickle.loads(pickle.dumps(merged))

    return read


@pytest.mark.parametrize("seed", SEEDS)
def test_any_split_in_any_order_gives_the_same_json(seed):
    pick = random.Random(seed)
    forged.varied("t", seed, pick.randint(2, 5))
    run, read = open_run("t"), split_at_random(pick)
    assert to_json(summarize(run, read=read)) == to_json(summarize(run))
    narrowing = make_filter(*[("a", 0), ("a", 1), (None, 1)][seed % 3])
    in_order = summarize(run, None, narrowing)
    assert to_json(summarize(run, None, narrowing, read)) == to_json(in_order)


def test_the_random_traces_have_every_metric_and_a_run_is_the_sum_of_its_files():
    forged.varied("t", 1, 5, steps=60)
    run = open_run("t")
    whole = summarize(run)
    by_file = [summarize(open_run(process.path)) for process in run.processes]
    # Counters have tests of their own, so a new one need not be added to the random traces.
    counter_sums = {prefix + counter.name for counter in fmt.COUNTERS for prefix in ("", "self_")}
    keys = whole["rows"][0].keys() - {c.key for c in COLUMNS if c.source in counter_sums}
    keys -= {"cpu_ns"}  # test_line_profile.py tests the merging of samples
    keys -= {"signatures"}  # which the next test covers
    keys -= {"history", "slowest_calls"}  # only a folded run has them
    assert [key for key in keys if not any(row[key] for row in whole["rows"])] == []
    assert {"leak", "unbalanced", "unfinished"} <= {
        finding["code"] for finding in whole["findings"]
    }

    def table(summary, section, keys, metric):
        return {tuple(item[key] for key in keys): item[metric] or 0 for item in summary[section]}

    sums = ["calls", "unfinished", "total_ns", "self_ns", "bytes", "device_ns", "allocated_bytes"]
    cases = [("rows", ("name", "kind", "space"), metric, sum) for metric in sums]
    cases += [("memory", ["space"], name, sum) for name in ("live_bytes", "allocations")]
    cases += [("memory", ["space"], "peak_bytes", max), ("marks", ["name"], "count", sum)]
    cases += [("samples", ("region", "kind"), "sampled_ns", sum)]
    for *location, combine in cases:
        tables = [table(summary, *location) for summary in by_file]
        merged = table(whole, *location)
        keys = {key for values in tables for key in values}
        assert merged, location
        expected = {key: combine(values.get(key, 0) for values in tables) for key in keys}
        assert merged == expected, location


def test_signatures_merge_whatever_their_numbers_in_each_process():
    pick = random.Random(0)
    for pid in range(100, 104):
        file = CompilingFile("t", pid)
        for name, types in pick.sample([("f", "int8"), ("f", "bool"), ("g", "int8")], 3):
            file.call(name, file.compile(name, types), ms=len(name + types))
        file.end()
    run = open_run("t")
    summary = summarize(run, read=split_at_random(pick))
    assert to_json(summary) == to_json(summarize(run))
    signatures = [each for row in summary["rows"] for each in row["signatures"] or ()]
    assert [(each["calls"], each["total_ns"]) for each in signatures] == [(4, 20 * MS)] * 3


def test_a_launching_spans_self_time_leaves_out_the_busiest_worker_of_each_process():
    for pid in (1, 2, 3):
        file = File("t", pid)
        file.loop(label("launch", fmt.FOR), label("body"), [4 * MS, 9 * MS])
        file.end()
    rows = {row["name"]: row for row in summarize(open_run("t"))["rows"]}
    assert (rows["launch"]["total_ns"], rows["launch"]["self_ns"]) == (30 * MS, 3 * MS)


def test_a_filter_applies_to_every_process_and_not_only_the_first():
    forged.plain("t", processes=1, calls=2)
    file = File("t", 7, start_ns=MS)
    for _ in range(3):
        file.put(fmt.BEGIN, label("solve"))
        file.thread = 2
        file.span(label("beside"), 2 * MS)
        file.thread = 1
        file.put(fmt.END, label("solve"))
    file.ns += 10 * MS
    file.end()
    trace = kprof.load("t")
    assert trace.summary(skip_first=1).to_dict()["wall_ns"] == (1 + 4 + 10) * MS
    late = trace.summary(within="solve", skip_first=2).to_dict()
    assert late["wall_ns"] == 2 * MS
    assert [f["data"] for f in late["findings"] if f["code"] == "left-out"] == [{"count": 1}]
    with pytest.raises(ValueError, match="only 3 calls in a process"):
        trace.summary(within="solve", skip_first=3)
    with pytest.raises(ValueError, match='did you mean "solve"'):
        trace.summary(within="slove")


def test_a_files_result_does_not_grow_with_its_events_or_its_live_blocks():
    sizes = []
    for count in (100, 3000):
        file = File(f"t{count}", 1)
        for number in range(count):
            file.span(label("step"), 1000)
            fields = {fmt.FIELD_ADDRESS: number, fmt.FIELD_BYTES: 10**5}
            file.put(fmt.ALLOCATE, label("x", fmt.MEMORY, file="Host"), 0, fields)
        (task,) = map_reduce.tasks_of(open_run(str(file.end())), None)
        sizes.append(len(pickle.dumps(map_reduce.read_files([task]))))
    assert sizes[1] < sizes[0] + 100 < 10_000


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60))), st.integers(0, 9))
def test_the_union_of_intervals_is_the_time_that_any_covers(intervals, cut):
    covered = len({ns for start, end in intervals for ns in range(start, end)})
    first, second = Union(), Union()
    first.add(np.array(intervals[:cut]))
    first.length_ns()
    second.add(np.array(intervals[cut:]))
    second.merge(first)
    assert length_of_union(intervals) == second.length_ns() == covered
