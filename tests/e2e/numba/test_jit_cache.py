"""Annotations in compiled code that another process loads, and the switch KPROF_JIT=0."""

import pytest

from support.helpers import Result, c_engine_only, recorded
from support.numba_helpers import NO_SPINNING, QUICK, run_here
from support.spaces_helpers import unoptimised  # noqa: F401

CACHED = """
    import numba, kprof, sys

    @kprof.kernel("decorated")
    @numba.njit(cache=True)
    def decorated(x):
        return x + 1

    @numba.njit(cache=True)
    def f(x):
        kprof.push_region("pushed")
        with kprof.region("block"):
            x = decorated(x)
        kprof.pop_region()
        return x

    for extra in sys.argv[1:]:
        kprof.mark(extra)  # makes label ids differ from those in the process that compiled
    print(f(1), decorated(1), *(sum(g.stats.cache_hits.values()) for g in (f, decorated)))
"""


INSIDE = {"pushed": {"block": {"decorated": {}}}}


@c_engine_only
def test_the_cache_serves_any_recording_or_engine_but_kprof_jit_0_has_separate_entries(
    script, python, cli
):
    name = script(CACHED)
    misses, hits = "2 2 0 0\n", "2 2 1 1\n"

    def without_recording():
        done = python("-Werror", name, env=NO_SPINNING)
        assert done.stderr == ""
        return done.stdout

    def record(trace, *args, **env):
        done = cli("run", "-o", trace, name, *args, env=NO_SPINNING | env)
        return done.stdout, Result(trace).shape

    without_annotations = {"f": {}, "decorated": {}}
    assert record("off, cold", KPROF_JIT="0") == (misses, without_annotations)
    assert without_recording() == misses
    assert record("off, warm", KPROF_JIT="0") == (hits, without_annotations)
    assert record("on, warm", "a", "b", KPROF_JIT="1") == (hits, {"f": INSIDE, "decorated": {}})
    assert without_recording() == hits
    assert record("python engine", KPROF_ENGINE="python") == (hits, without_annotations)


@c_engine_only
def test_code_that_is_cached_during_a_recording_records_its_annotations(script):
    name = script(CACHED)
    for expected in ("2 2 0 0\n", "2 2 1 1\n"):
        with recorded(auto=True) as result:
            assert run_here(name).stdout == expected
        assert result.shape["f"] == INSIDE


def test_the_python_engine_says_once_that_compiled_annotations_do_nothing(script, python):
    done = python(script(CACHED), env=QUICK | {"KPROF_ENGINE": "python"})
    assert (done.stdout, done.stderr.count("do nothing on the Python engine")) == ("2 2 0 0\n", 1)


@pytest.mark.usefixtures("unoptimised")
def test_kprof_jit_0_removes_annotations_from_the_code_so_loops_fuse_again(script, python):
    name = script("""
        import numba, numpy as np, kprof

        @numba.njit(parallel=True)
        def split(a):
            with kprof.region("first"):
                b = a + 1
            kprof.mark("between")
            return b * 2

        @numba.njit(parallel=True)
        def together(a):
            with kprof.region("both"):
                b = a + 1
                c = b * 2
            return c

        for f in (split, together):
            assert f(np.ones(4)).tolist() == [4] * 4
            (result,) = f.overloads.values()
            loops = str(result.type_annotation).count("[LoopNest")
            print(loops, "kprof_v1" in result.library.get_llvm_str())
    """)
    assert run_here(name).stdout == "2 True\n1 True\n"
    assert python(name, env=QUICK | {"KPROF_JIT": "0"}).stdout == "1 False\n1 False\n"


HELPERS = """
    import numba
    {kprof}import kprof

    {kprof}@kprof.kernel
    @numba.njit
    def above(x): return x + 1

    @numba.njit
    def inside(x):
        {kprof}kprof.mark("m")
        return x * 2
"""
CALLERS = """
    import sys
    if sys.argv[1] == "uninstalled":
        sys.modules["kprof"] = None
    import numba
    from helpers import above, inside

    @numba.njit(cache=True)
    def f(x): return above(inside(x))

    @numba.njit(cache=True)
    def in_object_mode(x):
        with numba.objmode(y="int64"):
            y = above(x)
        return y

    @numba.njit(cache=True)
    def outer(x): return f(x) + 1

    functions = [globals()[name] for name in sys.argv[2:]]
    print([(function(2), len(function.stats.cache_hits)) for function in functions])
"""


def test_a_cached_caller_runs_after_its_callees_annotations_and_kprof_are_removed(script, python):
    name = script(CALLERS)
    script(HELPERS.format(kprof=""), "helpers.py")
    assert python(name, "", "f", "in_object_mode", env=NO_SPINNING).stdout == "[(5, 0), (3, 0)]\n"
    script(HELPERS.format(kprof="# "), "helpers.py")
    # `outer` gets kprof's calls from the cached code of `f`, in a process that has no kprof.
    done = python(name, "uninstalled", "f", "in_object_mode", "outer", env=NO_SPINNING)
    assert done.stdout == "[(5, 1), (3, 1), (6, 0)]\n"
    assert python(name, "uninstalled", "outer", env=NO_SPINNING).stdout == "[(6, 1)]\n"


def test_a_module_compiled_ahead_of_time_needs_no_kprof(script, python):
    name = script("""
        import kprof
        from numba.pycc import CC
        module = CC("ahead")
        module.use_nrt = False  # less C to compile

        @module.export("f", "int64(int64)")
        def f(x):
            with kprof.region("r"):
                return x + 1

        module.compile()
    """)
    assert python(name, env=QUICK | {"CFLAGS": "-O0 -g0"}).returncode == 0
    assert python("-c", "import ahead; print(ahead.f(1))").stdout == "2\n"
