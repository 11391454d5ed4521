"""Recording the arrays that compiled code allocates."""

import numba
import numpy as np
import pytest

import kprof
from kprof import events as ev
from kprof.integrations.numba import allocator
from support.helpers import c_engine_only, next_line, recorded

# LLVM's optimisations stay on, since they can remove or move allocations.
pytestmark = c_engine_only
MAKE = f"{__name__}.make"


@numba.njit
def make(size):
    return np.empty(size, np.uint8)


@numba.njit(parallel=True)
def spread(count):
    total = 0
    for i in numba.prange(count):
        total += len(make(1000))
        if i % 2:
            with kprof.region("odd"):
                total += len(make(30))
    return total


def allocations(result):
    return [e.alloc for e in result.trace.events() if isinstance(e, ev.AllocateDataEvent)]


def test_code_compiled_before_the_recording_has_exact_allocations_that_can_be_labelled():
    make(1)
    with recorded(memory=True, auto=True) as result:
        line = next_line()
        kept = make(1001)
        kprof.label(kept[500:], "u")
        make(7)
    name = f"test_numba_allocator.py:{line}"
    assert allocations(result)[0] == ev.AllocDescriptor("Host", name, kept.ctypes.data, 1001)
    (host,) = result["memory"]
    assert (host["peak_bytes"], host["live_bytes"], host["allocations"]) == (1008, 1001, 2)
    assert host["at_peak"][0] == {"name": "u", "region": MAKE, "bytes": 1001}
    assert result.row(MAKE)["allocated_bytes"] == 1008
    kept[:] = 3  # the array is still valid after the recording
    assert kept.sum() == 3003


@pytest.mark.parametrize("auto", [True, False])
def test_workers_are_charged_to_their_own_region_or_else_to_what_launched_them(auto):
    spread(1)
    events = []
    with kprof.register(events.append, ev.DataEvent), recorded(memory=True, auto=auto) as result:
        for name, count in (("first", 100), ("second", 10)):
            with kprof.region(name):
                spread(count)
    (host,) = result["memory"]
    sites = {site["region"]: site["bytes"] for site in host["sites"] if site["name"] == "(numba)"}
    launching_spans = (
        {f"{__name__}.spread": 110_000} if auto else {"first": 100_000, "second": 10_000}
    )
    assert (sites, host["live_bytes"]) == ({**launching_spans, "odd": 55 * 30}, 0)
    assert sorted(map(str, events)) == sorted(
        str(event) for event in result.trace.events() if isinstance(event, ev.DataEvent)
    )


def test_allocations_while_compiling_are_charged_to_the_compilation_and_lists_are_ignored():
    def function(array):
        raise NotImplementedError

    @numba.extending.overload(function)
    def _(array):
        np.empty(123_456, np.uint8)
        return lambda array: len([0] * len(array))

    @numba.njit
    def compiled(array):
        return function(array)

    array = np.empty(5000)
    with recorded(memory=True, auto=True) as result:
        assert compiled(array) == 5000
    assert result.row("compiled")["allocated_bytes"] == 0
    largest = result["memory"][0]["sites"][0]
    assert largest["bytes"] % 123_456 == 0 and largest["region"].startswith("compiling ")


def test_another_tools_allocator_that_wraps_kprofs_is_not_wrapped_again(monkeypatch):
    allocator.install()
    helpers = numba.core.runtime._nrt_python.c_helpers
    monkeypatch.setitem(helpers, "MemInfo_alloc_aligned", 4096)
    assert (allocator.install(), helpers["MemInfo_alloc_aligned"]) == (False, 4096)


def test_the_result_of_a_ufunc_is_named_after_its_caller_and_not_numbas_python():
    double = numba.vectorize(["f8(f8)"])(lambda x: 2 * x)
    x = np.ones(1000)
    with recorded(memory=True, auto=True) as result:
        line = next_line()
        double(x)
    assert {a.name for a in allocations(result)} == {f"test_numba_allocator.py:{line}"}
