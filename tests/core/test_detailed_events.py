"""Allocations, copies, launches and device times, from where they are emitted to the summary."""

import csv
import io
import threading

import attrs
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout
from kprof.tracefile.read import reader
from support.helpers import MS, Result, recorded

MIB = 1 << 20
CUDA = ev.device_id("Cuda", 0, 2)


def block(name, size, ptr, space="Host"):
    return ev.AllocDescriptor(space, name, ptr, size)


def launch(name, grid=(4,), shape=(16, 8)):
    """Record the launch of a GPU kernel, and return the handle for adding its device time."""
    span = engine.Span(layout.FOR, name, CUDA, "k.py", 3)
    with detailed_events.launching(span, grid, shape) as opened:
        return opened


def test_listeners_and_the_trace_get_the_same_events(received, clock):
    x, y = block("x", 80, 0x1000), block("y\n\ud800", 80, 0x2000, "Cuda")
    with recorded() as result:
        token = detailed_events.emit_allocation(x)
        with detailed_events.copying("x -> y", y, x, CUDA, "a.py", 1) as copy:
            clock.advance(1)
        kernel = launch("k")
        kernel.device_time(clock.ns, 7)
        copy.device_time(5, 6)
        detailed_events.emit_deallocation(x, token)
    assert received == [
        ev.AllocateDataEvent(x),
        ev.BeginDeepCopyEvent(y, x),
        ev.EndDeepCopyEvent(),
        ev.BeginParallelForEvent("k", CUDA, kernel.event_id),
        ev.EndParallelForEvent(kernel.event_id),
        ev.DeviceTimeEvent("k", CUDA, kernel.event_id, clock.ns, 7),
        ev.DeviceTimeEvent("x -> y", CUDA, 0, 5, 6),
        ev.DeallocateDataEvent(x),
    ]
    assert list(map(attrs.astuple, result.trace.events())) == list(map(attrs.astuple, received))


def test_each_space_has_its_own_peak():
    a, b, c = block("a", 8 * MIB, 16), block("b", 4 * MIB, 32), block("c", 2 * MIB, 16)
    with recorded() as result:
        with kprof.region("set up"):
            token = detailed_events.emit_allocation(a)
            with kprof.kernel("fill"):
                pass
        detailed_events.emit_allocation(b)
        detailed_events.emit_deallocation(a, token)
        with kprof.region("solve"), kprof.kernel("step"):
            detailed_events.emit_allocation(c)
            detailed_events.emit_allocation(block("d", 16 * MIB, 16, "Cuda"))
    device, host = result["memory"]
    assert (device["space"], device["peak_bytes"]) == ("Cuda", 16 * MIB)
    assert host == {
        "space": "Host",
        "peak_bytes": 12 * MIB,
        "live_bytes": 6 * MIB,
        "allocated_bytes": 14 * MIB,
        "allocations": 3,
        "processes": 1,
        "at_peak": [
            {"name": "a", "region": "set up", "bytes": 8 * MIB},
            {"name": "b", "region": "", "bytes": 4 * MIB},
        ],
        "sites": [
            {"name": "a", "region": "set up", "bytes": 8 * MIB, "allocations": 1},
            {"name": "b", "region": "", "bytes": 4 * MIB, "allocations": 1},
            {"name": "c", "region": "step", "bytes": 2 * MIB, "allocations": 1},
        ],
    }
    charged = {row["name"]: row["allocated_bytes"] for row in result["rows"]}
    assert charged == {"set up": 8 * MIB, "fill": None, "solve": None, "step": 18 * MIB}
    assert "8.39 MB at the peak: a, from set up" in str(result.trace.summary())


def test_a_block_from_before_the_recording_never_makes_live_bytes_negative():
    old = block("old", 1000, 64)
    token = detailed_events.emit_allocation(old)
    with recorded() as result:
        detailed_events.emit_deallocation(old, token)
        detailed_events.emit_allocation(block("new", 10, 64))
    (host,) = result["memory"]
    assert (host["peak_bytes"], host["live_bytes"], host["allocations"]) == (10, 10, 1)


def test_a_block_freed_during_a_pause_is_not_reported_as_live():
    with recorded() as result:
        token = detailed_events.emit_allocation(block("x", 10, 64))
        kprof.pause()
        detailed_events.emit_deallocation(block("x", 10, 64), token)
        kprof.resume()
    assert result["memory"][0]["live_bytes"] == 0


def test_an_allocation_is_not_charged_to_another_threads_region():
    with recorded() as result, kprof.region("main"):
        worker = threading.Thread(target=detailed_events.emit_allocation, args=[block("x", 10, 64)])
        worker.start()
        worker.join()
    assert result["memory"][0]["at_peak"] == [{"name": "x", "region": "", "bytes": 10}]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5), st.integers(1, 99)), min_size=1))
def test_memory_totals_match_a_simple_model_with_the_smallest_batches(monkeypatch, steps):
    monkeypatch.setattr(reader, "BATCH_SIZE", 1)
    live_sizes = {}  # by address
    live_totals = [0]  # after each step
    stack = []  # the names of the open regions
    charged = {}  # the bytes allocated in each region
    with recorded() as result:
        for action, address, size in steps * 8:  # long enough for several chunks
            if action == 0:
                stack.append(f"r{address}")
                kprof.push_region(stack[-1])
            elif action == 1 and stack:
                stack.pop()
                kprof.pop_region()
            elif action == 2:
                live_sizes.pop(address, None)
                detailed_events.emit_deallocation(block("b", size, address), 0)
            else:
                live_sizes[address] = size
                detailed_events.emit_allocation(block("b", size, address))
                if stack:
                    charged[stack[-1]] = charged.get(stack[-1], 0) + size
            live_totals.append(sum(live_sizes.values()))
        for _ in stack:
            kprof.pop_region()
    actual = [
        (host["peak_bytes"], sum(b["bytes"] for b in host["at_peak"]), host["live_bytes"])
        for host in result["memory"]
    ]
    peak = max(live_totals)
    assert actual == ([(peak, peak, live_totals[-1])] if peak else [])
    rows = (row for row in result["rows"] if row["allocated_bytes"])
    assert {row["name"]: row["allocated_bytes"] for row in rows} == charged


def test_kernels_rank_by_the_devices_time(clock, run_main):
    with recorded("t") as result:
        with kprof.kernel("host"):
            clock.advance(5)
        launches = [launch("gpu"), launch("gpu"), launch("gpu", grid=(9, 9, 9))]
        for opened in launches[:2]:
            opened.device_time(clock.ns, 10 * MS)
    first = result["rows"][0]
    assert (first["name"], first["space"], first["total_ns"]) == ("gpu", "Cuda", 0)
    assert (first["device_ns"], first["device_calls"], first["calls"]) == (20 * MS, 2, 3)
    assert (first["grid"], first["block"], first["shapes_vary"]) == ([4, 1, 1], [16, 8, 1], True)
    device_table = str(result.trace.summary()).partition("Where the device's time went")[2]
    assert "only 2 of the calls were timed, mostly grid 4 and block 16x8" in device_table
    text = result.trace.summary().text(full=True)
    assert "mostly grid 4 and block 16x8" in text and "the device's time of 2 of the calls" in text
    lines = list(csv.DictReader(io.StringIO(run_main("report", "t", "--format", "csv").stdout)))
    assert (lines[0]["block"], lines[1]["block"], lines[1]["device_ns"]) == ("16x8x1", "", "")


def test_a_device_time_goes_only_to_the_recordings_that_have_its_launch():
    with kprof.record("first", auto=False):
        opened = launch("k")
        with recorded() as second:
            opened.device_time(1, 2)
    assert (Result("first").row("k")["device_ns"], list(second.trace.events())) == (2, [])


def test_a_copy_row_has_its_bytes_source_and_destination():
    host, device = block("x", 80, 1), block("", 80, 2, "Cuda")
    with recorded() as result:
        for _ in range(3):
            with detailed_events.copying("in", device, host, CUDA, "a.py", 1, implicit=True):
                pass
    keys = ("kind", "calls", "bytes", "src_space", "dst_space", "implicit")
    assert [result.row("in")[key] for key in keys] == ["copy", 3, 240, "Host", "Cuda", True]
    assert "a.py:1, implicit, 240 B from Host to Cuda" in result.trace.summary().text(full=True)


def test_allocations_past_the_size_limit_count_as_dropped():
    with recorded(max_size="16K") as result:
        for address in range(1000):
            detailed_events.emit_allocation(block("x", 1, address))
    assert result["dropped_events"] > 0
    assert result["memory"][0]["allocations"] + result["dropped_events"] == 1000
