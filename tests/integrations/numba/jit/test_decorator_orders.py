"""A kprof decorator above `@cfunc`, and below any of numba's decorators."""

import ctypes

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

import kprof
from kprof.core.backend import engine
from support.helpers import c_engine_only, recorded
from support.numba_helpers import run_here
from support.spaces_helpers import unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("unoptimised")
ON_C = engine.NAME == "c"


@numba.njit
def apply(function, x):
    return function(x)


def square(x):
    return x * x


def annotated_cfunc(order, signature, function):
    annotate, compile = kprof.kernel("mine", flops=1), numba.cfunc(signature)
    return annotate(compile(function)) if order == "above" else compile(annotate(function))


@pytest.mark.parametrize("order", ["above", "below"])
def test_an_annotated_cfunc_is_a_cfunc_and_records_each_call_once(order):
    cfunc = annotated_cfunc(order, "f8(f8)", square)
    by_address = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(cfunc.address)
    by_name = numba.njit(lambda x: cfunc(x))
    assert (type(cfunc), cfunc.__name__) == (numba.core.ccallback.CFunc, "square")
    assert cfunc.native_name in cfunc.inspect_llvm()
    for auto in (False, True):
        with recorded(auto=auto) as result:
            assert (cfunc.ctypes(2), by_address(3), apply(cfunc, 4.0)) == (4, 9, 16)
            assert (by_name(5.0), cfunc(6)) == (25, 36)
        row = result.row("mine")
        assert (row["calls"], row["flops"]) == ((5, 5) if ON_C else (1, 1))
        assert (row["file"], row["line"]) == (__file__, square.__code__.co_firstlineno)
        assert (f"{__name__}.square" in result.calls) == (auto and not ON_C)


@c_engine_only
@pytest.mark.parametrize("order", ["above", "below"])
def test_a_c_library_calls_an_annotated_cfunc_through_its_address(order):
    def compare(a, b):
        return a[0] - b[0]

    pointer = numba.types.CPointer(numba.int32)
    cfunc = annotated_cfunc(order, numba.int32(pointer, pointer), compare)
    values = (ctypes.c_int32 * 2)(7, 3)
    with recorded() as result:
        ctypes.CDLL(None).qsort(values, ctypes.c_size_t(2), ctypes.c_size_t(4), cfunc.ctypes)
    assert (list(values), result.calls) == ([3, 7], {"mine": 1})


@c_engine_only
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cfunc_with_no_result_that_raises_ends_its_span_and_the_bare_one_records_nothing():
    @numba.cfunc("void(i8)")
    def check(n):
        if n:
            raise ValueError

    annotated = kprof.region("outer")(kprof.region("inner")(check))
    with recorded() as result:
        annotated.ctypes(1), annotated.ctypes(0), check.ctypes(0)
    assert (result.shape, result.codes) == ({"outer": {"inner": {}}}, [])
    assert result.calls == {"outer": 2, "inner": 2}


@c_engine_only
@pytest.mark.parametrize("options", [{}, {"inline": "always"}, {"forceobj": True}], ids=str)
def test_decorators_below_jit_time_each_call_once_however_it_ends(options):
    @numba.jit(**options)
    @kprof.region("outer")
    @kprof.kernel
    def invert(x):
        if x < 0:
            return 0.0
        return 1 / x

    caller = numba.jit(forceobj="forceobj" in options)(lambda x: invert(x))
    with recorded(auto=True) as result:
        assert (invert(-1), invert(2), caller(4)) == (0, 0.5, 0.25)
        with pytest.raises(ZeroDivisionError):
            invert(0)
    assert (result.calls, result.codes) == ({"outer": 4, "invert": 4, "<lambda>": 1}, [])
    assert result.shape["outer"] == {"invert": {}}


@c_engine_only
def test_a_jitclasss_members_can_be_decorated():
    @jitclass([("n", numba.int64)])
    class Counter:
        @kprof.region("make")
        def __init__(self):
            self.n = 0

        @property
        @kprof.kernel("peek")
        def next(self):
            return self.n + 1

        @kprof.kernel
        def bump(self):
            self.n = self.next

    with recorded(auto=True) as result:
        counter = Counter()
        counter.bump()
        assert counter.next == 2
    assert result.calls == {"make": 1, "Counter.bump": 1, "peek": 2}


@pytest.mark.parametrize("decorator", [numba.vectorize, numba.stencil])
def test_a_decorator_below_a_ufunc_or_stencil_says_to_swap_them(decorator):
    numba.core.entrypoints.init_all()  # which a stencil does not do before it reads its function
    with pytest.raises(numba.TypingError, match="Swap them"):
        decorator(kprof.kernel(lambda x: x))(np.ones(2))


def test_a_decorator_above_a_generator_times_each_resumption_once():
    @kprof.kernel("steps")
    @numba.njit
    def count(n):
        for i in range(n):  # noqa: UP028 (numba has no `yield from`)
            yield i

    with recorded(auto=True) as result:
        assert list(count(3)) == [0, 1, 2]
    assert result.calls == {"steps": 4, "count": 1}  # the second row is the call that creates it
    assert numba.njit(lambda: list(count(3)))() == [0, 1, 2]


@c_engine_only
def test_a_decorator_below_njit_keeps_defaults_and_the_cache(script):
    name = script("""
        import numba, kprof

        @numba.njit(cache=True)
        @kprof.kernel("mine")
        def f(x, step=2): return x + 1 + step
        print(f(1), len(f.stats.cache_hits))
    """)
    for expected in ("4 0\n", "4 1\n"):
        with recorded(auto=True) as result:
            assert run_here(name).stdout == expected
        assert result.calls == {"mine": 1}
