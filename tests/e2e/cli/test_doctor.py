"""`kprof doctor`, which checks the libraries in a subprocess."""

import os
import re

from kprof.core import kokkos
from kprof.core.backend import engine
from support.helpers import assert_one_line_error


def test_doctor_shows_the_engine_the_clock_the_threads_and_the_gpu(run_main):
    done = run_main("doctor", env={"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_NUM_THREADS": "3"})
    topics = {line[:17].strip(): line[17:] for line in done.stdout.splitlines()}
    assert topics["engine"].lower().startswith(engine.NAME)
    assert re.fullmatch(rf"{engine.clock_name()}, [1-9]\d* ns a reading", topics["clock"])
    assert topics["threading layer"] == "workqueue, 3 threads"
    assert not topics["GPU"].startswith("unknown")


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
