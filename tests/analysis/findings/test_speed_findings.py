"""Each finding about speed: when it must appear, and when it must not."""

import numba
import pytest

import kprof
from kprof.analysis.findings.speed import advise
from kprof.core import sinks
from kprof.core.backend import engine
from kprof.tracefile import layout
from support.helpers import MS, recorded

COSTS = {"block": 1000, "call": 100, "hook": 10, "native": 1}


@pytest.fixture
def known_costs(monkeypatch, clock):
    """Use COSTS as the measured cost of spans, which the fake clock would leave unknown."""
    monkeypatch.setattr(sinks, "_span_ns", COSTS)
    monkeypatch.setattr(engine, "clock_name", lambda: "as if real")


def repeat(annotation, count, clock, ns):
    """Enter `annotation` `count` times, for `ns` nanoseconds each."""
    for _ in range(count):
        with annotation:
            clock.advance(ns=ns)


def compilation(name):
    return kprof.Annotation(layout.COMPILE, name)


def test_overhead_is_the_sum_of_each_spans_cost_by_origin(known_costs, clock):
    decorated = kprof.kernel("decorated")(lambda: None)
    with recorded() as result:
        repeat(kprof.region("block"), 3, clock, 0)
        decorated()
        decorated()
        kprof.mark("half a span")
        engine.emit_native_spans(7)
    # The Python engine's decorator is a with block, and it has no native spans.
    call, native = (100, 7) if engine.NAME == "c" else (1000, 0)
    assert [result.row(name)["overhead_ns"] for name in ("block", "decorated")] == [3000, 2 * call]
    assert result["overhead_ns"] == 3000 + 2 * call + 500 + native


def test_overhead_is_unknown_with_a_fake_clock(clock):
    with recorded() as result:
        kprof.fence("f")
    assert result["overhead_ns"] is result.row("f")["overhead_ns"] is None


@pytest.mark.parametrize(
    ("count", "ns", "is_reported"), [(2000, 10_000, True), (2000, 30_000, False), (500, 10, False)]
)
def test_high_overhead(count, ns, is_reported, known_costs, clock):
    with recorded() as result:
        repeat(kprof.region("hot"), count, clock, ns)
    assert ("high-overhead" in result.advice) == is_reported
    if is_reported:
        assert "about 2.00 ms, compared with 20.0 ms" in result.advice["high-overhead"]["message"]
        assert result.advice["high-overhead"]["name"] == "hot"


@pytest.mark.parametrize(
    ("annotation", "count", "ns", "is_reported"),
    [
        (kprof.kernel, 1000, 2000, True),
        (kprof.kernel, 1000, 20_000, False),
        (kprof.kernel, 100, 2000, False),
        (kprof.region, 1000, 2000, False),
    ],
)
def test_tiny_kernels(annotation, count, ns, is_reported, clock):
    with recorded() as result:
        repeat(annotation("k"), count, clock, ns)
    assert list(result.advice) == (["tiny-kernels"] if is_reported else [])


@pytest.mark.parametrize(
    ("compile_ms", "run_ms", "flags", "is_reported"),
    [
        (500, 500, 0, True),
        (500, 5000, 0, False),
        (50, 1, 0, False),
        (500, 500, layout.END_CACHED, False),
    ],
)
def test_compile_heavy(compile_ms, run_ms, flags, is_reported, clock):
    with recorded() as result, kprof.kernel("f"):
        span = compilation("f")
        span.__enter__()
        clock.advance(compile_ms)
        span._exit_with_flags(flags)
        clock.advance(run_ms)
    assert list(result.advice) == (["compile-heavy"] if is_reported else [])
    assert ("cache=True" in str(result.trace.summary())) == is_reported


def test_a_compilation_that_never_ended_is_heavy_too(clock):
    with recorded() as result:
        span = compilation("f")
        span.__enter__()
        clock.advance(500)
    span._exit_with_flags(0)
    assert result.advice["compile-heavy"]["data"]["compile_ns"] == 500 * MS


@pytest.mark.parametrize("types", [2, 3])
def test_recompiled(types):
    function = numba.njit(lambda x: x)
    with recorded(auto=True) as result:
        for value in (1, 1.0, 1j)[:types]:
            function(value)
            function(value)
    assert ("recompiled" in result.advice) == (types == 3)


def test_compiling_once_in_each_process_is_not_recompiling(clock):
    with recorded() as result:
        repeat(compilation("f"), 4, clock, MS)
    assert [finding["code"] for finding in advise(result.data, {})] == ["recompiled"]
    result.row("f", "compile")["per_process_ns"] = [MS] * 4
    result["meta"]["processes"] *= 4
    assert advise(result.data, {}) == []


def test_overhead_that_is_spread_over_many_names_blames_none(known_costs, clock):
    with recorded() as result:
        for number in range(50):
            repeat(kprof.region(f"step {number}"), 100, clock, 10)
    message = result.advice["high-overhead"]["message"]
    assert "No single name" in message and "step" not in message
