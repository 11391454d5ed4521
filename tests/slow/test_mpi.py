"""Real mpi4py ranks, on Open MPI and MPICH. All of them talk over loopback or shared memory."""

import glob
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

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
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "MPI4PY_MPIABI": "openmpi",
}


@pytest.fixture(params=["openmpi", "mpich"])
def mpirun(request, monkeypatch, tmp_path_factory):
    if not shutil.which(launcher := f"mpirun.{request.param}"):
        pytest.skip(f"{launcher} is not installed")
    if request.param == "openmpi":
        # Jobs that start together race to make a shared session folder.
        variables = OPEN_MPI | {"OMPI_MCA_orte_tmpdir_base": str(tmp_path_factory.mktemp("ompi"))}
    else:  # Debian's library has another name than the one that mpi4py's wheel asks for
        links = tmp_path_factory.mktemp("mpich")
        (links / "libmpi.so.12").symlink_to(glob.glob("/usr/lib/*/libmpich.so.12")[0])
        variables = {"LD_LIBRARY_PATH": str(links), "MPI4PY_MPIABI": "mpich", "UCX_TLS": "self,sm"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return [launcher, *["-iface", "lo"] * (request.param == "mpich")]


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
    assert [one["rank"] for one in result["ranks"]] == [0, 1, 2, 3]
    row = result.row("work")
    assert (row["slowest_rank"], row["rank_max_ns"] >= 1.5e9, row["imbalance"] > 1) == (2, 1, 1)
    assert "work" in [one["name"] for one in result["findings"] if one["code"] == "imbalance"]


def test_kprof_outside_the_launcher(mpirun, script):
    done = run(*KPROF, "-o", "t", "--", *mpirun, "-n", "4", sys.executable, script(APP))
    assert_one_report(done, "t")


def test_kprof_inside_the_launcher_and_a_second_job_to_the_same_path(mpirun, script):
    assert_one_report(run(*mpirun, "-n", "4", *KPROF, script(APP)), "script.kprof")
    before = sorted(os.listdir("script.kprof"))
    done = run(*mpirun, "-n", "5", *KPROF, "-o", "script.kprof", "script.py")
    assert (done.returncode, "add --force" in done.stderr) == (2, True)
    assert sorted(os.listdir("script.kprof")) == before
    flags = ["-o", "script.kprof", "--force", "--local-dir", "disk"]
    assert_one_report(run(*mpirun, "-n", "4", *KPROF, *flags, "script.py"), "script.kprof")
    assert (sorted(os.listdir()), os.listdir("disk")) == (["disk", "script.kprof", "script.py"], [])


def test_ranks_that_do_not_wait_for_each_other_still_make_one_report(mpirun, script):
    name = script("import kprof; kprof.fence('f')")
    # The last rank starts only once the first has ended.
    late = 'until [ "$PMI_RANK$OMPI_COMM_WORLD_RANK" != 2 -o -e ended ]; do sleep 0.1; done'
    done = run(*mpirun, "-n", "3", "sh", "-c", f'{late}; "$@"; touch ended', "sh", *KPROF, name)
    assert done.stderr.count("3 ranks\n") + done.stderr.count("3 ranks, ") == 1, done.stderr
    assert (Result("script.kprof").calls, glob.glob("*.kprof")) == ({"f": 3}, ["script.kprof"])


@pytest.mark.parametrize("how", ["abort", "kill"])
def test_a_failed_job_keeps_the_events_of_every_rank(how, mpirun, script):
    done = run(*mpirun, "-n", "2", *KPROF, "-o", "t", "--local-dir", "disk", script(APP), how)
    assert done.returncode != 0
    assert done.stderr.count(SAVED) <= 1  # the launcher may stop passing on the output
    deadline = time.monotonic() + 120
    while not Path("t/.reported-printed").exists():  # it need not wait for the gathering either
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
def test_ranks_that_get_no_environment_from_their_host_are_recorded(mpirun, script):
    # In place of ssh: it runs the other host's daemon here, with a new login's bare environment.
    bare = " ".join(f"{name}={value}" for name, value in OPEN_MPI.items())
    login = f'#!/bin/sh\nshift\nexec env -i PATH=/usr/bin:/bin HOME=$PWD {bare} sh -c "$*"'
    os.chmod(script(login, "login"), 0o700)
    name = script("import os, kprof; kprof.fence('f'); print(os.environ.get('NOT_PASSED'))")
    far = ["--mca", "plm_rsh_agent", os.path.abspath("login"), "--host", "127.0.0.2:2", "-n", "2"]
    done = run("env", "NOT_PASSED=1", *KPROF, "-o", "t", "--", *mpirun, *far, sys.executable, name)
    assert (done.stdout.split(), Result("t").calls) == (["None"] * 2, {"f": 2}), done.stderr
    assert "-x" not in json.loads(Path("t/run.json").read_text())["command"]
