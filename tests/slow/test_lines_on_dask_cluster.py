"""Lines from Dask workers that share no files with the client, and so upload their traces."""

import subprocess
import textwrap

import pytest

from kprof.tracefile.read.run import open_run
from support.dask_helpers import Cluster, losses
from support.helpers import REPOSITORY, Result
from support.line_helpers import SPIN, hottest_line_of, line_marked, needs_sampler, row_names

pytestmark = [pytest.mark.slow, needs_sampler]

RELEASE = "bb8f7b4"  # the last one without the sampler

CLIENT = """
import os, sys
import kprof
from distributed import Client
from kprof.integrations.dask import collector

collector.TIMEOUT_SECONDS = collector.PATIENCE_SECONDS = 100  # the machine may be very busy
with Client(sys.argv[1], timeout=100) as client:
    client.wait_for_workers(1)
    with kprof.record("t", client=client, lines=True):
        client.submit(task, pure=False).result()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.add("a")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def run_task(cluster, script, python):
    """Run a client whose script starts with `source`, which defines `task`. Return the result."""

    def run(source):
        done = python(script(textwrap.dedent(source) + CLIENT), cluster.address)
        assert done.returncode == 0 and "kprof:" not in done.stderr, done.stderr
        assert any("copy" in process.header.meta for process in open_run("t").processes)
        result = Result("t")
        assert result["complete"] and not losses(result)
        return result

    return run


def test_a_pickled_task_has_lines_and_source(run_task):
    line = hottest_line_of(run_task(f"{SPIN}\ntask = spin\n"), "spin")
    assert line["file"].endswith("script.py") and line["source"].endswith("# spin")
    assert line["self_ns"] > 0.1e9
    assert row_names(line) == ["spin"]


def test_the_client_supplies_source_that_the_worker_cannot_read(run_task):
    # As in a notebook, the file's name means nothing on the worker.
    source = f"""
        import IPython
        shell = IPython.InteractiveShell.instance(user_ns={{}})
        shell.history_manager.enabled = False
        shell.run_cell({SPIN!r})
        task = shell.user_ns["spin"]
    """
    assert line_marked(run_task(source), "spin")["file"].startswith("<ipython-input-")


def test_compiled_code_arrives_with_its_lines(run_task):
    source = """
        import time, numba

        @numba.njit
        def relax(x):
            for _ in range(1_000_000): x = x * 0.999 + 0.5  # body
            return x

        def task():
            relax(0.0)
            end = time.thread_time() + 0.2
            while time.thread_time() < end:
                relax(0.0)
    """
    line = line_marked(run_task(source), "body")
    assert (line["compiled"], line["function"]) == (True, "relax")


def test_time_in_a_library_that_is_missing_here_stays_on_its_line(run_task, tmp_path):
    source = f"""
        def task():
            import ctypes, os, shutil, time
            loaded = (line.split()[-1] for line in open("/proc/self/maps"))
            libc = next(path for path in loaded if os.path.basename(path).startswith("libc.so"))
            libm = os.path.join(os.path.dirname(libc), "libm.so.6")
            library = ctypes.CDLL(shutil.copy(libm, {str(tmp_path / "libdistant.so")!r}))
            end = time.thread_time() + 0.3
            while time.thread_time() < end:
                library.jn(100_000, ctypes.c_double(1e6))
            os.remove(library._name)
    """
    line = hottest_line_of(run_task(source), "task")
    assert "distant" in line["native"][0]["library"]
    assert line["native"][0]["ns"] > 0.15e9


def test_a_worker_without_the_sampler_has_its_task_but_no_lines(script, python, tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "kprof"], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    released = tmp_path / "released"
    released.mkdir()
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    cluster = Cluster(tmp_path)
    try:
        cluster.add("old", PYTHONPATH=str(released), KPROF_ENGINE="python")
        done = python(script(f"{SPIN}\ntask = spin\n{CLIENT}"), cluster.address)
    finally:
        cluster.close()
    assert done.returncode == 0 and "kprof:" not in done.stderr, done.stderr
    result = Result("t")
    assert (result["complete"], result.calls) == (True, {"spin": 1})
    assert result.row("spin")["cpu_ns"] is None
    assert "spin" not in {line["function"] for line in result["lines"]}
