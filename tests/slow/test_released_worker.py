"""A worker that runs the release at commit bb8f7b4 joins this code's recording, and the reverse.

The release is taken from git, and runs on its Python engine, which needs no build.
"""

import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

import kprof
from kprof.core.backend import engine
from support import forged
from support.dask_helpers import Cluster
from support.helpers import REPOSITORY, Result

pytestmark = pytest.mark.slow

RELEASE = "bb8f7b4"

# Each process emits a fence that is named after the version of kprof that it has really imported.
PROGRAM = """
    import multiprocessing, os, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor

    EMIT = "import kprof; kprof.fence('current' if hasattr(kprof, 'runtime') else 'released')"

    def spawn_context(worker_python):
        os.environ["HIDE_RECORDINGS"] = "1"  # so that only the pickled invitation can work
        context = multiprocessing.get_context("spawn")
        context.set_executable(worker_python)
        return context

    def with_subprocess(worker_python):
        with kprof.record("t"):
            exec(EMIT)
            subprocess.run([worker_python, "-c", EMIT], check=True)

    def with_spawned_worker(worker_python):
        with kprof.record("t"):
            exec(EMIT)
            worker = spawn_context(worker_python).Process(target=exec, args=[EMIT, {}])
            worker.start()
            worker.join()

    def with_executor(worker_python):
        with ProcessPoolExecutor(1, spawn_context(worker_python)) as executor:
            executor.submit(exec, EMIT, {}).result()  # before the recording
            with kprof.record("t"):
                exec(EMIT)
                executor.submit(exec, EMIT, {}).result()
            executor.submit(exec, EMIT, {}).result()  # after it

    def with_dask(address):
        from distributed import Client
        from kprof.integrations.dask import collector

        collector.TIMEOUT_SECONDS = collector.PATIENCE_SECONDS = 100  # the name in each version
        with Client(address, timeout=100) as client:
            client.wait_for_workers(1)
            with kprof.record("t", client=client):
                exec(EMIT)
                client.submit(exec, EMIT, {}).result()

    if __name__ == "__main__":
        import kprof

        globals()[f"with_{sys.argv[1]}"](sys.argv[2])
"""


class Pythons(NamedTuple):
    parent: str
    worker: str


def write_python(folder, name, tree, engine_name):
    """Write an executable that runs Python with the kprof in `tree`, and return its path."""
    # A spawned worker takes its parent's `sys.path`, so kprof must be imported before then.
    (folder / "sitecustomize.py").write_text("import kprof\n")
    path = folder / name
    path.write_text(
        "#!/bin/sh\n"
        '[ -n "$HIDE_RECORDINGS" ] && unset _KPROF_INHERITED\n'
        f"export PYTHONPATH={shlex.quote(f'{folder}{os.pathsep}{tree}')}\n"
        f"export KPROF_ENGINE={engine_name}\n"
        f'exec {shlex.quote(sys.executable)} "$@"\n'
    )
    path.chmod(0o700)
    return str(path)


@pytest.fixture(scope="module")
def released_tree(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "kprof"], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {RELEASE}")
    tree = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree


@pytest.fixture(params=["released worker", "released parent"])
def pythons(request, released_tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pythons")
    released = write_python(folder, "released", released_tree, "python")
    current = write_python(folder, "current", REPOSITORY, engine.NAME)
    if request.param == "released worker":
        return Pythons(parent=current, worker=released)
    return Pythons(parent=released, worker=current)


def run_and_read(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "kprof:" not in done.stderr, done.stderr
    result = Result("t")
    assert (result["complete"], result.codes) == (True, [])
    return result


@pytest.mark.parametrize("kind", ["subprocess", "spawned_worker", "executor"])
def test_a_child_process_of_the_other_version_joins(kind, pythons, script):
    result = run_and_read(pythons.parent, script(PROGRAM), kind, pythons.worker)
    assert result.calls == {"current": 1, "released": 1}


def test_a_dask_worker_of_the_other_version_joins(pythons, script, tmp_path):
    cluster = Cluster(tmp_path)
    try:
        cluster.add("worker", python=pythons.worker)
        result = run_and_read(pythons.parent, script(PROGRAM), "dask", cluster.address)
    finally:
        cluster.close()
    assert result.calls == {"current": 1, "released": 1, "exec": 1}


@pytest.mark.parametrize("options", [{"totals_only": True}, {"max_size": "128K"}], ids=str)
def test_the_release_never_misreads_a_folded_trace(options, released_tree, tmp_path):
    released = write_python(tmp_path, "released", released_tree, "python")

    def report():
        command = [released, "-m", "kprof", "report", "t", "--format", "json"]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    with kprof.record("t", auto=False, **options):
        for _ in range(5000):
            kprof.fence("folded")
    alone = report()
    assert (alone.returncode, alone.stdout) == (2, "") and "has trace format 2" in alone.stderr

    forged.plain("t", processes=1)
    summary = json.loads(report().stdout)
    assert (summary["complete"], [row["name"] for row in summary["rows"]]) == (False, ["step"])
