"""The findings about devices, on a fake clock."""

import pytest

import kprof
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.events import AllocDescriptor, device_id
from kprof.tracefile import layout as fmt
from support.helpers import MS, recorded

CUDA = device_id("Cuda")


def copy(clock, name, times=1, src="Host", dst="Cuda", implicit=False, device_ms=None):
    sides = AllocDescriptor(dst, "", 16, 10**6), AllocDescriptor(src, "", 32, 10**6)
    for _ in range(times):
        with detailed_events.copying(name, *sides, CUDA, "app.py", 3, implicit=implicit) as opened:
            clock.advance(ms=3)
        if device_ms:
            opened.device_time(clock.ns, device_ms * MS)


def launch(clock, device_ns, times=1):
    for _ in range(times):
        with detailed_events.launching(engine.Span(fmt.FOR, "step", CUDA, "app.py", 4)) as opened:
            clock.advance(ns=1000)
        opened.device_time(clock.ns, device_ns)


def test_implicit_copies_give_one_finding_for_their_kernel_with_cost_and_cure(clock):
    with recorded() as result:
        copy(clock, "a: b: x to device", 12, implicit=True, device_ms=1)
        copy(clock, "a: b: x to host", 12, "Cuda", "Host", implicit=True, device_ms=2)
    (found,) = result["findings"]
    assert (found["code"], found["name"]) == ("implicit-copy", "a: b")
    assert "24 copies (24.0 MB in all, taking 36.0 ms on the device)" in found["message"]
    assert "cuda.to_device" in found["message"]
    assert found["data"] == {
        "calls": 24,
        "bytes": 24 * 10**6,
        "total_ns": 72 * MS,
        "device_ns": 36 * MS,
    }


def test_a_copy_in_a_loop_is_found_with_cost_and_cure(clock):
    with recorded() as result:
        copy(clock, "upload", 10, device_ms=1)
        launch(clock, 200 * MS)
    (found,) = result["findings"]
    assert (found["code"], found["name"]) == ("repeated-copy", "upload")
    assert "10 copies from Host to Cuda (10.0 MB in all, taking 10.0 ms on" in found["message"]
    assert "before the loop" in found["message"]


def test_part_of_the_device_times_is_never_given_as_the_whole_cost(clock):
    with recorded() as result:
        copy(clock, "upload", 5, device_ms=1)
        copy(clock, "upload", 5)
    found = result.advice["repeated-copy"]
    assert "30.0 ms on the host" in found["message"] and found["data"]["device_ns"] is None


@pytest.mark.parametrize(
    ("times", "src", "kernel_ms"),
    [(9, "Host", 1), (50, "Cuda", 1), (10, "Host", 201)],
    ids=["few", "within one space", "small beside the kernels"],
)
def test_explicit_copies_that_do_no_harm_give_no_finding(clock, times, src, kernel_ms):
    with recorded() as result:
        copy(clock, "upload", times, src, device_ms=1)
        launch(clock, kernel_ms * MS)
    assert result["findings"] == []


@pytest.mark.parametrize(("device_ns", "tiny"), [(2000, True), (MS, False)])
def test_a_quick_launch_of_a_long_kernel_is_no_tiny_kernel(clock, device_ns, tiny):
    with recorded() as result:
        launch(clock, device_ns, 1000)
    assert ("tiny-kernels" in result.advice) == tiny


@pytest.mark.parametrize("waits", [False, True])
def test_a_kernel_block_that_only_queues_work_is_not_taken_for_that_work(clock, waits):
    with recorded() as result, kprof.region("outer"), kprof.kernel("block", bytes=10**9):
        launch(clock, MS)
        if waits:
            kprof.fence()
    assert [(f["code"], f["name"]) for f in result["findings"]] == (
        [] if waits else [("launch-only", "block")]
    )
