"""Each finding about memory: when it must appear, and when it must not."""

import collections

import numpy as np
import pytest

import kprof
from kprof.core import sinks
from kprof.core.backend import engine
from kprof.tracefile import layout
from support.helpers import MS, c_engine_only, next_line, recorded

MB = 10**6


def block(size=MB):
    return np.empty(size, np.uint8)


def run_steps(clock, count, step, ms=1):
    """Call `step` `count` times, each in a region "step" that lasts `ms` milliseconds."""
    for _ in range(count):
        with kprof.region("step"):
            step()
            clock.advance(ms)


@c_engine_only
def test_churn_says_what_it_costs_where_it_is_and_what_to_try(clock):
    with recorded(memory=True) as result:
        line = next_line()
        run_steps(clock, 850, lambda: np.empty(MB, np.uint8))
    (finding,) = result["findings"]
    assert (finding["code"], finding["name"]) == ("allocation-churn", "step")
    assert finding["data"] == {
        "space": "Host",
        "allocated_bytes": 850 * MB,
        "peak_bytes": MB,
        "allocations": 850,
        "site": f"test_memory_findings.py:{line}",
    }
    for words in (
        "peaked at 1.00 MB",
        f':{line} in "step"',
        "850 MB in 850 ms of self time",
        "before the loop",
    ):
        assert words in finding["message"]


@c_engine_only
@pytest.mark.parametrize(
    ("count", "size", "ms"),
    [(1000, 1000, 0), (20, 50 * MB, 1), (200, MB, 1000)],
    ids=["few bytes", "few blocks", "slowly"],
)
def test_churn_is_not_reported_when_it_cannot_matter(clock, count, size, ms):
    with recorded(memory=True) as result:
        run_steps(clock, count, lambda: block(size), ms)
    assert (result["memory"][0]["allocations"], result["findings"]) == (count, [])


@c_engine_only
def test_memory_that_was_all_needed_at_once_is_neither_churn_nor_a_leak(clock):
    kept = []
    with recorded(memory=True) as result:
        run_steps(clock, 200, lambda: kept.append(block()))
        kept.clear()
    assert (result["memory"][0]["peak_bytes"], result["findings"]) == (200 * MB, [])


@c_engine_only
def test_a_leak_says_what_it_holds_where_it_is_and_what_to_try(clock):
    kept = []
    with recorded(memory=True) as result:
        run_steps(clock, 30, lambda: kept.append(kprof.label(block(), "history")[:1]))
    (finding,) = result["findings"]
    assert (finding["code"], finding["name"]) == ("leak", "step")
    assert finding["data"] == {
        "space": "Host",
        "site": "history",
        "bytes": 30 * MB,
        "blocks": 30,
        "growing_ns": 29 * MS,
    }
    assert "30.0 MB" in finding["message"] and "keep a copy" in finding["message"]


@c_engine_only
@pytest.mark.parametrize(
    ("before_ms", "after_ms", "codes"),
    [(0, 500, []), (0, 10, []), (5000, 0, []), (1500, 2, ["leak"])],
    ids=["a set-up", "a set-up that outlasts the work", "a last stage", "a leak after imports"],
)
def test_a_leak_grows_for_much_of_the_run_and_up_to_its_end(clock, before_ms, after_ms, codes):
    kept = []
    with recorded(memory=True) as result:
        clock.advance(before_ms)
        run_steps(clock, 30, lambda: kept.append(block()))
        clock.advance(after_ms)
    assert (result["memory"][0]["live_bytes"], list(result.advice)) == (30 * MB, codes)


@c_engine_only
def test_a_slow_first_step_hides_no_leak(clock):
    kept = []
    with recorded(memory=True) as result:
        run_steps(clock, 1, lambda: kept.append(block()), ms=1000)
        run_steps(clock, 30, lambda: kept.append(block()))
    assert result.advice["leak"]["data"]["blocks"] == 31


@c_engine_only
@pytest.mark.parametrize("steps", [25, 90])
def test_a_bounded_queue_of_recent_arrays_is_not_a_leak(clock, steps):
    latest = collections.deque(maxlen=20)
    with recorded(memory=True) as result:
        first = block()
        run_steps(clock, steps, lambda: latest.append(block()))
    assert (result["memory"][0]["live_bytes"], result["findings"]) == (21 * first.nbytes, [])


@c_engine_only
def test_dropped_deallocations_are_not_reported_as_a_leak(clock):
    kept = []
    with recorded(memory=True, max_size="16K") as result:
        run_steps(clock, 300, lambda: kept.append(block(100_000)))
        kept.clear()
    assert result["memory"][0]["live_bytes"] is None
    assert "dropped" in result.codes and "leak" not in result.advice


@c_engine_only
@pytest.mark.parametrize(("ms", "is_reported"), [(100, True), (1000, False)])
def test_the_overhead_of_recording_arrays_is_reported(monkeypatch, clock, ms, is_reported):
    monkeypatch.setattr(sinks, "_span_ns", dict.fromkeys(layout.ORIGINS, 0) | {"array": MS})
    monkeypatch.setattr(engine, "clock_name", lambda: "as if real")
    with recorded(memory=True) as result:
        for _ in range(20):
            block(1)
        clock.advance(ms)
    assert result["overhead_ns"] == 20 * MS
    messages = [finding["message"][:39] for finding in result["findings"]]
    assert messages == (["Recording 20 arrays added about 20.0 ms"] if is_reported else [])
