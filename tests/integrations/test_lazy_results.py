"""Spans that end before their work is done have no rate, and the report says why."""

import threading

import numpy as np
import pytest

import kprof
from kprof.integrations import lazy_results
from support.helpers import recorded

slow = pytest.mark.slow


def assert_launch_only(result, name, reason):
    row, found = result.row(name), result.advice["launch-only"]
    assert (row["launch_only"], row["gb_per_s"], row["gflop_per_s"]) == (True, None, None)
    assert (found["name"], found["data"]["reason"]) == (name, reason)
    assert (found["file"], found["line"]) == (row["file"], row["line"])


def assert_has_a_rate(result, name):
    assert result.row(name)["launch_only"] is None
    assert result.row(name)["gflop_per_s"] > 0
    assert "launch-only" not in result.advice


@pytest.mark.parametrize(
    "function",
    [np.sin, lambda x: x + 1, lambda x: {"parts": (None, [x + 1])}],
    ids=["ufunc", "function", "nested result"],
)
def test_a_kernel_that_only_builds_a_dask_graph_has_no_rate(function, run_main):
    import dask.array

    power = kprof.kernel("power", flops=100)(function)
    for trace in ("first", "second"):  # each recording gets the note
        with recorded(trace) as result:
            power(dask.array.ones(4))
        assert_launch_only(result, "power", "dask-graph")
    text = " ".join(run_main("report", "second").stdout.split())
    assert "launch time only: it ended before its work was done" in text
    assert "FLOP/s" not in text
    with recorded() as result:
        power(np.ones(4))
    assert_has_a_rate(result, "power")


def test_a_region_may_build_a_dask_graph():
    import dask.array

    with recorded() as result:
        kprof.region("plan")(lambda: dask.array.ones(4))()
    assert (result.row("plan")["launch_only"], result.advice) == (None, {})


def test_names_that_never_repeat_are_all_noted_but_not_all_remembered(monkeypatch):
    import dask.array

    monkeypatch.setattr(lazy_results, "MAX_NAMES", 2)
    with recorded() as result:
        for name in "abcde":
            kprof.kernel(name)(lambda: dask.array.ones(4))()
    assert all(result.row(name)["launch_only"] for name in "abcde")
    assert len(lazy_results._noted) <= 2


@slow
def test_the_entries_of_blocks_are_not_counted_for_every_name(monkeypatch):
    import jax  # noqa: F401

    from kprof.integrations.jax import _entries

    monkeypatch.setattr(lazy_results, "MAX_NAMES", 2)
    with recorded():
        for name in "abcde":
            with kprof.kernel(name, flops=100):
                pass
    assert 0 < len(_entries) <= 2


@pytest.fixture
def gated():
    """A jitted function whose work cannot finish until its `gate`, an Event, is set."""
    import jax

    gate, caller = threading.Event(), threading.get_ident()

    def wait(x):
        assert threading.get_ident() == caller or gate.wait(120)
        return x

    def launch():
        for _ in range(100):  # on busy cores, `heavy` can finish before `held` is called
            array = held(heavy(x))
            if gate.is_set() or not array.is_ready():
                return array
        raise AssertionError("JAX never left its work pending")

    # JAX runs a computation with a callback in the caller's thread, unless an input is pending.
    held = jax.jit(lambda x: jax.pure_callback(wait, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    heavy = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, a: jax.numpy.tanh(a @ a), x))
    x = jax.numpy.ones((400, 400))
    gate.set()
    held(heavy(x)).block_until_ready()
    gate.clear()
    yield launch, gate
    gate.set()
    kprof.fence()


def as_decorator(function):
    return kprof.kernel("step", flops=100)(function)()


def as_block(function):
    with kprof.kernel("step", flops=100):
        return function()


@slow
@pytest.mark.parametrize("run", [as_decorator, as_block])
def test_a_kernel_that_leaves_jax_computing_has_no_rate(run, gated):
    launch, gate = gated
    with recorded() as result:
        array = run(launch)
        assert not array.is_ready()
    assert_launch_only(result, "step", "jax-pending")
    gate.set()
    with recorded() as result:
        run(lambda: launch().block_until_ready())
    assert_has_a_rate(result, "step")


@slow
def test_work_that_was_pending_before_a_block_is_not_its_own(gated):
    launch, _ = gated
    with recorded() as result:
        array = launch()
        as_block(lambda: None)
        assert not array.is_ready()
    assert_has_a_rate(result, "step")


@slow
@pytest.mark.parametrize("run", [as_decorator, as_block])
def test_forced_fences_make_the_span_wait_for_jax(run, gated, monkeypatch):
    launch, gate = gated
    monkeypatch.setenv("KPROF_FENCE", "1")
    ready_at_end = []

    def listener(event):
        if type(event).__name__ == "EndParallelForEvent":
            ready_at_end.append(gate.is_set())

    with recorded() as result, kprof.register(listener):
        array = run(lambda: (launch(), threading.Timer(0.2, gate.set).start())[0])
    assert (ready_at_end, array.is_ready()) == ([True], True)
    assert_has_a_rate(result, "step")


@slow
def test_fence_waits_for_jax(gated):
    launch, gate = gated
    array = launch()
    threading.Timer(0.2, gate.set).start()
    kprof.fence()
    assert array.is_ready()


@slow
@pytest.mark.parametrize("run", [as_decorator, as_block])
def test_a_kernel_that_jax_only_traces_has_no_rate(run):
    import jax

    with recorded() as result:
        assert jax.jit(lambda x: run(lambda: x * 2))(3.0) == 6
    assert_launch_only(result, "step", "jax-traced")


@slow
def test_kprof_does_not_start_jax(script, python):
    source = """
        import jax, kprof
        with kprof.record(), kprof.kernel("numpy", flops=1):
            kprof.fence()
        print(jax._src.xla_bridge.backends_are_initialized())
    """
    assert python(script(source)).stdout == "False\n"
