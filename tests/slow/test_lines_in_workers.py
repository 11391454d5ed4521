"""Lines from worker processes, MPI ranks, and the worker threads of numba and OpenBLAS."""

import os
import sys
import textwrap
from pathlib import Path

import pytest

from support import mpi_helpers
from support.dask_helpers import LOCAL
from support.helpers import Result
from support.line_helpers import SPIN, line_marked, needs_sampler, row_names

pytestmark = [pytest.mark.slow, needs_sampler]
mpirun = mpi_helpers.mpirun  # a fixture

SPIN_NS = 200_000_000

# Each of these calls `spin` twice, and only in worker processes.
PROCESS = """
    workers = [multiprocessing.get_context({!r}).Process(target=spin) for _ in range(2)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
"""
POOL = """
    with multiprocessing.get_context({!r}).Pool(2) as pool:  # its exit terminates the workers
        pool.map(spin, [0.2, 0.2])
"""
EXECUTOR = """
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context({!r})) as executor:
        list(executor.map(spin, [0.2, 0.2]))
"""
START_METHODS = ("fork", "spawn", "forkserver")
WORKERS = {
    **{f"process-{method}": PROCESS.format(method) for method in START_METHODS},
    **{f"pool-{method}": POOL.format(method) for method in START_METHODS},
    **{f"executor-{method}": EXECUTOR.format(method) for method in START_METHODS},
    "os.fork": """
    for _ in range(2):
        if not os.fork():
            spin()
            os._exit(0)
        os.wait()
    """,
    "joblib": """
    from joblib import Parallel, delayed
    Parallel(n_jobs=2)(delayed(spin)() for _ in range(2))
    """,
    "dask": f"""
    from distributed import Client, LocalCluster
    with LocalCluster(n_workers=2, **{LOCAL!r}) as cluster, Client(cluster) as client:
        client.gather(client.map(spin, [0.2, 0.2], pure=False))
    """,
}


def program(workers, in_recording=False):
    """Return a script that runs one of `WORKERS`, optionally inside `kprof.record`."""
    imports = "import concurrent.futures, multiprocessing, os\n"
    start = "with kprof.record('t', lines=True):" if in_recording else "if True:"
    body = textwrap.indent(WORKERS[workers], "    ")
    first = "import kprof\n" if in_recording else ""
    return f"{first}{imports}{SPIN}\nif __name__ == '__main__':\n    {start}{body}"


def assert_both_calls_were_sampled(done):
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    line = line_marked(Result("t"), "spin")
    assert 1.2 * SPIN_NS < line["self_ns"] < 2.5 * SPIN_NS  # the weights are CPU time


@pytest.mark.parametrize("workers", WORKERS)
def test_workers_are_sampled_under_kprof_run(workers, script, cli):
    assert_both_calls_were_sampled(cli("run", "-o", "t", script(program(workers))))


@pytest.mark.parametrize("workers", WORKERS)
def test_workers_are_sampled_inside_a_recording(workers, script, python):
    assert_both_calls_were_sampled(python(script(program(workers, in_recording=True))))


def test_an_executor_that_started_before_the_recording_is_sampled(script, python):
    main = """
        import concurrent.futures, kprof
        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(2) as executor:
                list(executor.map(spin, [0.2, 0.2]))
                with kprof.record("t", lines=True):
                    list(executor.map(spin, [0.2, 0.2]))
    """
    assert_both_calls_were_sampled(python(script(SPIN + textwrap.dedent(main))))


@pytest.mark.parametrize("launcher", ["outside", "inside"])
def test_mpi_ranks_are_sampled(launcher, mpirun, script, cli, python):
    name = script(f"from mpi4py import MPI\n{SPIN}\nspin()\nMPI.COMM_WORLD.Barrier()\n")
    job = [*mpirun, "-n", "2", sys.executable]
    if launcher == "outside":
        done = cli("run", "-o", "t", "--", *job, name)
    else:
        command = [*job, "-m", "kprof", "run", "-o", "t", name]
        done = python("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *command)
    assert_both_calls_were_sampled(done)


# Runs `work` from two lines. Prints the CPU seconds of this thread, and of all, in the second.
LAUNCHER = """
    import threading, time

    def launch():
        start = time.process_time()
        while time.process_time() < start + 0.3:
            work()  # first launch
        own_start, start = time.thread_time(), time.process_time()
        for seconds in range(1, 11):
            while time.process_time() < start + seconds:
                work()  # second launch
            if time.thread_time() - own_start < 0.7 * seconds:
                break  # otherwise, other programs have kept the workers from their cores so far
        print(time.thread_time() - own_start, time.process_time() - start)

    work()
    thread = threading.Thread(target=launch)  # so that the main thread is the wrong answer
    thread.start()
    thread.join()  # join
"""
PRANGE = """
    import numba, numpy as np

    @numba.njit(parallel=True)
    def relax(a):
        for i in numba.prange(a.size):
            for _ in range(100_000): a[i] = a[i] * 0.999 + 0.5  # body

    def work(a=np.zeros(256)):
        relax(a)
"""
PRODUCT = """
    import numpy as np

    def work(a=np.ones((1200, 1200))):
        a @ a  # product
"""


def assert_workers_count_for_their_launcher(done, result):
    assert done.returncode == 0, done.stderr
    own_seconds, all_seconds = map(float, done.stdout.splitlines()[0].split())
    assert own_seconds < 0.8 * all_seconds, "the workers did too little to tell"
    sampled_seconds = line_marked(result, "second launch")["total_ns"] / 1e9
    # Workers that spin between launches count as idle, so allow for some of that.
    assert own_seconds + (all_seconds - own_seconds) / 3 < sampled_seconds < 1.15 * all_seconds
    assert line_marked(result, "join")["total_ns"] < 0.1e9


@pytest.mark.parametrize("layer", ["omp", "workqueue", "tbb"])
def test_numba_workers_count_for_the_launching_line(layer, script, cli):
    # The loader does not search a Python environment's libraries, where pip puts TBB.
    folders = [str(Path(entry).parents[1]) for entry in sys.path if entry.endswith("site-packages")]
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "4"}
    settings |= {"OMP_WAIT_POLICY": "passive", "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    done = cli("run", "-o", "t", script(PRANGE + LAUNCHER), env=settings)
    result = Result("t")
    assert_workers_count_for_their_launcher(done, result)
    body = line_marked(result, "body")
    assert body["compiled"] and body == result["lines"][0]
    assert row_names(body)[0].startswith("relax")


def test_openblas_workers_count_for_the_launching_line(script, cli):
    done = cli("run", "-o", "t", script(PRODUCT + LAUNCHER), env={"OPENBLAS_NUM_THREADS": "2"})
    result = Result("t")
    assert_workers_count_for_their_launcher(done, result)
    assert "dgemm" in line_marked(result, "product")["native"][0]["name"]
