"""Workers of concurrent.futures and joblib, which may outlast a recording."""

import os
import subprocess

import pytest

from support.helpers import Result

BODY = """
    import multiprocessing, sys, kprof
    from concurrent.futures import ProcessPoolExecutor

    def work(_):
        kprof.fence("f")

    def phases(run):
        run(3)
        if sys.argv[2:]:
            with kprof.record("first", auto=False):
                run(5)
            run(100)
            with kprof.record("second", auto=False, local_dir="disk"):
                run(7)
        else:
            run(5)

    if __name__ == "__main__" and sys.argv[1] == "loky":
        from joblib import Parallel, delayed
        phases(lambda count: Parallel(2)(delayed(work)(i) for i in range(count)))
    elif __name__ == "__main__":
        with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as pool:
            phases(lambda count: list(pool.map(work, range(count))))
"""


@pytest.mark.parametrize("kind", ["fork", "forkserver", "loky"])
def test_a_reused_executor_serves_each_recording_with_its_own_tasks(kind, script, python):
    assert python(script(BODY), kind, "record").stderr == ""
    for path, count in (("first", 5), ("second", 7)):
        assert (Result(path).calls, Result(path).codes) == ({"f": count}, [])


@pytest.mark.parametrize("flags", [[], ["--local-dir", "disk"]])
def test_the_report_does_not_wait_for_a_worker_that_lingers(flags, script, cli):
    name = script("""
        import os, kprof
        ready, tell = os.pipe()
        if not os.fork():
            kprof.fence("f")
            os.write(tell, b".")
            os.read(0, 1)  # until the test lets go
            os._exit(0)
        os.read(ready, 1)
    """)
    read, write = os.pipe()
    with open(read) as stdin, open(write, "w"), open("report", "w") as stderr:
        streams = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": stderr}
        assert cli("run", "-o", "t", *flags, name, capture_output=False, **streams).returncode == 0
        assert (Result("t").calls, Result("t").codes) == ({"f": 1}, [])
    with open("report") as report:
        assert "2 processes" in report.read()


def test_a_task_leaves_its_workers_own_pause_alone_and_survives_a_failure_to_join(script, python):
    name = script("""
        import multiprocessing, kprof
        from concurrent.futures import ProcessPoolExecutor

        def work():
            kprof.fence("f")
            return 7

        def ruin():
            kprof.recording.sinks.start = None

        fork = multiprocessing.get_context("fork")
        with kprof.record("t", auto=False), ProcessPoolExecutor(1, fork, kprof.pause) as pool:
            print(pool.submit(work).result())
            pool.submit(ruin).result()
            with kprof.record("u", auto=False):
                kprof.pause()
                print(pool.submit(work).result())
    """)
    done = python(name)
    assert (done.stdout, Result("t").calls) == ("7\n7\n", {})
    assert done.stderr.count("not recording") == 1
