"""`kprof doctor`, which checks the libraries in a subprocess."""

import os
import re

import pytest

from kprof.core import kokkos
from kprof.core.backend import engine
from support import cuda_stub
from support.helpers import assert_one_line_error


def test_doctor_shows_the_engine_the_clock_the_threads_and_the_gpu(run_main):
    done = run_main("doctor", env={"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "3"})
    topics = {line[:17].strip(): line[17:] for line in done.stdout.splitlines()}
    assert topics["engine"].lower().startswith(engine.NAME)
    assert re.fullmatch(rf"{engine.clock_name()}, [1-9]\d* ns a reading", topics["clock"])
    assert topics["threading layer"] == "workqueue, 3 threads"
    assert not topics["GPU"].startswith("unknown")
    assert topics["GPU kernel"].startswith("not tried") == topics["GPU"].startswith("none")


def test_doctor_survives_a_library_that_crashes(script, run_main):
    script("import os; os._exit(9)", "site/numba.py")
    done = run_main("doctor", env={"PYTHONPATH": os.path.abspath("site")})
    assert done.returncode == 0
    assert "GPU              unknown: the check crashed (status 9)" in done.stdout


def test_doctor_prints_the_kokkos_library_or_says_why_there_is_none(run_main):
    done = run_main("doctor", "--kokkos-library")
    if kokkos.library():
        assert done.stdout == f"{kokkos.library()}\n"
    else:
        assert_one_line_error(done, "the Python engine cannot record Kokkos")
        assert "the Python engine cannot record Kokkos" in run_main("run", "--", "true").stderr


@pytest.mark.cuda
def test_doctor_runs_a_kernel_even_without_the_alias_that_numpy_2_5_removed(script, run_main):
    source = """
        import numpy
        from support import cuda_stub

        cuda_stub.install().run_kernels()
        import numba.np.arrayobj  # numba itself goes by NumPy's version, and not by the alias
        if vars(numpy).pop("row_stack", None):
            numpy.__all__.remove("row_stack")
    """
    script(source, "site/sitecustomize.py")
    path = os.pathsep.join([os.path.abspath("site"), cuda_stub.ENV["PYTHONPATH"]])
    done = run_main("doctor", env=cuda_stub.ENV | {"PYTHONPATH": path})
    assert re.search(r"^GPU kernel +compiled with numba.*, and ran correctly", done.stdout, re.M)
