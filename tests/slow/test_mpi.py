"""`kprof run` with real mpi4py ranks, on Open MPI and MPICH."""

import glob
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kprof.tracefile.read.folded import folding_of
from kprof.tracefile.read.run import open_run
from support import mpi_helpers
from support.helpers import Result

pytestmark = pytest.mark.slow

SAVED = "the trace is saved"
KPROF = [sys.executable, "-m", "kprof", "run"]
APP = """
    import os, sys, time, kprof
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    assert world.size > 1
    for _ in range(world.rank + 1):
        kprof.fence("count")
    with kprof.kernel("work"):
        time.sleep(1.5 * (world.rank == 2))
    with kprof.region("wait"):
        world.Barrier()
    world.Barrier()
    if world.rank == 1 and sys.argv[1:]:
        world.Abort(3) if sys.argv[1] == "abort" else os.kill(os.getpid(), 9)
    world.Barrier()
"""


mpirun = mpi_helpers.mpirun  # a fixture


open_mpi_only = pytest.mark.parametrize("mpirun", ["openmpi"], indirect=True)


def run(*words):
    return subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )


def assert_one_report(done, path):
    assert (done.returncode, done.stderr.count(SAVED)) == (0, 1), done.stderr
    assert done.stderr.count("Over 4 ranks") == 1
    result = Result(path)
    assert (result.calls, result.codes) == ({"count": 10, "work": 4, "wait": 4}, [])
    assert [entry["rank"] for entry in result["ranks"]] == [0, 1, 2, 3]
    row = result.row("work")
    assert (row["slowest_rank"], row["rank_max_ns"] >= 1.5e9, row["imbalance"] > 1) == (2, 1, 1)
    imbalances = [finding for finding in result["findings"] if finding["code"] == "imbalance"]
    assert "work" in [finding["name"] for finding in imbalances]


def test_kprof_outside_the_mpi_launcher(mpirun, script):
    done = run(*KPROF, "-o", "t", "--", *mpirun, "-n", "4", sys.executable, script(APP))
    assert_one_report(done, "t")


def test_kprof_inside_the_mpi_launcher_and_a_second_job_to_the_same_path(mpirun, script):
    assert_one_report(run(*mpirun, "-n", "4", *KPROF, script(APP)), "script.kprof")
    before = sorted(os.listdir("script.kprof"))
    done = run(*mpirun, "-n", "5", *KPROF, "-o", "script.kprof", "script.py")
    assert (done.returncode, "add --force" in done.stderr) == (2, True)
    assert sorted(os.listdir("script.kprof")) == before
    flags = ["-o", "script.kprof", "--force", "--local-dir", "disk"]
    assert_one_report(run(*mpirun, "-n", "4", *KPROF, *flags, "script.py"), "script.kprof")
    assert (sorted(os.listdir()), os.listdir("disk")) == (["disk", "script.kprof", "script.py"], [])


@open_mpi_only
@pytest.mark.parametrize("kprof_inside", [False, True], ids=["totals-only", "max-size"])
def test_each_rank_folds_its_own_file(mpirun, script, kprof_inside):
    program = """
        import os, kprof
        with kprof.region("all"):
            for _ in range(9000 + int(os.environ["OMPI_COMM_WORLD_RANK"])):
                kprof.fence("f")
    """
    launcher, profiler = [*mpirun, "-n", "2"], [*KPROF, "-o", "t", "--no-lines"]
    if kprof_inside:
        done = run(*launcher, *profiler, "--max-size", "192K", script(program))
    else:
        done = run(*profiler, "--totals-only", "--", *launcher, sys.executable, script(program))
    assert (done.returncode, done.stderr.count(SAVED)) == (0, 1), done.stderr
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"all": 2, "f": 18_001}, True)
    assert [entry["rank"] for entry in result["ranks"]] == [0, 1]
    assert result["folding"]["totals_only"] != kprof_inside
    assert [folding_of(process).spans > 1000 for process in open_run("t").processes] == [True] * 2


def test_ranks_that_do_not_wait_for_each_other_still_make_one_report(mpirun, script):
    name = script("import kprof; kprof.fence('f')")
    # The last rank starts only once the first has ended.
    delay = 'until [ "$PMI_RANK$OMPI_COMM_WORLD_RANK" != 2 -o -e ended ]; do sleep 0.1; done'
    done = run(*mpirun, "-n", "3", "sh", "-c", f'{delay}; "$@"; touch ended', "sh", *KPROF, name)
    assert done.stderr.count("3 ranks\n") + done.stderr.count("3 ranks, ") == 1, done.stderr
    assert (Result("script.kprof").calls, glob.glob("*.kprof")) == ({"f": 3}, ["script.kprof"])


@pytest.mark.parametrize("failure", ["abort", "kill"])
def test_a_failed_job_keeps_the_events_of_every_rank(failure, mpirun, script):
    done = run(*mpirun, "-n", "2", *KPROF, "-o", "t", "--local-dir", "disk", script(APP), failure)
    assert done.returncode != 0
    assert done.stderr.count(SAVED) <= 1  # mpirun may stop forwarding the output
    deadline = time.monotonic() + 120
    # mpirun may also exit before the finalizer has gathered the files.
    while not Path("t/.reported-printed").exists():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    result = Result("t")
    assert (result.calls, result["complete"]) == ({"count": 3, "work": 2, "wait": 2}, False)
    assert (set(result.codes), os.listdir("disk")) == ({"killed"}, [])


@open_mpi_only
def test_an_abort_under_an_outer_kprof_is_reported(mpirun, script):
    done = run(*KPROF, "-o", "t", "--", *mpirun, "-n", "2", sys.executable, script(APP), "abort")
    assert (done.returncode, done.stderr.count(SAVED)) == (3, 1)
    assert (Result("t").calls["count"], Result("t")["complete"]) == (3, False)


@open_mpi_only
def test_remote_ranks_that_inherit_no_environment_are_recorded(mpirun, script):
    # This replaces ssh. It starts the remote daemon on this host, with a minimal environment.
    settings = " ".join(f"{name}={value}" for name, value in mpi_helpers.OPEN_MPI.items())
    login = f'#!/bin/sh\nshift\nexec env -i PATH=/usr/bin:/bin HOME=$PWD {settings} sh -c "$*"'
    os.chmod(script(login, "login"), 0o700)
    name = script("import os, kprof; kprof.fence('f'); print(os.environ.get('NOT_PASSED'))")
    agent = ["--mca", "plm_rsh_agent", os.path.abspath("login")]
    job = [*mpirun, *agent, "--host", "127.0.0.2:2", "-n", "2", sys.executable, name]
    done = run("env", "NOT_PASSED=1", *KPROF, "-o", "t", "--", *job)
    assert (done.stdout.split(), Result("t").calls) == (["None"] * 2, {"f": 2}), done.stderr
    assert "-x" not in json.loads(Path("t/run.json").read_text())["command"]
