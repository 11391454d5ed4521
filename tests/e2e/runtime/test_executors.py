"""Workers of concurrent.futures and joblib, which may outlive a recording."""

import os
import subprocess

import pytest

from support.executor_program import EXECUTOR_PROGRAM
from support.helpers import Result


@pytest.mark.parametrize("kind", ["fork", "forkserver", "loky"])
def test_each_recording_gets_only_its_own_tasks_from_a_reused_executor(kind, script, python):
    assert python(script(EXECUTOR_PROGRAM), kind, "record").stderr == ""
    for path, count in (("first", 5), ("second", 7)):
        result = Result(path)
        assert (result.calls, result.codes) == ({"f": count}, [])


@pytest.mark.parametrize("flags", [[], ["--local-dir", "disk"]])
def test_the_report_does_not_wait_for_a_worker_that_outlives_the_program(flags, script, cli):
    name = script("""
        import os, kprof
        ready, signal_ready = os.pipe()
        if not os.fork():
            kprof.fence("f")
            os.write(signal_ready, b".")
            os.read(0, 1)  # blocks until the test closes the pipe
            os._exit(0)
        os.read(ready, 1)
    """)
    read, write = os.pipe()
    with open(read) as stdin, open(write, "w"), open("report", "w") as stderr:
        streams = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": stderr}
        assert cli("run", "-o", "t", *flags, name, capture_output=False, **streams).returncode == 0
        result = Result("t")
        # Once the files are gathered, nothing more that the worker emits is kept.
        assert (result.calls, result.codes) == ({"f": 1}, ["damaged" if flags else "still-running"])
    with open("report") as report:
        assert "2 processes" in report.read()


def test_a_task_does_not_undo_its_workers_pause_and_runs_even_if_joining_fails(script, python):
    name = script("""
        import multiprocessing, kprof
        from concurrent.futures import ProcessPoolExecutor

        def work():
            kprof.fence("f")
            return 7

        def break_kprof():
            kprof.core.sinks.start = None

        fork = multiprocessing.get_context("fork")
        with kprof.record("t", auto=False), ProcessPoolExecutor(1, fork, kprof.pause) as pool:
            print(pool.submit(work).result())
            pool.submit(break_kprof).result()
            with kprof.record("u", auto=False):
                kprof.pause()
                print(pool.submit(work).result())
    """)
    done = python(name)
    assert (done.stdout, Result("t").calls) == ("7\n7\n", {})
    assert done.stderr.count("not recording") == 1
