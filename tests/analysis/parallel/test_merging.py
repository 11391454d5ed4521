"""Summaries merge exactly, whoever reads which file."""

import json
import os
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.filter.reader import narrowing_of
from kprof.analysis.intervals import Union, length_of_union
from kprof.analysis.parallel import local, map_reduce
from kprof.analysis.summary.build import summarize
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support import forged
from support.forged import MS, File, label
from support.helpers import assert_one_line_error

SEEDS = range(int(os.environ.get("KPROF_TEST_EXAMPLES", 100)) // 10 + 2)


def split_at_random(pick):
    def read(tasks, advance):
        if len(tasks) == 1:
            return pickle.loads(
                pickle.dumps(map_reduce.read_files(pickle.loads(pickle.dumps(tasks))))
            )
        tasks, cut = pick.sample(tasks, len(tasks)), pick.randrange(1, len(tasks))
        half = read(tasks[:cut], advance)
        half.merge(read(tasks[cut:], advance))
        return pickle.loads(pickle.dumps(half))

    return read


@pytest.mark.parametrize("seed", SEEDS)
def test_any_split_in_any_order_gives_the_same_json(seed):
    pick = random.Random(seed)
    forged.varied("t", seed, pick.randint(2, 5))
    run, read = open_run("t"), split_at_random(pick)
    assert json.dumps(summarize(run, read=read)) == json.dumps(summarize(run))
    part = narrowing_of(*[("a", 0), ("a", 1), (None, 1)][seed % 3])
    assert json.dumps(summarize(run, None, part, read)) == json.dumps(summarize(run, None, part))


def test_the_random_traces_have_every_figure_and_the_whole_is_the_sum_of_its_files():
    forged.varied("t", 1, 5, steps=60)
    run = open_run("t")
    whole, each = summarize(run), [summarize(open_run(one.path)) for one in run.processes]
    assert [k for k in whole["rows"][0] if not any(row[k] for row in whole["rows"])] == []
    assert {"leak", "unbalanced", "unfinished"} <= {one["code"] for one in whole["findings"]}

    def table(summary, part, keys, figure):
        return {tuple(one[key] for key in keys): one[figure] or 0 for one in summary[part]}

    sums = ["calls", "unfinished", "total_ns", "self_ns", "bytes", "device_ns", "allocated_bytes"]
    cases = [("rows", ("name", "kind", "space"), figure, sum) for figure in sums]
    cases += [("memory", ["space"], name, sum) for name in ("live_bytes", "allocations")]
    cases += [("memory", ["space"], "peak_bytes", max), ("marks", ["name"], "count", sum)]
    cases += [("samples", ("region", "kind"), "sampled_ns", sum)]
    for *where, join in cases:
        parts, merged = [table(one, *where) for one in each], table(whole, *where)
        keys = {key for part in parts for key in part}
        assert merged, where
        assert merged == {key: join(part.get(key, 0) for part in parts) for key in keys}, where


def test_a_launchers_own_time_leaves_out_the_busiest_worker_of_each_process():
    for pid in (1, 2, 3):
        file = File("t", pid)
        file.loop(label("launch", fmt.FOR), label("body"), [4 * MS, 9 * MS])
        file.end()
    rows = {row["name"]: row for row in summarize(open_run("t"))["rows"]}
    assert (rows["launch"]["total_ns"], rows["launch"]["self_ns"]) == (30 * MS, 3 * MS)


def test_a_part_is_of_every_process_and_not_only_the_first():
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
    assert [one["data"] for one in late["findings"] if one["code"] == "left-out"] == [{"count": 1}]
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
def test_the_union_of_stretches_is_the_time_that_any_covers(stretches, cut):
    covered = len({ns for start, end in stretches for ns in range(start, end)})
    first, second = Union(), Union()
    first.add(np.array(stretches[:cut]))
    first.length_ns()
    second.add(np.array(stretches[cut:]))
    second.merge(first)
    assert length_of_union(stretches) == second.length_ns() == covered


@pytest.fixture
def helped(monkeypatch):
    """Makes the caller wait until a helper has had a lot, and lists whether each came back."""
    lots, finish, read_files = [], local._Work.finish, local.read_files
    arrived = threading.Event()

    def noted(self, lot, result):
        finish(self, lot, result)
        if isinstance(threading.current_thread(), local._Helper):
            lots.append(result is not None)
            arrived.set()

    def patient(*args):
        assert arrived.wait(200)
        return read_files(*args)

    monkeypatch.setattr(local._Work, "finish", noted)
    monkeypatch.setattr(local, "read_files", patient)
    return lots


def test_helpers_give_the_same_summary_and_join_no_recording(helped):
    forged.varied("t", 3, 6)
    expected = summarize(open_run("t"), None, narrowing_of("a", 1))
    with kprof.record("outer", auto=False) as outer:
        summary = kprof.load("t").summary(within="a", skip_first=1, jobs=3)
    assert summary.to_dict() == expected
    assert helped and all(helped)
    assert outer.summary().to_dict()["processes"] == 1


def test_the_lot_of_a_helper_that_dies_is_read_by_the_caller(helped, monkeypatch):
    forged.varied("t", 3, 4)
    hello = pickle.dumps(local.build())
    monkeypatch.setattr(local, "_START", f"import os; os.write(0, {hello!r}); os.read(0, 1)")
    assert kprof.load("t").summary(jobs=2).to_dict() == summarize(open_run("t"))
    assert helped == [False]


def test_where_no_helper_can_start_the_caller_reads_alone(monkeypatch):
    forged.plain("t")
    expected = summarize(open_run("t"))
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert kprof.load("t").summary(jobs=2).to_dict() == expected
    monkeypatch.setattr(sys, "executable", "/opt/solver")  # which embeds Python
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it was run again"))
    assert kprof.load("t").summary(jobs=2).to_dict() == expected


def test_a_script_with_no_main_guard_runs_once_and_is_never_forked(script, python):
    forged.plain("t")
    source = """
        import os, kprof
        from pathlib import Path
        with open("runs", "a") as runs:
            print("ran", file=runs)
        os.register_at_fork(before=lambda: print("forked"))
        print(kprof.load("t").summary(jobs=3).to_dict()["rows"][0]["calls"])
        try:
            os.wait()
        except ChildProcessError:
            print("no child is left", Path("runs").read_text())
        """
    done = python("-W", "error", script(source))
    assert (done.stdout, done.stderr) == ("6\nno child is left ran\n\n", "")


def test_helpers_start_only_where_they_pay(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(100), raising=False)
    monkeypatch.setattr(local, "_CGROUP", os.curdir)
    monkeypatch.setattr(local, "_LOAD", "load")
    monkeypatch.setattr(os, "cpu_count", lambda: 100)
    (task,) = map_reduce.tasks_of(open_run(str(forged.plain("t", 1)[0])), None)

    def jobs(*megabytes):
        headers = (task.process.header._replace(size=size << 20) for size in megabytes)
        processes = (task.process._replace(header=header) for header in headers)
        return local.jobs_that_pay([task._replace(process=one) for one in processes])

    assert jobs(1, 1, 1, 1) == jobs(4000, 1) == 1
    assert jobs(50, 50) == (1 if local.scan else 2)
    assert (jobs(500, 500) > 1, jobs(*[100] * 64)) == (True, local.MOST_BY_DEFAULT)
    assert jobs(*[0] * 100) == 1 < jobs(*[0] * 1000)
    os.mkdir("cpu")
    for name, text, most in [
        ("load", "0.00 0.00 0.00 500/900 1", 1),
        ("load", "0.00 0.00 0.00 96/900 1", 5),
        ("load", "99.00 99.00 99.00 1/900 1", local.MOST_BY_DEFAULT),
        ("cpu.max", "max 100000", local.MOST_BY_DEFAULT),
        ("cpu/cpu.cfs_period_us", "100000", local.MOST_BY_DEFAULT),
        ("cpu/cpu.cfs_quota_us", "-1", local.MOST_BY_DEFAULT),
        ("cpu/cpu.cfs_quota_us", "350000", 3),
        ("cpu.max", "50000 100000", 1),
    ]:
        with open(name, "w") as file:
            print(text, file=file)
        assert jobs(*[100] * 64) == most


def test_a_bad_choice_of_readers_says_what_is_wrong(cli, monkeypatch):
    forged.plain("t")
    assert_one_line_error(cli("report", "t", "--jobs", "0"), "--jobs", "above 0")
    assert_one_line_error(cli("report", "t", "-j2", "--scheduler", "s.json"), "not allowed")
    trace = kprof.load("t")
    with pytest.raises(ValueError, match="1 or more"):
        trace.summary(jobs=-1)
    with pytest.raises(TypeError, match="number of processes"):
        trace.summary(jobs=True)
    with pytest.raises(ValueError, match="only one"):
        trace.summary(jobs=2, scheduler="s.json")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(kprof.TraceError, match=r"pip install 'dask\[distributed\]'"):
        trace.summary(scheduler="s.json")
