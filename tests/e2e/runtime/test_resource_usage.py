"""Real processes' CPU time, wait for a core and peak memory, against what they measure themselves.

The programs run for an amount of CPU time, so the tests hold however busy the machine is.
"""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from kprof.core import kokkos
from kprof.tracefile.header import read_header
from support.helpers import MS, REPOSITORY, Result, c_engine_only, only_file
from support.kokkos_helpers import native_command

MB = 10**6
PRELUDE = """
import hashlib, multiprocessing, os, threading, time, kprof

def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        hashlib.sha256(bytes(100_000))  # this releases the GIL

def task(seconds):
    with kprof.kernel("task"):
        burn(seconds)
    return os.getpid()

def use_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
"""


@pytest.fixture
def run(python, script):
    """Run a program after PRELUDE, and return its processes in the trace "t" and its output."""

    def run(source, status=0, **variables):
        done = python(script(PRELUDE + textwrap.dedent(source)), env=variables)
        assert (done.returncode, done.stderr) == (status, "")
        return Result("t")["meta"]["processes"], done.stdout

    return run


def test_a_block_gets_only_its_own_cpu_time_and_memory(run):
    (process,), output = run("""
        len(b"x" * 200_000_000)
        burn(0.2)
        start_ns = time.process_time_ns()
        with kprof.record("t", auto=False):
            kept = b"x" * 40_000_000
            task(0.1)
        print(time.process_time_ns() - start_ns)
    """)
    assert 100 * MS <= process["cpu_ns"] <= int(output)
    assert 40 * MB < process["max_rss_bytes"] < 200 * MB
    assert process["lower_bounds"] == ["max_rss_bytes"]


def test_the_waits_of_threads_that_have_ended_are_counted(run):
    (process,), output = run("""
        use_one_core()
        waits, barrier = [], threading.Barrier(3)

        def work():
            barrier.wait()
            burn(0.06)
            with open("/proc/thread-self/schedstat") as file:
                waits.append(int(file.read().split()[1]))

        with kprof.record("t", auto=False):
            threads = [threading.Thread(target=work) for _ in range(3)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
        print(sum(waits))
    """)
    assert 60 * MS < int(output) <= process["cpu_wait_ns"] <= 4 * process["wall_ns"]
    assert read_header(only_file("t")).usage.affinity.bit_count() == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_are_terminated_or_skip_their_clean_up(run, method):
    source = f"""
        def work_and_exit():
            kprof.mark("started")
            burn(0.1)
            os._exit(0)

        if __name__ == "__main__":
            len(b"x" * 200_000_000)  # `ru_maxrss` would pass this on to the workers
            context = multiprocessing.get_context({method!r})
            with context.Pool(1) as pool:
                pool.apply(task, [0.1])
            process = context.Process(target=work_and_exit)
            process.start()
            process.join()
    """
    (main, *workers), _ = run(source, KPROF_OUTPUT="t")
    assert main["max_rss_bytes"] > 200 * MB and len(workers) == 2
    for worker in workers:
        assert worker["cpu_ns"] >= 100 * MS and worker["cpu_wait_ns"] is not None
        assert MB < worker["max_rss_bytes"] < 150 * MB


@c_engine_only
def test_a_killed_process_keeps_its_last_figures(run):
    source = """
        task(0.3)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    """
    (process,), _ = run(source, -signal.SIGKILL, KPROF_OUTPUT="t", KPROF_LINES="1")
    assert process["cpu_ns"] >= 200 * MS and process["max_rss_bytes"] > MB


def test_the_patches_are_undone_and_os_exit_can_be_pickled(run):
    _, output = run("""
        import pickle
        originals = os._exit, threading.Thread._delete
        with kprof.record("t", auto=False):
            print(pickle.loads(pickle.dumps(os._exit)) is os._exit)
        print(originals == (os._exit, threading.Thread._delete))
    """)
    assert output.split() == ["True", "True"]


def test_os_exit_stays_like_a_builtin_and_a_programs_mock_of_it_is_left_alone(run):
    _, output = run("""
        import pickle
        from unittest import mock
        with mock.patch("os._exit") as fake, kprof.record(auto=False):
            print(os._exit is fake)
        with kprof.record("t", auto=False):
            class Worker:
                exit = os._exit  # a Python function would be given `self`
            if not (pid := os.fork()):
                Worker().exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        print(pickle.loads(pickle.dumps(Worker.exit)) is os._exit)
    """)
    assert output.split() == ["True", "7", "True"]


@c_engine_only
def test_a_kokkos_program_without_python(python):
    command = native_command("""
        import time
        app.kernel("axpy")
        kept, until = b"x" * 60_000_000, time.process_time() + 0.1
        while time.process_time() < until:
            pass
    """)
    python(*command[1:], env={kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t"})
    (process,) = Result("t")["meta"]["processes"]
    assert process["cpu_ns"] >= 100 * MS and process["max_rss_bytes"] > 60 * MB
    assert process["cpu_wait_ns"] is not None


@c_engine_only
@pytest.mark.parametrize("version", [1, 2])
def test_the_c_engine_reads_the_quota_of_a_control_group(version):
    """The program sees a folder of ordinary files in place of the machine's control groups."""
    groups = Path("/proc/self/cgroup").read_text()
    has_version = "0::" in groups if version == 2 else ":cpu:" in groups or ":cpu," in groups
    if not has_version or subprocess.run(["sh", "-c", "unshare -rm true"]).returncode:
        pytest.skip(f"needs mount namespaces, and control groups of version {version}")
    folder = Path("groups" if version == 2 else "groups/cpu")
    folder.mkdir(parents=True)
    (folder / "cpu.max").write_text("150000 100000\n")
    (folder / "cpu.cfs_quota_us").write_text("75000\n")
    (folder / "cpu.cfs_period_us").write_text("100000\n")
    key = "throttled_usec" if version == 2 else "throttled_time"
    (folder / "cpu.stat").write_text(f"nr_periods 1\n{key} 1000\n")
    source = f"open('{folder}/cpu.stat', 'w').write('nr_periods 2\\n{key} 3000\\n')"
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind groups /sys/fs/cgroup && exec "$@"', "-"]
    command = [*mounted, sys.executable, "-c", f"import kprof; {source}"]
    subprocess.run(command, env=os.environ | {"KPROF_OUTPUT": "t"}, check=True)
    usage = read_header(only_file("t")).usage
    expected = (1500, 2 * MS) if version == 2 else (750, 2000)
    assert (usage.quota_millicores, usage.throttled_ns) == expected


@pytest.mark.slow
@c_engine_only
def test_equal_workers_that_take_turns_on_one_core_are_preempted_and_not_imbalanced(run):
    source = """
        use_one_core()
        import numba

        @numba.njit(parallel=True)
        def even(steps):
            total = 0.0
            for worker in numba.prange(2):
                for step in range(steps):
                    total += (step + worker) ** 0.3
            return total

        even(1)
        with kprof.record("t"):
            even(10_000_000)
    """
    run(source, NUMBA_NUM_THREADS="2", NUMBA_THREADING_LAYER="workqueue")
    result = Result("t")
    (loop,) = (row for row in result["rows"] if row["kind"] == "loop")
    assert loop["preempted_ns"] > loop["total_ns"] / 4 and "imbalance" not in result.advice


def test_a_process_that_execs_has_the_usage_of_both_programs(run):
    source = """
        import sys
        task(0.1)
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, sys.argv[0], "again"])
    """
    (process,), _ = run(source, KPROF_OUTPUT="t")
    assert process["cpu_ns"] >= 200 * MS


@pytest.mark.slow
@c_engine_only
def test_heat_on_one_core_leads_with_the_shortage_and_its_setting_cures_it(run):
    """OpenMP's threads spin while they wait, unless it sees too few cores as it is loaded."""
    source = f"""
        import numba, runpy, sys
        numba.get_num_threads()
        use_one_core()
        sys.argv[1:] = ["--size", "100", "--steps", "20"]
        with kprof.record("t", force=True):
            runpy.run_path({str(REPOSITORY / "examples/heat.py")!r}, run_name="__main__")
    """
    spinning = {"NUMBA_THREADING_LAYER": "omp", "OMP_WAIT_POLICY": "active"}
    (starved,), _ = run(source, NUMBA_NUM_THREADS="2", **spinning)
    result = Result("t")
    first = result["findings"][0]
    assert first["code"] == "short-of-cores" and first["name"].startswith("apply_operator: loop")
    assert "affinity" in first["data"]["causes"] and "imbalance" not in result.advice

    (cured,), _ = run(source, **first["data"]["settings"], **spinning)
    assert cured["cpu_ns"] < starved["cpu_ns"]
    assert Result("t").row(first["name"])["threads"] == 1
