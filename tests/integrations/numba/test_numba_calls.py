"""Calls from Python into numba functions are kernels, and compilation is timed separately."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.core import event as numba_events
from numba.core.registry import CPUDispatcher
from numba.experimental import jitclass

import kprof
from support.helpers import MS, Result, c_engine_only, kinds, next_line, recorded
from support.numba_helpers import run_here
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture(autouse=True)
def started_numba():
    """Keep numba's start-up out of whichever test runs first."""
    CPUDispatcher.targetdescr.target_context.refresh()


@pytest.fixture
def slow_compiler(clock):
    """Make each of numba's compiler passes take a millisecond, and all else take no time."""

    class Tick(numba_events.Listener):
        def on_start(self, event):
            clock.advance(1)

        def on_end(self, event):
            pass

    with numba_events.install_listener("numba:run_pass", Tick()):
        yield


def compilations(result):
    """Return the number of compilations of each function."""
    rows = [row for row in result["rows"] if row["kind"] == "compile"]
    return {row["name"].split(".<locals>.")[-1]: row["calls"] for row in rows}


def assert_all_time_is_compilation(result):
    compiling = sum(row["self_ns"] for row in result["rows"] if row["kind"] == "compile")
    assert compiling == result["wall_ns"] >= MS
    assert {row["total_ns"] for row in result["rows"] if row["kind"] != "compile"} == {0}


def test_two_types_give_two_compilations_six_runs_and_no_hidden_call(slow_compiler):
    line = next_line() + 1

    @numba.njit
    def bump(x):
        x[0] += np.sum(np.ones(1))  # numba compiles helpers of its own for these

    arrays = [np.zeros(1, np.float64), np.zeros(1, np.float32)]
    with recorded(auto=True) as result, kprof.region("all"):
        for array in arrays:
            for _ in range(3):
                bump(array)
    assert [array[0] for array in arrays] == [3, 3]
    assert (result.calls, compilations(result)) == ({"all": 1, "bump": 6}, {"bump": 2})
    row = result.row("bump")
    assert (row["kind"], row["space"], row["file"], row["line"]) == (
        "for",
        "Serial",
        __file__,
        line,
    )
    assert row["compile_ns"] == result.row("all")["compile_ns"] == result["wall_ns"]
    assert_all_time_is_compilation(result)
    assert result["meta"]["versions"]["numba"] == numba.__version__


def test_a_callee_is_compiled_once_under_its_caller_and_has_no_kernel_row(slow_compiler, received):
    @numba.njit
    def callee(x):
        return x + 1

    @numba.njit
    def caller(x):
        return callee(x) + callee(x)

    with recorded(auto=True) as result:
        assert caller(1) == 4
    assert (result.calls, compilations(result)) == ({"caller": 1}, {"caller": 1, "callee": 1})
    assert_all_time_is_compilation(result)
    assert kinds(received) == [
        *("BeginParallelFor", "BeginCompile", "BeginCompile"),
        *("EndCompile", "EndCompile", "EndParallelFor"),
    ]
    assert received == list(result.trace.events())


def test_eager_signatures_and_cfuncs_are_compilation_too(slow_compiler):
    with recorded(auto=True) as result:

        @numba.njit(["int64(int64)", "float64(float64)"])
        def eager(x):
            return x

        @numba.cfunc("int64(int64)")
        def callback(x):
            return x

        assert eager(x=2) == 2
    assert (result.calls, compilations(result)) == ({"eager": 1}, {"eager": 2, "callback": 1})
    assert_all_time_is_compilation(result)


def test_vectorize_and_its_methods(slow_compiler):
    x = np.arange(4.0)
    with recorded(auto=True) as result:

        @numba.vectorize
        def add(a, b):
            return a + b

        assert add(x, x).tolist() == add(x, x, out=x.copy()).tolist() == [0, 2, 4, 6]
        assert (add.reduce(x), add.accumulate(x)[-1], add.outer(x, x).shape) == (6, 6, (4, 4))
    assert result.calls == {"add": 2, "add.reduce": 1, "add.accumulate": 1, "add.outer": 1}
    assert [result.row(f"add.{m}")["kind"] for m in ("reduce", "accumulate")] == ["reduce", "scan"]
    assert (compilations(result), result.row("add")["file"]) == ({"add": 1}, __file__)
    assert_all_time_is_compilation(result)


@pytest.mark.parametrize("signatures", [[], [["void(float64[:], float64[:])"]]])
def test_guvectorize(signatures, slow_compiler):
    out = np.zeros(3)
    with recorded(auto=True) as result:

        @numba.guvectorize(*signatures, "(n)->(n)")
        def double(a, result):
            for i in range(len(a)):
                result[i] = 2 * a[i]

        double(np.ones(3), out), double(out.copy(), out)
    assert out.tolist() == [4, 4, 4]
    assert (result.calls, compilations(result)) == ({"double": 2}, {"double": 1})
    assert_all_time_is_compilation(result)


def test_a_parallel_function_runs_on_threads():
    @numba.njit(parallel=True)
    def total(x):
        return x.sum()

    with recorded(auto=True) as result:
        assert total(np.ones(100)) == 100
    assert (result.row("total")["space"], compilations(result)) == ("Threads", {"total": 1})


@c_engine_only
def test_parallel_ufuncs_stay_ufuncs_and_are_timed_whenever_they_were_built(script):
    name = script("""
        import numba, numpy as np, kprof

        @numba.vectorize(["float64(float64)"], target="parallel")
        def early(x): return x + 1

        with kprof.record("t"):
            @numba.guvectorize(["void(float64[:], float64[:])"], "(n)->()", target="parallel")
            def late(x, out): out[0] = x[0]

            print(late(early(np.ones((2, 2)))), type(early) is type(late) is np.ufunc)
        with kprof.register(print):
            early(1.0), late(np.ones(1))
    """)
    assert run_here(name).stdout == "[2. 2.] True\n"
    result = Result("t")
    assert (result.calls, compilations(result)) == ({"early": 1, "late": 1}, {"late": 1})
    assert (result.row("late")["line"], result.row("early")["space"]) == (7, "Threads")


@pytest.mark.parametrize("kind", ["UFunc", "GUFunc"])
def test_building_a_parallel_ufuncs_launcher_is_compilation(kind, clock, monkeypatch):
    from numba.np.ufunc import parallel

    builder = getattr(parallel, f"Parallel{kind}Builder")
    build = builder.build
    monkeypatch.setattr(builder, "build", lambda *args: (clock.advance(7), build(*args))[1])

    def same(x):
        return x

    def first(x, out):
        out[0] = x[0]

    with recorded(auto=True) as result:
        if kind == "UFunc":
            numba.vectorize(["f8(f8)"], target="parallel")(same)
        else:
            numba.guvectorize(["void(f8[:], f8[:])"], "(n)->()", target="parallel")(first)
    (row,) = result["rows"]
    assert (row["kind"], row["calls"], row["total_ns"]) == ("compile", 1, 7 * MS)


def test_a_jitclasss_members_are_named_for_what_the_user_wrote():
    @jitclass([("count", numba.int64)])
    class Counter:
        def __init__(self):
            self.count = 0

        def bump(self):
            self.count += 1

    with recorded(auto=True) as result:
        counter = Counter()
        counter.bump()
        assert counter.count == 1
    expected = {"Counter.__init__": 1, "Counter.bump": 1}
    assert result.calls == compilations(result) == expected


def test_loading_from_the_cache_is_not_run_time(script, run_main):
    name = script("""
        import numba
        @numba.njit(cache=True)
        def f(x): return x + 1
        print(f(1), sum(f.stats.cache_hits.values()))
    """)
    for path, expected in [("cold", "2 0\n"), ("warm", "2 1\n")]:
        with kprof.record(path):
            assert run_here(name).stdout == expected
    assert [Result(path).row("f", "compile")["cached"] for path in ("cold", "warm")] == [0, 1]
    assert Result("warm").row("f")["compile_ns"] == Result("warm").row("f", "compile")["total_ns"]
    assert "loaded from the cache" in run_main("report", "warm", "--full").stdout


@c_engine_only
def test_errors_keep_their_tracebacks():
    def frames_of_a_failure():
        with pytest.raises(numba.TypingError) as caught:
            numba.njit(lambda x: x.missing)(1)
        return [frame.name for frame in traceback.extract_tb(caught.tb)]

    with recorded(auto=True) as result:
        hooked = frames_of_a_failure()
    assert (hooked, result.codes) == (frames_of_a_failure(), [])


def test_an_exception_in_a_kernel_propagates_and_ends_its_span():
    with recorded(auto=True) as result, pytest.raises(ZeroDivisionError):
        numba.njit(lambda x: 1 // x)(0)
    assert (result.calls, result.codes) == ({"<lambda>": 1}, [])


def test_an_annotated_numba_function_counts_once_and_keeps_its_attributes():
    @kprof.kernel("mine")
    @numba.njit
    def f(x):
        return x + 1

    with recorded(auto=True) as result:
        assert f(1) == f.py_func(1) == 2
    assert (result.calls, len(f.signatures)) == ({"mine": 1}, 1)
    assert numba.njit(lambda x: f(x))(2) == 3


def test_record_undoes_its_hooks_when_the_last_one_ends(received):
    def methods():
        modules = [m for name, m in sys.modules.items() if name.startswith("numba.")]
        classes = {c for m in modules for c in vars(m).values() if isinstance(c, type)}
        return {(c, name): v for c in classes for name, v in vars(c).items() if callable(v)}

    f = numba.njit(lambda: 1)
    f()
    before = methods()
    with recorded(auto=True) as outer:
        with recorded(auto=True):
            assert "__call__" in vars(CPUDispatcher)
        f()
    assert outer.calls == {"<lambda>": 1}
    assert before.items() <= methods().items()
    assert "__call__" not in vars(CPUDispatcher)
    received.clear()
    f()
    assert received == []


def test_threads_that_wait_for_one_compilation_do_not_each_count_as_one():
    f, together = numba.njit(lambda x: x + 1), threading.Barrier(4)
    with recorded(auto=True) as result, ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: f(together.wait()), range(4))) == [1, 2, 3, 4]
    assert (result.calls, compilations(result)) == ({"<lambda>": 4}, {"<lambda>": 1})


def test_a_stencil_called_from_python(slow_compiler):
    @numba.stencil
    def smooth(a):
        return a[-1] + a[1]

    with recorded(auto=True) as result:
        assert smooth(np.ones(3)).tolist() == [0, 2, 0]
    assert (result.calls, compilations(result)) == ({"smooth": 1}, {"smooth": 1})
    assert_all_time_is_compilation(result)
