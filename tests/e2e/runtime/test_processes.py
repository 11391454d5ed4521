"""Recording a program's child processes: forks, multiprocessing workers, subprocesses and ranks."""

import os
import sys
import venv

import pytest

import kprof
from support.helpers import MS, Result, assert_one_line_error

POOL = """
    import multiprocessing, sys, kprof

    @kprof.kernel
    def square(x):
        return x * x

    def work():
        with kprof.region("parent"):
            square(0)
            with multiprocessing.get_context(sys.argv[1]).Pool(4) as pool:
                print(sum(pool.map(square, range(20), chunksize=1)))

    if __name__ == "__main__":
        for path in sys.argv[2:]:
            with kprof.record(path):
                work()
        if not sys.argv[2:]:
            work()
"""
each_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


@pytest.fixture
def record_script(script, python):
    """Run a script that records through KPROF_OUTPUT, which is quicker than `kprof run`."""

    def run(source, **variables):
        done = python(script(source), env={"KPROF_OUTPUT": "t", **variables})
        assert (done.returncode, done.stderr) == (0, "")
        return Result("t")

    return run


def assert_21_kernels(path):
    result = Result(path)
    assert result.calls == {"square": 21, "parent": 1}
    assert (result["complete"], result.codes) == (True, [])
    assert 2 <= result["processes"] == len(result.row("square")["per_process_ns"]) <= 5


@each_method
def test_workers_are_recorded_under_kprof_run(method, script, cli):
    assert cli("run", "-o", "t", script(POOL), method).stdout == "2470\n"
    assert_21_kernels("t")


@each_method
def test_each_recording_gets_the_workers_that_it_started(method, script, python):
    done = python(script(POOL), method, "first", "second")
    assert (done.stdout, done.stderr) == ("2470\n" * 2, "")
    assert_21_kernels("first")
    assert_21_kernels("second")


def test_a_forked_child_ignores_the_ends_of_inherited_spans(record_script):
    result = record_script("""
        import os, kprof
        kprof.push_region("pushed")
        with kprof.region("block"):
            child = os.fork()
            kprof.fence("both")
        kprof.pop_region()
        if child:
            os.wait()
    """)
    assert (result.calls, result.codes) == ({"pushed": 1, "block": 1, "both": 2}, [])
    assert len({event.pid for event in result.trace.events()}) == 2


def test_forking_while_other_threads_emit(record_script):
    result = record_script("""
        import os, sys, threading, warnings, kprof
        warnings.filterwarnings("ignore", ".*multi-threaded")  # from Python 3.12, and it is true
        sys.setswitchinterval(0.0005)  # or the main thread waits long for each turn
        done = False

        def emit():
            number = 0
            while not done:
                number += 1
                with kprof.region(f"name {number % 5000}"):
                    pass

        threads = [threading.Thread(target=emit) for _ in range(3)]
        for thread in threads: thread.start()
        for _ in range(10):
            if not os.fork():
                kprof.fence("child")
                os._exit(0)
            os.wait()
        done = True
    """)
    assert (result.calls["child"], result.codes) == (10, [])


def test_exec_keeps_both_files_and_the_trace_is_complete(script, cli):
    name = script("""
        import os, sys, kprof
        kprof.fence("f")
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """)
    cli("run", "-o", "t", name)
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"f": 2}, True)


def test_a_worker_killed_inside_a_kernel_makes_the_trace_incomplete(record_script):
    result = record_script("""
        import os, kprof
        if not os.fork():
            with kprof.kernel("k"):
                os.kill(os.getpid(), 9)
        os.wait()
    """)
    assert (result["complete"], result.codes) == (False, ["killed", "unfinished"])


def test_a_worker_starts_paused_only_if_its_parent_is(record_script):
    source = """
        import subprocess, sys, kprof
        for name in ("hidden", "shown"):
            subprocess.run([sys.executable, "-c", f"import kprof; kprof.fence('{name}')"])
            kprof.resume()
    """
    assert record_script(source, KPROF_START_PAUSED="1").calls == {"shown": 1}


def test_ranks_with_different_clock_origins_come_out_in_true_order(script, python, run_main):
    name = script("""
        import sys, kprof
        from kprof.core.backend import engine
        origin = int(sys.argv[1]) * 10**12
        engine.set_time(origin)
        with kprof.record("t"), kprof.kernel("k"):
            engine.set_time(origin + 10**6)
    """)
    variables = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "RANK"]
    for rank, origin in [(2, 900), (0, 5), (3, 70), (1, 1)]:
        assert python(name, origin, env={variables[rank]: str(rank)}).stderr == ""
    result = Result("t")
    assert [process["rank"] for process in result["meta"]["processes"]] == [2, 0, 3, 1]
    assert (result.row("k")["per_process_ns"], result["wall_ns"]) == ([MS] * 4, 4 * MS)
    labels = [" ".join(line.split()[1:3]) for line in run_main("events", "t").stdout.splitlines()]
    assert labels == [f"rank {rank}" for rank in (2, 2, 0, 0, 3, 3, 1, 1)]


def test_ranks_share_one_output_and_a_second_job_needs_force(script, cli):
    name = script("import kprof; kprof.fence('f')")

    def job(size, *flags):
        ranks = ({"RANK": str(rank), "WORLD_SIZE": str(size)} for rank in range(size))
        return [cli("run", "-o", "t", *flags, name, env=env) for env in ranks]

    assert "3 ranks" in job(3)[-1].stderr
    assert_one_line_error(job(1)[0], "--force")
    assert Result("t").calls == {"f": 3}
    job(2, "--force")
    assert (Result("t").calls, Result("t")["complete"]) == ({"f": 2}, True)


def test_a_forked_child_leaves_its_parents_temporary_trace_alone(script, python):
    name = script("""
        import os, sys, kprof
        with kprof.record() as recording:
            if not os.fork():
                kprof.fence("child")
                sys.exit()
            os.wait()
        print(recording.summary().to_dict()["rows"][0]["name"])
    """)
    assert python(name).stdout == "child\n"


def test_a_plain_subprocess_joins_a_recording():
    with kprof.record("t", auto=False):
        os.system(f"cd / && {sys.executable} -c 'import kprof; kprof.fence(\"child\")'")
    assert Result("t").calls == {"child": 1}


@each_method
def test_a_pool_that_outlives_its_recording_is_reported_as_unrecorded_by_the_next(
    method, script, python
):
    name = script("""
        import multiprocessing, sys, kprof

        def work(_):
            kprof.fence("f")

        if __name__ == "__main__":
            with kprof.record("first"):
                pool = multiprocessing.get_context(sys.argv[1]).Pool(2)
                pool.map(work, range(10))
            with kprof.record("second"), pool:
                pool.map(work, range(10))
    """)
    assert python(name, method).stderr == ""
    first = Result("first")
    assert (first.calls, first.codes, len(list(first.trace.events()))) == ({"f": 10}, [], 20)
    second = Result("second")
    assert (second.calls, second.codes) == ({}, ["unrecorded-workers"])


def test_a_spawned_worker_whose_python_lacks_kprof_still_works(script, cli):
    venv.create("bare")
    name = script("""
        import multiprocessing, os, sys
        if __name__ == "__main__":
            sys.path[:] = [entry for entry in sys.path if "site-packages" not in entry]
            context = multiprocessing.get_context("spawn")
            context.set_executable(os.path.abspath("bare/bin/python"))
            worker = context.Process(target=print, args=["worked"])
            worker.start()
            worker.join()
    """)
    done = cli("run", name)
    assert (done.stdout, "Traceback" in done.stderr) == ("worked\n", False)
