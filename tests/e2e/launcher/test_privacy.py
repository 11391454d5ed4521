"""Only a trace's owner can read it, and it holds none of the environment."""

import contextlib
import os
import stat
from pathlib import Path

import pytest

import kprof
from kprof.core import kokkos
from support.helpers import c_engine_only
from support.kokkos_helpers import native_command
from support.terminal_helpers import Terminal

VARIABLE, VALUE = "MY_PASSWORD", "correct-horse-battery"
PROGRAM = """
    import os, time, kprof
    kprof.fence("f")
    if not os.fork():
        kprof.fence("f")
        os._exit(0)
    os.wait()
    time.sleep(0.3)  # long enough to be sampled on a busy machine
    print("done")
"""


@pytest.fixture(autouse=True)
def secret_and_open_umask(monkeypatch):
    """Put a secret in the environment, and set a umask that would protect nothing."""
    for name in (VARIABLE, f"KPROF_{VARIABLE}", f"SLURM_{VARIABLE}"):
        monkeypatch.setenv(name, VALUE)
    before = os.umask(0)
    yield
    os.umask(before)


def assert_private(folder, *expected_patterns):
    """Check the permissions and content of every file, and that each pattern matches a file."""
    for pattern in ("*.kpt", *expected_patterns):
        assert list(Path(folder).rglob(pattern)), pattern
    for path in [Path(folder), *Path(folder).rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        content = b"" if path.is_dir() else path.read_bytes()
        assert VALUE.encode() not in content and VARIABLE.encode() not in content, path


@pytest.mark.slow
def test_repeats_workers_samples_and_gathered_files_are_private(script, cli):
    done = cli("run", "-o", "t", "--repeat", 2, "--sample", "--local-dir", "disk", script(PROGRAM))
    assert done.returncode == 0, done.stderr
    assert_private("t", "repeat-2/run.json", "*.pyisession")


def test_a_ranks_default_folder_is_private(script, run_main):
    assert run_main("run", script(PROGRAM), env={"PMI_RANK": "0", "PMI_SIZE": "1"}).returncode == 0
    assert_private("script.kprof", "run-0.json")


def test_temporary_and_staging_folders_are_private_while_they_are_written():
    with kprof.record(auto=False) as temporary, kprof.record("t", auto=False, local_dir="disk"):
        kprof.fence("f")
        assert_private(next(Path("disk").iterdir()))
        assert stat.S_IMODE(next(Path("t").glob("local-*.json")).stat().st_mode) == 0o600
    assert_private("t")
    assert_private(temporary.trace().path)


def test_a_trace_started_by_kprof_output_is_private(script, python):
    assert python(script(PROGRAM), env={"KPROF_OUTPUT": "new/t"}).returncode == 0
    assert_private("new/t")


@c_engine_only
def test_the_trace_of_a_program_with_no_python_is_private(python):
    variables = {kokkos.TOOLS_VARIABLE: kokkos.library(), "KPROF_OUTPUT": "t"}
    assert python(*native_command("app.kernel('a')")[1:], env=variables).returncode == 0
    assert_private("t")


@pytest.mark.slow
def test_the_copy_of_a_programs_output_is_private(script):
    with contextlib.closing(Terminal("run", "--live", "-o", "t", script(PROGRAM))) as live:
        live.wait_for_text("finished")
        live.type("q")
        assert live.wait_for_exit()[0] == 0
    assert_private("t", "output-*.log")


@pytest.mark.slow
def test_the_files_of_dask_workers_are_private_on_the_worker_and_in_the_trace(tmp_path):
    from distributed import Client, LocalCluster

    from support.dask_helpers import LOCAL

    options = LOCAL | {"dashboard_address": None, "local_directory": str(tmp_path / "worker")}
    with (
        LocalCluster(n_workers=1, **options) as cluster,
        Client(cluster) as client,
        kprof.record("t", client=client, auto=False),
    ):
        client.submit(kprof.fence, "f").result()
        assert_private(next(Path("worker").rglob("*.kpt")).parent)
    assert len(list(Path("t").glob("*.kpt"))) == 2
    assert_private("t")
