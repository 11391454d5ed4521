"""The stub driver notices the faults that it exists to find. Each is planted here."""

import ctypes
import threading
import types

import numpy as np
import pytest

import kprof
from support.cuda_helpers import prepared_gpu, profiled, quiet_numba
from support.cuda_stub import machine
from support.cuda_stub.machine import GLOBAL, RELAXED, THREAD_LOCAL
from support.cuda_stub.memory import POISON
from support.spaces_helpers import assert_same, contents, view_of

pytestmark = [pytest.mark.cuda, quiet_numba]
VALUES = np.arange(1, 4001)


@pytest.fixture
def gpu(stub):
    prepared = prepared_gpu(stub)
    stub.run_kernels()
    return prepared


def reported(stub):
    """Return what the stub has reported so far, which then no longer fails the test."""
    misuse, stub.misuse = stub.misuse, []
    return misuse


def element(i, x):
    return x[i]


def double(i, x):
    x[i] *= 2


@pytest.mark.parametrize(
    ("pattern", "barrier"),
    [
        *(("parallel_reduce", barrier) for barrier in (None, 0, 1)),
        *(("parallel_scan", barrier) for barrier in (None, 0, 1, 2, 3)),
    ],
)
def test_removing_any_barrier_of_a_reduction_or_a_scan_gives_a_wrong_result(
    gpu, pattern, barrier, monkeypatch
):
    from kprof.spaces.gpu import kernels, target

    def define_without_barrier(lines, name, scope, define=kernels.define):
        if name == pattern and barrier is not None:
            removed = [n for n, line in enumerate(lines) if "syncthreads" in line][barrier]
            lines = lines[:removed] + lines[removed + 1 :]
        return define(lines, name, scope)

    monkeypatch.setattr(kernels, "define", define_without_barrier)
    # With few blocks, each has several tiles of a scan.
    monkeypatch.setattr(target, "MIN_BLOCKS", 4)
    monkeypatch.setattr(target, "MAX_REDUCTION_BLOCKS", 4)
    # A body with its own name is compiled afresh, and no other test gets its faulty kernel.
    body = types.FunctionType(element.__code__.replace(co_name=f"without_{barrier}"), globals())
    x = view_of(VALUES, kprof.Cuda())
    if pattern == "parallel_reduce":
        is_right = kprof.parallel_reduce("sum", x.size, body, x) == VALUES.sum()
    else:
        out = view_of(VALUES, x.space)
        kprof.parallel_scan("scan", x.size, body, x, out=out, inclusive=True)
        is_right = np.array_equal(contents(out), VALUES.cumsum())
    assert is_right == (barrier is None)


@pytest.mark.parametrize("removed", [None, "cuCtxSynchronize", "cuStreamSynchronize"])
def test_removing_either_wait_of_a_blocking_copy_gives_old_data(gpu, removed, monkeypatch):
    x, other, host = view_of(VALUES, kprof.Cuda()), kprof.Cuda(), np.zeros_like(VALUES)
    kprof.parallel_for("double", x.size, double, x, space=other)
    if removed:
        monkeypatch.setattr(gpu.stub, removed, lambda *args: None)
    kprof.deep_copy(host, x)
    expected = {None: 2 * VALUES, "cuCtxSynchronize": VALUES, "cuStreamSynchronize": 0 * VALUES}
    seen = host.copy()
    gpu.stub.finish_work()  # while `host` is alive
    assert_same(seen, expected[removed])


@pytest.mark.parametrize("removed", [False, True])
def test_removing_a_wait_between_streams_gives_old_data(gpu, removed):
    writer, reader, event = gpu.cuda.stream(), gpu.cuda.stream(), gpu.cuda.event()
    gpu.scale[1, 128, writer](gpu.x, 2.0)
    event.record(writer)
    if not removed:
        event.wait(reader)
    host = gpu.x.copy_to_host(stream=reader)
    gpu.cuda.synchronize()
    assert set(host) == {1.0 if removed else 2.0}


def test_an_upload_reads_pageable_memory_at_once_and_pinned_memory_when_it_runs(gpu):
    stream = gpu.cuda.stream()
    for source, expected in [(np.empty(128), 3.0), (gpu.cuda.pinned_array(128), 4.0)]:
        source[:] = 3.0
        gpu.x.copy_to_device(source, stream)
        source[:] = 4.0
        assert set(gpu.x.copy_to_host()) == {expected}


def test_new_memory_is_poisoned_and_a_write_outside_or_after_a_free_is_reported(gpu):
    array = gpu.cuda.device_array(3, np.uint8)
    assert list(array.copy_to_host()) == [POISON] * 3
    short = gpu.cuda.device_array(4)
    too_long = type(short)((5,), (8,), short.dtype, gpu_data=short.gpu_data)
    gpu.scale[1, 128](too_long, 2.0)
    freed = gpu.cuda.device_array(2)
    gpu.stub.call("cuMemFree", [freed.device_ctypes_pointer.value])
    gpu.scale[1, 128](freed, 2.0)
    gpu.stub.check_memory()
    assert reported(gpu.stub) == [
        "a write outside an allocation of 32 bytes",
        "a write to a freed allocation of 16 bytes",
    ]


def test_every_thread_of_a_grid_runs_once_in_a_shuffled_order(gpu):
    cuda = gpu.cuda

    @cuda.jit
    def take_turn(counter, turns):
        turns[cuda.grid(3)] = cuda.atomic.add(counter, 0, 1.0)

    turns = cuda.device_array((8, 6, 10))
    take_turn[(2, 3, 2), (4, 2, 5)](cuda.to_device([0.0]), turns)
    turns = turns.copy_to_host()
    assert sorted(turns.flat) == list(range(480))
    first_block = turns[:4, :2, :5].flatten("F")
    assert np.ptp(first_block) == 39 and list(first_block) != sorted(first_block)


def test_a_barrier_that_only_some_threads_reach_is_reported(gpu):
    cuda = gpu.cuda

    @cuda.jit
    def diverge(limit):
        if cuda.threadIdx.x < limit:
            cuda.syncthreads()

    for limit, reports in [(64, 0), (63, 1)]:
        diverge[2, 64](limit)
        cuda.synchronize()
        assert ["reached a barrier" in line for line in reported(gpu.stub)] == [True] * reports


def test_a_kernel_that_the_stub_cannot_run_fails_with_the_reason(gpu):
    cuda = gpu.cuda

    @cuda.jit
    def uses_warps():
        cuda.syncwarp(0xFFFFFFFF)

    with pytest.raises(Exception, match=r"801|NOT_SUPPORTED|not supported"):
        uses_warps[1, 32]()
    (line,) = reported(gpu.stub)
    assert "cannot run a kernel, as it calls llvm.nvvm.bar.warp.sync" in line


@pytest.fixture
def handles(gpu):
    """Arguments for driver calls: a stream to capture, another, an event, and room for a result."""
    streams, event, out = (
        [gpu.cuda.stream(), gpu.cuda.stream()],
        ctypes.c_uint64(),
        ctypes.c_uint64(),
    )
    gpu.stub.call("cuEventCreate", [ctypes.addressof(event), 0])
    gpu.stub.call("cuEventRecord", [event.value, int(streams[1])])
    yield {
        "captured": int(streams[0]),
        "other": int(streams[1]),
        "legacy": machine.LEGACY,
        "event": event.value,
        "out": ctypes.addressof(out),
        "8": 8,
    }
    gpu.stub.call("cuEventDestroy", [event.value])


def driver_call(stub, handles, text):
    name, *arguments = text.split()
    return stub.call(name, [handles[argument] for argument in arguments])


@pytest.mark.parametrize(
    ("call", "code", "code_if_relaxed"),
    [
        ("cuStreamGetId captured out", 900, 900),
        ("cuStreamQuery captured", 900, 900),
        ("cuStreamSynchronize captured", 900, 900),
        ("cuCtxSynchronize", 900, 900),
        ("cuStreamWaitEvent captured event", 905, 905),
        ("cuEventRecord event legacy", 906, 906),
        ("cuStreamSynchronize legacy", 906, 906),
        ("cuStreamSynchronize other", 900, 0),
        ("cuEventQuery event", 900, 0),
        ("cuEventSynchronize event", 900, 0),
        ("cuMemAlloc out 8", 900, 0),
        ("cuStreamGetId other out", 0, 0),
        ("cuEventRecord event other", 0, 0),
        ("cuStreamIsCapturing captured out", 0, 0),
    ],
)
def test_a_call_that_a_capture_forbids_fails_and_invalidates_it(
    stub, handles, call, code, code_if_relaxed
):
    for mode, expected in [(GLOBAL, code), (RELAXED, code_if_relaxed)]:
        assert stub.call("cuStreamBeginCapture", [handles["captured"], mode]) == 0
        assert driver_call(stub, handles, call) == expected
        ended = driver_call(stub, handles, "cuStreamEndCapture captured out")
        assert ended == (machine.CAPTURE_INVALIDATED if expected else 0)
        assert reported(stub) == [f"{call.split()[0]} broke a capture"] * bool(expected)


def test_a_fence_spares_the_capture_of_a_graph_builder(gpu):
    """This is here because only numba-cuda accepts a builder, and only it runs this file."""
    from cuda.core import Device

    (device := Device(0)).set_current()
    builder = device.create_graph_builder().begin_building()
    with profiled() as result:
        gpu.scale[1, 128, builder](gpu.x, 2.0)
        kprof.fence()
    builder.end_building()
    assert (gpu.stub.waits, "unrecorded-graph" in result.codes) == ([], True)
    for closed in (False, True):
        gpu.stub.calls.clear()
        kprof.fence()
        assert "cuCtxSynchronize" in gpu.stub.waits, closed
        builder.close()


def test_an_event_that_was_recorded_in_a_capture_cannot_be_queried(stub, handles):
    with stub.capturing(handles["captured"], RELAXED) as capture:
        assert driver_call(stub, handles, "cuEventRecord event captured") == 0
        assert driver_call(stub, handles, "cuEventQuery event") == machine.CAPTURED_EVENT
    assert capture.invalidated and reported(stub) == ["cuEventQuery broke a capture"]


@pytest.mark.parametrize(("mode", "code"), [(GLOBAL, 900), (THREAD_LOCAL, 0)])
def test_only_a_global_capture_restricts_other_threads(stub, handles, mode, code):
    codes = []
    thread = threading.Thread(
        target=lambda: codes.append(driver_call(stub, handles, "cuEventQuery event"))
    )
    with stub.capturing(handles["captured"], mode) as capture:
        thread.start()
        thread.join()
    assert (codes, capture.invalidated, len(reported(stub))) == ([code], bool(code), bool(code))
