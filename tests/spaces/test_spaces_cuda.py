"""The Cuda space with no device: the real compiler, and numba.cuda's host code on the stub driver.

On the stub, copies move their bytes, but kernels only take time.
"""

import ctypes
import gc
import re
import threading
import weakref

import numpy as np
import pytest
from numba import types

import kprof
from kprof import View, deep_copy, parallel_for, parallel_reduce, parallel_scan
from kprof.spaces.options import PatternOptions
from support.cuda_helpers import profiled, rows_of_kind
from support.helpers import MS, REPOSITORY
from support.ptx_helpers import array, pattern_ptx, ptx_of
from support.spaces_helpers import assert_same, contents, view_of

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:.*(Grid size|Host array used)")]
ALL_OPS = ("sum", "product", "min", "max")
GAIN = 2.0


def scale(i, x, factor):
    x[i] *= factor


def element(i, x):
    return x[i]


def clamp(value, low=0.0):
    return min(max(value, low), GAIN)


def stencil(i, j, u):
    u[i, j] = clamp(np.sqrt(u[i - 1, j]) + np.maximum(u[i, j + 1], np.arctan2(GAIN, 1.0)))


def histogram(i, j, k, bins):
    kprof.atomic_add(bins, (i, j % 2, k), 1)


def test_for_compiles_with_helpers_captures_and_atomics(stub):
    (triad,) = pattern_ptx(PatternOptions("for"), 1, scale, [array("float32"), types.float32])
    assert "mul.f32" in triad and "f64" not in triad and "%nctaid.x" in triad
    assert re.search(r"setp\.\w+\.s64", triad)
    pattern_ptx(PatternOptions("for"), 2, stencil, [array("float64", 2, "A")])
    for dtype, instruction in [("float64", "add.f64"), ("int32", "add.u32")]:
        (ptx,) = pattern_ptx(PatternOptions("for"), 3, histogram, [array(dtype, 3, "F")])
        assert re.search(rf"(atom|red)\.[\w.]*{instruction}", ptx)


@pytest.mark.parametrize(
    ("dtype", "op", "outputs"),
    [
        ("float32", ALL_OPS, ()),
        ("boolean", ALL_OPS, ()),
        ("int8", ALL_OPS, (array("int64"),)),
        ("complex128", "product", (array("complex128", 0),) * 4),
    ],
)
def test_reduce_compiles(stub, dtype, op, outputs):
    job = PatternOptions("reduce", op, None, len(outputs))
    for ptx in pattern_ptx(job, 1, lambda i, x: (x[i], x[i], x[i], x[i]), [array(dtype)], outputs):
        assert ".shared" in ptx and "bar.sync" in ptx and "atom." not in ptx


@pytest.mark.parametrize(
    ("job", "rank", "body", "outputs"),
    [
        (PatternOptions("scan", "sum", None, 1), 1, lambda i: i % 2 == 0, [array("uint32")]),
        (PatternOptions("scan", "min", None, 1), 2, lambda i, j: i > j, [array("boolean", 2, "F")]),
        (
            PatternOptions("scan", "sum", None, 2, True),
            3,
            lambda i, j, k: GAIN,
            [array("float32", 3)] * 2,
        ),
    ],
)
def test_scan_compiles(stub, job, rank, body, outputs):
    for ptx in pattern_ptx(job, rank, body, [], outputs):
        assert ".shared" in ptx and "bar.sync" in ptx


@pytest.mark.parametrize(
    ("word", "rank"),
    [("uint8", 1), ("uint16", 2), ("uint32", 3), ("uint64", 4), ("complex128", 2), ("uint64", 0)],
)
def test_reorder_and_fill_compile(stub, word, rank):
    from kprof.spaces.gpu.kernels import assign

    dst = array(word, rank)
    src = array(word, rank, "A" if rank else "C")
    assert re.search(r"\bld\.(?!param)", ptx_of(assign(rank, False), [dst, src]))
    assert re.search(r"\bst\.(?!param)", ptx_of(assign(rank, True), [dst, dst.dtype]))


@pytest.fixture
def gpu(stub):
    """A view on a Cuda space. `scale`, and a reduce and a scan of `element`, are compiled."""
    x = View("x", 1000, space=kprof.Cuda())
    parallel_for("scale", 1000, scale, x, 2.0)
    parallel_reduce("sum", 1000, element, x)
    parallel_reduce("sum", 1000, element, x, out=View("out", 1, space=x.space))
    parallel_scan("scan", 1000, element, x, out=x, total=View("total", 1, space=x.space))
    x.space.fence()
    gc.collect()
    stub.reset()
    stub.kernel_ns = 5 * MS
    return x


def test_launches_are_queued_with_no_wait_copy_or_allocation(stub, gpu):
    single = View("one", 1, space=gpu.space)
    stub.calls.clear()
    with profiled() as result:
        for step in range(3):
            parallel_for("scale", 10**6, scale, gpu, step / 2)
        parallel_reduce("sum", 1000, element, gpu, out=single)
        parallel_scan("scan", 1000, element, gpu, out=gpu, total=single)
        assert not [name for name in stub.calls if re.match("cuMem|cuModule|cuLibrary", name)]
        assert stub.waits == []
        gpu.space.fence()
    assert stub.waits == ["cuStreamSynchronize"]
    assert {work.stream for work in stub.kernels} == {int(gpu.space.stream)}
    assert result.calls == {"scale": 3, "sum": 1, "scan": 1, "Cuda.fence": 1}
    times = [result.row(name)["device_ns"] for name in ("scale", "sum", "scan")]
    assert times == pytest.approx([15 * MS, 10 * MS, 10 * MS], rel=0.001)
    assert result.row("scale")["total_ns"] < MS and result.row("Cuda.fence")["total_ns"] > 30 * MS
    assert (result.row("scale")["grid"], result.row("scale")["block"]) == (
        [3907, 1, 1],
        [256, 1, 1],
    )


def test_a_result_that_is_returned_waits_for_its_own_stream_after_the_kernel(stub, gpu):
    with profiled() as result:
        assert type(parallel_reduce("sum", 1000, element, gpu)) is np.float64
    assert stub.waits == ["cuStreamSynchronize"]
    assert [work.kind for work in stub.work][:2] == ["kernel", "kernel"] and len(stub.work) == 3
    assert result.shape == {"sum": {}, "sum: wait for the result": {}}


def test_compiling_and_loading_are_one_row_outside_the_kernel(stub, gpu):
    def body(i, x, flag, small):
        x[i] = clamp(x[i]) * small if flag else kprof.atomic_add(x, 0, 1)

    empty = View("empty", 0, space=gpu.space)
    with profiled() as result:
        parallel_for("new", 1000, body, gpu, np.True_, np.int8(3))
        parallel_for("new", 0, body, empty, False, np.int8(4))
        gpu.space.fence()
    assert [(row["name"], row["calls"]) for row in rows_of_kind(result, "compile")] == [("new", 1)]
    assert result.row("new")["compile_ns"] == 0 and result.row("new")["total_ns"] < MS


def test_two_spaces_overlap_and_have_their_own_scratch(stub, gpu):
    other = kprof.Cuda()
    outs = [View("out", 1, space=space) for space in (gpu.space, other)]
    stub.work.clear()
    for out in outs:
        parallel_reduce("sum", 1000, element, gpu, out=out, space=out.space)
    first, _, second, _ = stub.kernels
    assert other.dev_id != gpu.space.dev_id and second.start < first.end

    def scratch(space):
        with space._stream.current():
            arrays.append(space._stream.scratch(0, 1024, np.dtype(float)))

    arrays = []
    scratch(other), scratch(gpu.space), scratch(gpu.space)
    thread = threading.Thread(target=scratch, args=[other])
    thread.start()
    thread.join()
    assert arrays[1] is arrays[2] and len(set(map(id, arrays))) == 3


def test_work_on_a_space_that_was_freed_runs_before_later_work(stub, gpu):
    for _ in range(2):
        parallel_for("scale", 1000, scale, gpu, 2.0, space=kprof.Cuda())
    parallel_for("scale", 1000, scale, gpu, 2.0)
    first, second, third = stub.kernels
    assert first.stream == second.stream != third.stream
    assert third.start >= second.end and stub.waits == []


def test_the_default_stream_and_a_users_own_can_be_spaces(stub, gpu):
    from numba import cuda

    stream = cuda.stream()
    assert kprof.Cuda(stream=stream) == kprof.Cuda(stream=stream) != kprof.Cuda(stream=0)
    for space in (kprof.Cuda(stream=stream), kprof.Cuda(stream=0)):
        parallel_reduce("sum", 1000, element, gpu, space=space)
        assert_same(contents(view_of(np.arange(3), space)), np.arange(3))
    assert stub.kernels[0].stream == int(stream) != stub.kernels[2].stream
    stub.calls.clear()
    parallel_reduce("sum", 1000, element, gpu, space=kprof.Cuda(stream=stream))
    assert "cuMemAlloc" not in stub.calls  # its scratch has outlived the first space
    with pytest.raises(TypeError, match="numba stream"):
        kprof.Cuda(stream=7)
    with pytest.raises(ValueError, match="no CUDA device 9"):
        kprof.Cuda(9)


@pytest.mark.parametrize("layout", ["C", "F", (1, 2, 0)])
@pytest.mark.parametrize("dtype", ["?", "f2", "c16"])
def test_a_copy_in_one_layout_is_one_transfer_of_exact_bytes(stub, gpu, layout, dtype):
    host = view_of(np.arange(24).reshape(2, 3, 4).astype(dtype), kprof.Serial(), layout, "host")
    with profiled() as result:
        there, twin = host.mirror(gpu.space), View("twin", host.shape, dtype, gpu.space, layout)
        deep_copy(there, host)
        deep_copy(twin, there)
        with twin.map(write=False) as back:
            assert_same(back, host.array)
    assert stub.kernels == []
    assert {(row["name"], row["bytes"]) for row in rows_of_kind(result, "copy")} == {
        (name, host.nbytes)
        for name in ("host -> host_mirror", "host_mirror -> twin", "twin -> twin_mirror")
    }
    assert all(row["device_ns"] for row in rows_of_kind(result, "copy"))
    (memory,) = (each for each in result["memory"] if each["space"] == "Cuda")
    assert (memory["allocations"], memory["allocated_bytes"]) == (2, 2 * host.nbytes)


def test_a_queued_copy_does_not_wait_and_keeps_its_buffers_until_it_is_done(stub, gpu):
    there = View("there", (3, 4), space=gpu.space, layout="F")
    deep_copy(there, np.ones((3, 4)))
    stub.reset()
    source = np.ones((3, 4))
    alive = weakref.ref(source)
    deep_copy(there, source, space=gpu.space)
    del source
    gc.collect()
    assert stub.waits == [] and alive() is not None
    assert [work.kind == "kernel" for work in stub.work] == [False, True]
    gpu.space.fence()
    gc.collect()
    assert alive() is None


def test_each_queued_copy_queries_at_most_one_earlier_copy(stub, gpu):
    other = View("other", 1000, space=gpu.space)
    parallel_for("scale", 1000, scale, gpu, 2.0)
    stub.calls.clear()
    for _ in range(20):
        deep_copy(other, gpu, space=gpu.space)
    assert 0 < stub.calls.count("cuEventQuery") <= 20


def test_a_blocking_copy_waits_for_every_stream(stub, gpu):
    other = kprof.Cuda()
    parallel_for("scale", 1000, scale, gpu, 2.0, space=other)
    deep_copy(np.empty(1000), gpu)
    kernel, copy = stub.work
    assert kernel.end <= copy.start and copy.end <= stub.now


def test_a_copy_between_devices_goes_through_the_host(stub, gpu):
    far = view_of(np.arange(1000.0), kprof.Cuda(1), label="far")
    deep_copy(gpu, far)
    assert_same(contents(gpu), np.arange(1000.0))
    with pytest.raises(ValueError, match="'far' is in the memory of Cuda device 1"):
        parallel_for("scale", 1000, scale, far, 2.0, space=gpu.space)
    parallel_for("scale", 1000, scale, far, 2.0)
    assert stub.kernels[-1].device == 1


def test_other_libraries_share_a_views_memory_both_ways(stub, gpu, monkeypatch):
    from numba import cuda
    from numba.cuda.cudadrv import driver

    # numba's own target asks the driver to translate an address, which the stub cannot.
    monkeypatch.setattr(driver, "get_devptr_for_active_ctx", ctypes.c_size_t, raising=False)

    class Foreign:
        __cuda_array_interface__ = gpu.__cuda_array_interface__

    assert Foreign.__cuda_array_interface__["stream"] == int(gpu.space.stream)
    cuda.as_cuda_array(gpu).copy_to_device(np.arange(1000.0))
    assert_same(np.asarray(View.wrap("foreign", Foreign())), np.arange(1000.0))
    parallel_for("scale", 1000, scale, Foreign(), 2.0, space=gpu.space)
    assert len(stub.kernels) == 1


def test_memory_is_recorded_as_freed_when_its_last_slice_is_deleted(stub, gpu):
    events = []
    with kprof.register(events.append, kprof.events.DeallocateDataEvent):
        part = View("whole", 10, space=gpu.space).array[2:]
        gc.collect()
        assert events == []
        del part
        gc.collect()
    assert [(event.alloc.name, event.alloc.size) for event in events] == [("whole", 80)]


def test_a_drivers_error_reaches_the_caller_and_leaves_nothing_open(stub, gpu):
    with profiled() as result:
        stub.failing = dict.fromkeys(["cuLaunchKernel", "cuLaunchKernelEx"], 701)
        with pytest.raises(Exception, match=r"701|(?i:resources)"):
            parallel_for("fails", 1000, scale, gpu, 2.0)
        stub.failing = {}
        parallel_for("works", 1000, scale, gpu, 2.0)
        gpu.space.fence()
    assert (result.shape, result.codes) == ({"fails": {}, "works": {}, "Cuda.fence": {}}, [])


def test_a_body_that_raises_is_refused_since_a_device_would_hide_it(stub, gpu):
    def body(i):
        if i:
            raise ValueError

    with pytest.raises(kprof.CompileError, match=r"(?s)cannot raise.*raise ValueError"):
        parallel_for("k", 2, body, space=gpu.space)


def test_the_gpu_benchmark_runs_to_its_end(stub, gpu, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks import gpu as benchmark

    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    monkeypatch.setattr(benchmark, "LAUNCHES", 3)
    results = list(benchmark.measure(gpu.space, 1 << 16))
    assert [each.met for each in results if "device time" in each.measure] == [True, True]
    assert len(results) == 4
