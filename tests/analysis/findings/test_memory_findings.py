"""The ledger against a plain model, and the findings about memory."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof.analysis.memory.ledger import Ledger
from kprof.core import sinks
from kprof.core.backend import engine
from kprof.tracefile import layout
from kprof.tracefile.read.batch import Batch
from support.helpers import MS, Result, c_engine_only, next_line, recorded

MB = 10**6
KINDS = (layout.ALLOCATE, layout.ALLOCATE, layout.DEALLOCATE, layout.RENAME)
records = st.tuples(st.sampled_from(KINDS), st.integers(1, 12), st.integers(0, 99))


def block(size=MB):
    return np.empty(size, np.uint8)


@given(st.lists(st.lists(records, min_size=1, max_size=12), min_size=1, max_size=12))
def test_the_ledger_agrees_with_a_plain_model_whatever_the_batches(batches):
    ledger, alive, peak, at_peak, name = Ledger(), {}, 0, [], 0
    for batch in batches:
        levels = []
        for name, (kind, address, size) in enumerate(batch, name + 1):  # noqa: B020
            if kind == layout.ALLOCATE:
                alive[address] = [name, size]
            elif kind == layout.DEALLOCATE:
                alive.pop(address, None)
            elif address in alive:
                alive[address][0] = name
            levels.append(sum(size for _, size in alive.values()))
            if levels[-1] > peak:
                peak, at_peak = levels[-1], list(alive.values())
        kinds, addresses, sizes = np.array(batch).T
        names = np.arange(name + 1 - len(batch), name + 1)
        fields = {layout.FIELD_ADDRESS: addresses, layout.FIELD_BYTES: sizes}
        columns = Batch(kinds | names << layout.REF_SHIFT, names, names * 0, fields)
        assert ledger.add(columns, names * 0).tolist() == levels
        for blocks, expected in ((ledger.at_peak(), at_peak), (ledger.alive.all(), alive.values())):
            assert sorted(np.array([blocks.label, blocks.size]).T.tolist()) == sorted(expected)
    assert ledger.peak_bytes == peak


def run_steps(clock, count, step, ms=1):
    for _ in range(count):
        with kprof.region("step"):
            step()
            clock.advance(ms)


@c_engine_only
def test_churn_says_what_it_costs_where_it_is_and_what_to_try(clock):
    with recorded(memory=True) as result:
        line = next_line()
        run_steps(clock, 850, lambda: np.empty(MB, np.uint8))
    (found,) = result["findings"]
    assert (found["code"], found["name"]) == ("allocation-churn", "step")
    assert found["data"] == {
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
        "out=",
    ):
        assert words in found["message"]


@c_engine_only
@pytest.mark.parametrize(
    ("count", "size", "ms"),
    [(1000, 1000, 0), (20, 50 * MB, 1), (200, MB, 1000)],
    ids=["few bytes", "few blocks", "slowly"],
)
def test_churn_is_quiet_when_it_cannot_matter(clock, count, size, ms):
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
    (found,) = result["findings"]
    assert (found["code"], found["name"]) == ("leak", "step")
    assert found["data"] == {
        "space": "Host",
        "site": "history",
        "bytes": 30 * MB,
        "blocks": 30,
        "growing_ns": 29 * MS,
    }
    assert "30.0 MB" in found["message"] and "keep a copy" in found["message"]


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
def test_what_a_worker_sets_up_before_it_goes_quiet_is_no_leak(script, python):
    name = script("""
        import os, time, numpy as np, kprof

        with kprof.record("t", auto=False, memory=True):
            start = time.monotonic()
            if os.fork() == 0:
                kept = [np.empty(100_000) for _ in range(30)]
                os._exit(0)
            os.wait()
            time.sleep(time.monotonic() - start)  # outlasts the set-up, however slow that was
    """)
    python(name)
    result = Result("t")
    assert (result["memory"][0]["live_bytes"], result.advice) == (24 * MB, {})


@c_engine_only
@pytest.mark.parametrize("steps", [25, 90])
def test_a_window_of_the_latest_is_no_leak(clock, steps):
    latest = collections.deque(maxlen=20)
    with recorded(memory=True) as result:
        first = block()
        run_steps(clock, steps, lambda: latest.append(block()))
    assert (result["memory"][0]["live_bytes"], result["findings"]) == (21 * first.nbytes, [])


@c_engine_only
def test_releases_that_were_dropped_make_no_leak(clock):
    kept = []
    with recorded(memory=True, max_size="16K") as result:
        run_steps(clock, 300, lambda: kept.append(block(100_000)))
        kept.clear()
    assert result["memory"][0]["live_bytes"] > MB
    assert "dropped" in result.codes and "leak" not in result.advice


@c_engine_only
@pytest.mark.parametrize(("ms", "fires"), [(100, True), (1000, False)])
def test_the_cost_of_recording_arrays_is_owned_up_to(monkeypatch, clock, ms, fires):
    monkeypatch.setattr(sinks, "_span_ns", dict.fromkeys(layout.ORIGINS, 0) | {"array": MS})
    monkeypatch.setattr(engine, "clock_name", lambda: "as if real")
    with recorded(memory=True) as result:
        for _ in range(20):
            block(1)
        clock.advance(ms)
    assert result["overhead_ns"] == 20 * MS
    messages = [found["message"][:39] for found in result["findings"]]
    assert messages == ["Recording 20 arrays added about 20.0 ms"] * fires
