"""The native functions under the kernels of real Kokkos programs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kprof
from kprof.core import kokkos
from support import mpi_helpers
from support.helpers import SUPPORT, Result
from support.line_helpers import line_marked, needs_sampler, row_names

pytestmark = [pytest.mark.slow, needs_sampler]
mpirun = mpi_helpers.mpirun  # a fixture

HEADERS = "/usr/include/trilinos"

GATES = """
    import time
    from pennylane_lightning.lightning_kokkos_ops import StateVectorC128

    state = StateVectorC128(20)
    while time.process_time() < 0.8:
        state.Hadamard([3], False, [])  # Hadamard
    main_start, start = time.thread_time(), time.process_time()
    while time.process_time() < start + 1:
        state.RX([2], False, [0.1])  # RX
    print(time.thread_time() - main_start, time.process_time() - start)
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    if not (shutil.which("c++") and os.path.exists(f"{HEADERS}/Kokkos_Core.hpp")):
        pytest.skip("needs g++ and libtrilinos-kokkos-dev")
    path = tmp_path_factory.mktemp("kokkos") / "app"
    flags = ["-std=c++17", "-O2", "-w", "-I", HEADERS, "-o", path]
    source = SUPPORT / "kokkos_busy_app.cpp"
    subprocess.run(["c++", *flags, source, "-ltrilinos_kokkoscore"], check=True)
    return path


def assert_each_kernel_has_its_function(result):
    for name, kernel in {"physics::relax": "smooth", "physics::energy": "total"}.items():
        (function,) = (each for each in result["functions"] if each["name"].startswith(name))
        assert row_names(function) == [kernel]
        assert function["self_ns"] > result.row(kernel)["cpu_ns"] / 2


def test_kprof_run_gives_each_kernel_its_function(app, cli):
    done = cli("run", "-o", "t", "--", app)
    assert done.returncode == 0, done.stderr
    assert_each_kernel_has_its_function(Result("t"))


def test_a_child_of_a_python_recording_is_sampled(app):
    with kprof.record("t", lines=True):
        variables = kokkos.variables(os.environ, old=True)  # Debian's Kokkos is an old one
        subprocess.run([app], env=os.environ | variables, check=True)
    assert_each_kernel_has_its_function(Result("t"))


def test_every_rank_is_sampled(app, mpirun, cli):
    done = cli("run", "-o", "t", "--", *mpirun, "-n", "2", app)
    assert done.returncode == 0, done.stderr
    result = Result("t")
    assert_each_kernel_has_its_function(result)
    assert result.row("smooth")["cpu_ns"] > 0.45e9  # each rank uses 0.3 s


def test_openmp_workers_count_for_a_kernel_that_a_second_thread_launched():
    library = Path(kokkos.library())
    flags = ["-fopenmp", "-pthread", f"-Wl,-rpath,{library.parent}", "-o", "app"]
    subprocess.run(["cc", *flags, SUPPORT / "second_thread_app.c", library], check=True)
    variables = {"KPROF_OUTPUT": "t", "KPROF_LINES": "1"}
    subprocess.run(["./app"], env=os.environ | variables, check=True)
    result = Result("t")
    assert result.row("axpy")["cpu_ns"] > 0.6e9  # each of three threads uses 0.3 s
    assert result.row("join")["cpu_ns"] < 0.3e9


def test_openmp_workers_count_for_the_launching_kernel_and_line(script, cli):
    if not any(Path(folder, "pennylane_lightning").is_dir() for folder in sys.path):
        pytest.skip("needs `pip install --no-deps pennylane-lightning-kokkos`")
    settings = {"OMP_PROC_BIND": "false", "OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive"}
    done = cli("run", "-o", "t", script(GATES), env=settings)
    main_seconds, all_seconds = map(float, done.stdout.splitlines()[0].split())
    result = Result("t")
    line = line_marked(result, "RX")
    assert line["self_ns"] / 1e9 > (main_seconds + all_seconds) / 2  # more than the main thread's
    for gate in ("Hadamard", "RX"):
        assert f"applyNC{gate}" in row_names(line_marked(result, gate))[0]
