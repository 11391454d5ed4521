"""Unmodified numba programs under `kprof run`."""

from pathlib import Path

from numba.core.registry import CPUDispatcher

from kprof.integrations.patches import Patches
from support.helpers import REPOSITORY, Result, c_engine_only
from support.numba_helpers import QUICK, run_here


def test_numba_is_hooked_when_the_program_imports_it_and_not_with_no_auto(script, cli):
    name = script("""
        import importlib.util, sys
        print("numba" in sys.modules, importlib.util.find_spec("numba").loader.is_package("numba"))
        import numba
        print(type(numba.__loader__).__name__, numba.__spec__.loader is numba.__loader__)
        numba.njit(lambda: 1)()
    """)
    assert cli("run", "-o", "auto", name, env=QUICK).stdout == "False True\nSourceFileLoader True\n"
    cli("run", "-o", "manual", "--no-auto", name, env=QUICK)
    assert (Result("auto").calls, Result("manual")["rows"]) == ({"<lambda>": 1}, [])


def test_an_unsupported_numba_causes_a_notice_and_the_program_still_runs(script, cli, capsys):
    script("VALUE = 1", "app/numba.py")
    done = cli("run", script("import numba; print(numba.VALUE)", "app/main.py"))
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert "cannot instrument numba" in done.stderr

    Patches().wrap(CPUDispatcher, "renamed", lambda method: method)
    assert "has no renamed" in capsys.readouterr().err


def test_the_example_gives_the_same_answer_under_kprof(cli):
    """LLVM's optimisations stay on, since kprof must not change the results of optimised code."""
    args = [REPOSITORY / "examples/heat.py", "--size", "40", "--steps", "2"]
    plain, profiled = run_here(*args), cli("run", "-o", "t", *args)
    assert profiled.stdout == plain.stdout != ""
    assert Result("t").shape["time steps"] == {
        "solve": {"apply_operator": {}, "axpy": {}, "dot": {}},
        "roughness": {},
    }


def test_a_first_call_imports_nothing_outside_its_compilation(script, cli):
    name = script("""
        import sys, numba, numpy, kprof
        counts = []
        count_modules = lambda event: counts.append(len(sys.modules))
        callbacks = kprof.EventSet(begin_parallel_for=count_modules, begin_compile=count_modules)
        kprof.register(callbacks)
        numba.njit(lambda x: 1)(numpy.ones(1))
        print(counts[1] - counts[0])
    """)
    assert cli("run", name, env=QUICK).stdout == "0\n"


@c_engine_only
def test_cached_code_has_its_allocations_recorded_with_numbas_checking_allocator(script, python):
    name = script("""
        import numba, numpy as np

        @numba.njit(cache=True, nogil=True)
        def make(size):
            return np.empty(size, np.uint8)

        make(50_000)
        kept = make(60_000)
        open("seen", "w").write(f"{kept[0]} {len(make.stats.cache_hits)}")
    """)
    debug = QUICK | {"NUMBA_DEBUG_NRT": "1"}  # this allocator fills new arrays with 203
    python(name, env=debug)
    assert Path("seen").read_text() == "203 0"
    done = python("-m", "kprof", "run", "--memory", "-o", "t", name, env=debug)
    assert (done.returncode, Path("seen").read_text()) == (0, "203 1")
    assert Result("t").row("make")["allocated_bytes"] == 110_000
