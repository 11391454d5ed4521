"""The findings about GPU copies and launches, with a fake clock and no real device."""

import pytest

import kprof
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.events import AllocDescriptor, device_id
from kprof.tracefile import layout as fmt
from support.helpers import MS, recorded

CUDA = device_id("Cuda")


def copy(clock, name, times=1, src="Host", dst="Cuda", implicit=False, device_ms=None):
    """Emit copies of 1 MB that each take 3 ms on the host, and `device_ms` on the device."""
    blocks = AllocDescriptor(dst, "", 16, 10**6), AllocDescriptor(src, "", 32, 10**6)
    for _ in range(times):
        with detailed_events.copying(name, *blocks, CUDA, "app.py", 3, implicit=implicit) as opened:
            clock.advance(ms=3)
        if device_ms:
            opened.device_time(clock.ns, device_ms * MS)


def launch(clock, device_ns, times=1):
    """Emit launches that each take 1 microsecond on the host, and `device_ns` on the device."""
    for _ in range(times):
        with detailed_events.launching(engine.Span(fmt.FOR, "step", CUDA, "app.py", 4)) as opened:
            clock.advance(ns=1000)
        opened.device_time(clock.ns, device_ns)


def test_implicit_copies_give_one_finding_for_their_kernel_with_cost_and_advice(clock):
    with recorded() as result:
        copy(clock, "a: b: x to device", 12, implicit=True, device_ms=1)
        copy(clock, "a: b: x to host", 12, "Cuda", "Host", implicit=True, device_ms=2)
    (finding,) = result["findings"]
    assert (finding["code"], finding["name"]) == ("implicit-copy", "a: b")
    assert "24 copies (24.0 MB in all, taking 36.0 ms on the device)" in finding["message"]
    assert "cuda.to_device" in finding["message"]
    assert finding["data"] == {
        "calls": 24,
        "bytes": 24 * 10**6,
        "total_ns": 72 * MS,
        "device_ns": 36 * MS,
    }


def test_a_repeated_copy_gives_a_finding_with_cost_and_advice(clock):
    with recorded() as result:
        copy(clock, "upload", 10, device_ms=1)
        launch(clock, 200 * MS)
    (finding,) = result["findings"]
    assert (finding["code"], finding["name"]) == ("repeated-copy", "upload")
    assert "10 copies from Host to Cuda (10.0 MB in all, taking 10.0 ms on" in finding["message"]
    assert "before the loop" in finding["message"]


def test_the_hosts_time_is_given_if_only_some_copies_have_a_device_time(clock):
    with recorded() as result:
        copy(clock, "upload", 5, device_ms=1)
        copy(clock, "upload", 5)
    finding = result.advice["repeated-copy"]
    assert "30.0 ms on the host" in finding["message"] and finding["data"]["device_ns"] is None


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
def test_a_quick_launch_of_a_long_kernel_is_not_a_tiny_kernel(clock, device_ns, tiny):
    with recorded() as result:
        launch(clock, device_ns, 1000)
    assert ("tiny-kernels" in result.advice) == tiny


@pytest.mark.parametrize("waits", [False, True])
def test_a_kernel_block_that_does_not_wait_for_its_launch_is_reported(clock, waits):
    with recorded() as result, kprof.region("outer"), kprof.kernel("block", bytes=10**9):
        launch(clock, MS)
        if waits:
            kprof.fence()
    assert [(f["code"], f["name"]) for f in result["findings"]] == (
        [] if waits else [("launch-only", "block")]
    )
