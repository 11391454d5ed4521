"""Choosing how many processes read a trace, and where."""

import os
import subprocess
import sys

import pytest

import kprof
from kprof.analysis.parallel import local, map_reduce
from kprof.analysis.summary.build import summarize
from kprof.tracefile.read.run import open_run
from support import forged
from support.helpers import assert_one_line_error


def test_if_no_helper_can_start_the_caller_reads_alone(monkeypatch):
    forged.plain("t")
    expected = summarize(open_run("t"))
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert kprof.load("t").summary(jobs=2).to_dict() == expected
    monkeypatch.setattr(sys, "executable", "/opt/solver")  # which embeds Python
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it was run again"))
    assert kprof.load("t").summary(jobs=2).to_dict() == expected


def test_helpers_start_only_if_they_save_time(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(100), raising=False)
    monkeypatch.setattr(local, "_CGROUP_FOLDER", os.curdir)
    monkeypatch.setattr(local, "_LOADAVG_PATH", "load")
    monkeypatch.setattr(os, "cpu_count", lambda: 100)
    (task,) = map_reduce.tasks_of(open_run(str(forged.plain("t", 1)[0])), None)

    def jobs(*megabytes):
        headers = (task.process.header._replace(size=size << 20) for size in megabytes)
        processes = (task.process._replace(header=header) for header in headers)
        return local.default_jobs([task._replace(process=process) for process in processes])

    assert jobs(1, 1, 1, 1) == jobs(4000, 1) == 1
    assert jobs(50, 50) == (1 if local.scan else 2)
    assert (jobs(500, 500) > 1, jobs(*[100] * 64)) == (True, local.MAX_DEFAULT_JOBS)
    assert jobs(*[0] * 100) == 1 < jobs(*[0] * 1000)
    os.mkdir("cpu")
    for name, text, expected_jobs in [
        ("load", "0.00 0.00 0.00 500/900 1", 1),
        ("load", "0.00 0.00 0.00 96/900 1", 5),
        ("load", "99.00 99.00 99.00 1/900 1", local.MAX_DEFAULT_JOBS),
        ("cpu.max", "max 100000", local.MAX_DEFAULT_JOBS),
        ("cpu/cpu.cfs_period_us", "100000", local.MAX_DEFAULT_JOBS),
        ("cpu/cpu.cfs_quota_us", "-1", local.MAX_DEFAULT_JOBS),
        ("cpu/cpu.cfs_quota_us", "350000", 3),
        ("cpu.max", "50000 100000", 1),
    ]:
        with open(name, "w") as file:
            print(text, file=file)
        assert jobs(*[100] * 64) == expected_jobs


def test_a_bad_jobs_or_scheduler_argument_says_what_is_wrong(run_main, monkeypatch):
    forged.plain("t")
    assert_one_line_error(run_main("report", "t", "--jobs", "0"), "--jobs", "above 0")
    assert_one_line_error(run_main("report", "t", "-j2", "--scheduler", "s.json"), "not allowed")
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
