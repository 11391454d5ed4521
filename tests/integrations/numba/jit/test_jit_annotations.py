"""Annotations inside @njit. Those in parallel loops and cached code are tested in e2e/numba/."""

import asyncio
import ctypes
import pickle
import threading

import numba
import numpy as np
import pytest
from numba import njit

import kprof
from kprof import events as ev
from kprof import region
from kprof.core.backend import engine
from support.helpers import c_engine_only, kinds, next_line, recorded
from support.spaces_helpers import optimised_on_one_engine, unoptimised  # noqa: F401

pytestmark = pytest.mark.usefixtures("optimised_on_one_engine")
NAME = "from a global"
READY_MADE = kprof.kernel("ready made", kind="scan", flops=3)


def as_text(events):
    return [(type(event).__name__, getattr(event, "name", None)) for event in events]


@njit
def callee(x):
    with kprof.kernel("callee", kind="reduce", bytes=8 * x, flops=2.0):
        return x + 1


@njit(inline="always")
def inlined(x):
    with region("inlined"):
        return x * 2


@kprof.region("doubled")
@njit
def doubled(x):
    return 2 * x


def nested(n):
    total = 0
    with kprof.region("outer"):
        kprof.push_region(NAME)
        with region(name="求解 \ud800"), READY_MADE:
            total += callee(n) + inlined(n)
            kprof.mark("m")
        kprof.pop_region()
    return total


def loop_exits(n):
    total = 0
    for i in range(10):
        with kprof.region("step"):
            if i == 1:
                continue
            with kprof.region("inner"):
                if i == n:
                    break
                if i == 7:
                    return -total
                total += i
            kprof.mark("end of step")
    kprof.mark("after")
    return total


def while_exits(n):
    with kprof.region("all"):
        while True:
            with kprof.region("turn"):
                n -= 1
                if n < 2:
                    break
        if n == 1:
            return 1
    return 0


def raises(n):
    with kprof.region("outer"):
        with kprof.region("inner"):
            if n > 3:
                raise ValueError("too large")
        return 10 // n


def catches(n):
    try:
        with kprof.region("tried"):
            n = 10 // n
    except Exception:
        return -1
    with kprof.region("holds a try"):
        try:
            n = 1 // (n - 1)
        except Exception:
            n = -2
    return n


def with_a_closure(n):
    def double(x):
        with kprof.region("closure"):
            return 2 * x

    return double(n) + double(1)


def runtime_names(n):
    for name in ["plain", "é", "求", "🚀"]:
        with kprof.region(f"{name} {n}"):
            kprof.mark(name)
    return n


def beside_numbas_own_blocks(n):
    with kprof.region("outside"):
        with numba.objmode(m="int64"):
            kprof.mark("in object mode")
            with kprof.region("block in object mode"):
                m = doubled(n)
        kprof.mark("back")
    return m


@njit
def divide(n):
    return 10 // n


def continues_after_catching(n):
    try:
        with kprof.region("outer"), kprof.region("inner"):
            n = divide(n)
    except Exception:
        kprof.mark("caught")
    with kprof.region("next"):
        return n


def name_from_a_closure(n):
    name = "first"

    def rename():
        nonlocal name
        name = "second"

    rename()
    kprof.mark(name)
    return n


def raises_in_object_mode(n):
    with numba.objmode(m="int64"), kprof.region("parse"):
        m = 10 // n
    return m + 1


@njit
def apply(function, x):
    return function(x)


def holds_an_annotated_function(n):
    held = doubled
    if held is not None:
        n = held(n)
    return apply(held, n)


@kprof.region("jitable")
@numba.extending.register_jitable
def jitable(x):
    return x + 1


def calls_a_jitable(n):
    return jitable(n)


# Each of these must behave the same when it is compiled as when Python runs it.
PROGRAMS = [
    continues_after_catching,
    name_from_a_closure,
    raises_in_object_mode,
    holds_an_annotated_function,
    calls_a_jitable,
    nested,
    loop_exits,
    while_exits,
    raises,
    catches,
    with_a_closure,
    runtime_names,
    beside_numbas_own_blocks,
]


def outcome(function, argument):
    """Call a function. Return its result or the type of its error, and the events it caused."""
    events = []
    with kprof.register(events.append):
        try:
            value = function(argument)
        except (ValueError, ZeroDivisionError) as error:
            value = type(error)
    return value, as_text(events)


@pytest.mark.parametrize("function", PROGRAMS)
def test_compiled_code_gives_pythons_results_and_on_the_c_engine_its_events(function, capsys):
    compiled = njit(function)
    for argument in (0, 3, 9, 10):
        expected, actual = outcome(function, argument), outcome(compiled, argument)
        assert actual[0] == expected[0]
        if engine.NAME == "c":
            assert actual[1] == expected[1] != []


@c_engine_only
def test_rows_have_their_source_location_kind_and_declared_work():
    with recorded(auto=True) as result:
        assert njit(nested)(4) == 13
    inside = {"求解 \ud800": {"ready made": {"callee": {}, "inlined": {}}}}
    assert result.shape == {f"{__name__}.nested": {"outer": {NAME: inside}}}
    row = result.row("callee")
    assert (row["kind"], row["space"], row["bytes"], row["flops"]) == ("reduce", "Serial", 32, 2)
    assert (row["file"], row["line"]) == (__file__, callee.py_func.__code__.co_firstlineno + 2)
    assert (result.row("ready made")["flops"], result.codes) == (3, [])


@c_engine_only
def test_compiled_code_calls_libkprof_and_not_python():
    function = njit(nogil=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(loop_exits)
    function.compile("int64(int64)")
    code = function.inspect_llvm(function.signatures[0])
    assert "@kprof_v1_begin(" in code
    assert "@Py" not in code


@c_engine_only
@pytest.mark.parametrize("auto", [True, False])
def test_an_exception_closes_blocks_and_pushed_regions_in_every_caller(auto):
    @njit
    def fails(n):
        kprof.push_region("pushed")
        with kprof.kernel("kernel"):
            n = 1 // n
        kprof.pop_region()

    @njit
    def calls(n):
        with kprof.region("caller"):
            fails(n)

    calls(1)
    with recorded(auto=auto) as result:
        with pytest.raises(ZeroDivisionError):
            calls(0)
        kprof.fence("next")
    shape = result.shape["calls"] if auto else {"caller": result.shape["caller"]}
    assert shape == {"caller": {"pushed": {"kernel": {}}}}
    assert ("next" in result.shape, set(result.calls.values()), result.codes) == (True, {1}, [])


@c_engine_only
def test_pushes_and_pops_pair_between_python_and_compiled_code_and_extra_pops_are_reported():
    push = njit(lambda: kprof.push_region("native"))
    line = next_line()
    pop = njit(lambda: kprof.pop_region())
    push()
    with recorded() as result:
        pop()  # pairs with the push before the recording
        push(), kprof.pop_region()
        kprof.push_region("python"), pop()
        pop()
    assert result.calls == {"native": 1, "python": 1}
    assert (result.codes, result["findings"][0]["data"]["line"]) == (["unbalanced"], line)


@c_engine_only
def test_nogil_threads_each_get_a_track_and_lose_nothing():
    @njit(nogil=True)
    def spin(n):
        for _ in range(n):
            with kprof.kernel("k"):
                pass

    spin(0)
    with recorded() as result:
        threads = [threading.Thread(target=spin, args=[20_000]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (result.calls, result.row("k")["threads"]) == ({"k": 80_000}, 4)
    assert len({event.event_id for event in result.trace.events()}) == 80_000


@c_engine_only
def test_compiled_code_in_a_task_nests_on_that_tasks_track():
    async def task(name):
        with kprof.region(name):
            await asyncio.sleep(0)
            callee(1)

    async def main():
        await asyncio.gather(task("a"), task("b"))

    callee(1)
    with recorded(auto=True) as result:
        asyncio.run(main())
    inside = {f"{__name__}.callee": {"callee": {}}}
    assert result.shape == {"a": inside, "b": inside}


@c_engine_only
def test_listeners_get_native_events_at_the_next_python_event_or_at_unregistration():
    callee(1)
    events = []
    with recorded() as result, kprof.register(events.append):
        callee(1)
        assert events == []
        kprof.mark("python")
        assert kinds(events) == ["BeginParallelReduce", "EndParallelReduce", "Profile"]
        callee(1)
    assert events == list(result.trace.events())
    assert [e.time_ns for e in events] == [e.time_ns for e in result.trace.events()]
    assert len(events) == 5


@c_engine_only
def test_a_full_listener_queue_drops_whole_spans_with_a_notice_and_the_trace_is_complete(capsys):
    @njit
    def flood(n):
        with kprof.region("all"):
            for _ in range(n):
                with kprof.region("r"):
                    pass

    flood(0)
    counts = dict.fromkeys([ev.PushRegionEvent, ev.PopRegionEvent], 0)

    def count(event):
        counts[type(event)] += 1

    with recorded() as result, kprof.register(count):
        flood(200_000)
    delivered = counts[ev.PushRegionEvent]
    assert 100_000 < delivered == counts[ev.PopRegionEvent] < 200_000
    assert f"listeners missed {2 * (200_001 - delivered):,} events" in capsys.readouterr().err
    assert (result.calls["r"], result["complete"]) == (200_000, True)


@c_engine_only
def test_native_events_that_a_listener_causes_are_not_delivered(received):
    callee(1)
    kprof.mark("flush")
    received.clear()
    with kprof.register(lambda event: callee(1)):
        kprof.mark("cause")
    assert received == [ev.ProfileEvent("cause")]


@c_engine_only
def test_pause_silences_compiled_code(received):
    kprof.pause()
    with recorded() as result:
        njit(nested)(1)
    assert (result["rows"], received) == ([], [])


@kprof.kernel("scaled", bytes=16)
@njit
def scaled(x, factor=2):
    return x * factor


@kprof.region
@njit
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@pytest.mark.parametrize("auto", [True, False])
def test_a_decorator_above_njit_records_once_from_python_and_from_compiled_code(auto):
    caller = njit(lambda x: scaled(x) + scaled(x, factor=3))
    applier = njit(lambda function, x: function(x))
    with recorded(auto=auto) as result:
        assert (scaled(1), caller(1), applier(scaled, 1), factorial(4)) == (2, 5, 2, 24)
    on_c = engine.NAME == "c"
    calls = {name: count for name, count in result.calls.items() if "<lambda>" not in name}
    assert calls == {"scaled": 4 if on_c else 1, f"{__name__}.factorial": 4 if on_c else 1}
    assert result.row("scaled")["bytes"] == 16 * calls["scaled"]
    assert (scaled.py_func(2), scaled.signatures[0][0]) == (4, numba.int64)


@pytest.mark.filterwarnings("ignore::numba.NumbaExperimentalFeatureWarning")
def test_an_annotated_function_is_still_a_first_class_value():
    declared = "float64(float64)"
    half = kprof.region("half")(njit(declared)(lambda x: x / 2))
    twice = kprof.region("twice")(njit(declared)(lambda x: x * 2))
    kind = numba.types.FunctionType(numba.float64(numba.float64))

    @njit
    def each(functions, x):
        for function in functions:
            x = function(x)
        return x

    with recorded() as result:
        assert each((half, twice, twice), 1.0) == 2
        assert njit(lambda flag: (half if flag else twice)(1.0))(True) == 0.5
        assert njit(numba.float64(kind))(lambda function: function(1.0))(twice) == 2
        assert njit(lambda function: function(1, factor=5) + function(1))(scaled) == 7
    on_c = engine.NAME == "c"
    assert result.calls == ({"half": 2, "twice": 3, "scaled": 2} if on_c else {})
    assert numba.extending.is_jitted(half)
    assert pickle.loads(pickle.dumps(half))(4.0) == 2


def test_an_overload_of_an_annotated_function_is_still_used():
    annotated = kprof.region(lambda x: "python")
    numba.extending.overload(annotated)(lambda x: lambda x: "compiled")
    assert njit(lambda: annotated(1))() == "compiled"


def unnamed():
    with kprof.region():
        pass


def number_for_a_name():
    with kprof.region(3):
        pass


def kind_from_a_variable(kind="for"):
    with kprof.kernel("k", kind=kind):
        pass


def waits():
    with kprof.waiting("w"):
        pass


def section():
    with kprof.Section("s"):
        pass


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (unnamed, "needs a name"),
        (number_for_a_name, "needs a str for a name, not int64"),
        (kind_from_a_variable, "write kind as a constant"),
        (section, "write `with kprof.region"),
        (lambda: kprof.Section("s").start(), "write `with kprof.region"),
        (lambda: kprof.region("r"), "use it only as `with kprof.region"),
        (lambda: kprof.fence(), "call it from Python"),
        (lambda: kprof.pause(), "objmode"),
        (lambda: kprof.mark(), r"kprof.mark\(\): missing"),
        (lambda: kprof.mark(*("a",)), "write its arguments out"),
        (waits, "put it around the call, in Python"),
        (kprof.kernel(lambda: (yield)), "put @kprof.region or @kprof.kernel first"),
    ],
)
def test_what_cannot_be_compiled_says_what_to_write(function, advice):
    with pytest.raises(numba.TypingError, match=advice):
        njit(function)()


def test_a_kernel_that_was_made_while_jax_is_loaded_is_still_a_named_block(monkeypatch):
    class CheckedKernel(kprof.Annotation):  # as kprof/integrations/jax.py declares
        pass

    monkeypatch.setattr("kprof.core.annotations.declaring_class", CheckedKernel)
    block = kprof.kernel("copy", bytes=8)
    assert type(block) is CheckedKernel

    @njit
    def enters():
        with block:
            return 1

    assert enters() == 1


def test_a_function_without_kprof_keeps_numbas_own_errors_for_with():
    def opens():
        with open("f"):
            pass

    with pytest.raises(numba.core.errors.CompilerError, match="Unsupported context manager"):
        njit(opens)()


@c_engine_only
def test_vectorized_functions_and_generators_may_hold_annotations():
    @numba.vectorize
    def each(x):
        with kprof.region("element"):
            return x + 1

    @njit
    def generate(n):
        for i in range(n):
            with kprof.region("make"):
                item = i * i
            yield item

    with recorded() as result:
        assert each(np.arange(3)).tolist() == [1, 2, 3]
        assert list(generate(4)) == [0, 1, 4, 9]
    assert (result.calls, result.codes) == ({"element": 3, "make": 4}, [])


@c_engine_only
def test_two_regions_inside_njit_have_their_exact_times(clock):
    set_time = ctypes.CDLL(engine.__file__).kprof_set_time
    set_time.argtypes, set_time.restype = [ctypes.c_int64], None

    @njit
    def phases(now):
        for _ in range(10):
            with kprof.region("one"):
                now += 1000
                set_time(now)
            with kprof.region("three"):
                now += 3000
                set_time(now)

    phases(0)
    set_time(0)
    with recorded(auto=True) as result:
        phases(0)
    totals = [result.row(name)["total_ns"] for name in ("one", "three", "phases")]
    assert totals == [10_000, 30_000, 40_000]
