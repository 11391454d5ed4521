"""What is recorded of an unmodified numba.cuda program, and that its behaviour is unchanged.

These tests run on the stub driver.
"""

import ctypes
import gc
import inspect
import os
import pickle

import numpy as np
import pytest

import kprof
from kprof.events import (
    AllocateDataEvent,
    BeginDeepCopyEvent,
    BeginFenceEvent,
    DataEvent,
    device_id,
)
from kprof.integrations.cuda import hooks, stream_dev_id
from kprof.integrations.cuda.streams import _default_handle
from support.cuda_helpers import SCALE, SPIN, prepared_gpu, profiled, quiet_numba, rows_of_kind
from support.helpers import MS, kinds, next_line

pytestmark = [pytest.mark.cuda, quiet_numba]
THIS_FILE = os.path.basename(__file__)


@pytest.fixture
def gpu(stub):
    return prepared_gpu(stub)


@pytest.fixture
def unhooked(gpu):
    """Like `gpu`, but without the hooks that an earlier test's annotation installed for good."""
    hooks._permanent = False
    hooks.detach()
    return gpu


def events_of(result, event_type):
    return [event for event in result.events if isinstance(event, event_type)]


def test_a_launch_has_its_name_source_and_shape(gpu):
    with profiled() as result:
        gpu.scale[(4, 2), (8, 4, 2)](gpu.x, 2.0)
        gpu.spin.forall(1000, tpb=100)(MS, gpu.x)
    row = result.row(SCALE)
    assert (row["kind"], row["space"], row["total_ns"]) == ("for", "Cuda", 5000)
    assert (row["grid"], row["block"]) == ([4, 2, 1], [8, 4, 2])
    code = gpu.scale.py_func.__code__
    assert (row["file"], row["line"]) == (code.co_filename, code.co_firstlineno)
    assert (result.row(SPIN)["grid"], result.row(SPIN)["block"]) == ([10, 1, 1], [100, 1, 1])


def test_explicit_copies_are_named_by_their_line_and_know_both_blocks(gpu):
    host, stream = np.arange(1000.0), gpu.cuda.stream()
    gpu.stub.launch_ns = 0  # on an idle stream, this would be added to each device time
    with profiled() as result:
        line = next_line()
        a = gpu.cuda.to_device(host)
        b = gpu.cuda.device_array(500)
        pinned = gpu.cuda.pinned_array(500)
        b.copy_to_device(a[500:], stream)
        b.copy_to_host(pinned, stream)
        assert a[7] == 7
    assert (pinned == host[500:]).all()
    sites = [f"{THIS_FILE}:{line + i}" for i in range(6)]
    copies = sorted(rows_of_kind(result, "copy"), key=lambda row: row["line"])
    assert [(r["name"], r["bytes"], r["device_ns"], r["implicit"]) for r in copies] == [
        (f"copy to device at {sites[0]}", 8000, 800, False),
        (f"copy on device at {sites[3]}", 4000, 400, False),
        (f"copy to host at {sites[4]}", 4000, 400, False),
        (f"copy to host at {sites[5]}", 8, 0, False),
    ]
    first, second, third, _ = events_of(result, BeginDeepCopyEvent)
    assert (first.src.ptr, first.src.space, first.dst.name) == (host.ctypes.data, "Host", sites[0])
    assert (second.src.name, second.src.ptr - first.dst.ptr) == (sites[0], 4000)
    assert (third.src.name, third.dst.space) == (sites[1], "CudaHostPinned")
    assert [t.dev_id for t in result.times if t.device_ns == 400] == [stream_dev_id(stream)] * 2


def test_a_buffer_given_straight_to_the_driver_is_still_copied(gpu):
    from numba.cuda.cudadrv.driver import device_pointer, driver

    target = gpu.cuda.device_array(2)
    with profiled() as result:
        driver.cuMemcpyHtoD(device_pointer(target), (ctypes.c_double * 2)(3, 4), 16)
    assert list(target.copy_to_host()) == [3, 4]
    assert [row["bytes"] for row in rows_of_kind(result, "copy")] == [16]
    assert events_of(result, BeginDeepCopyEvent)[0].dst.ptr == int(device_pointer(target))


@pytest.mark.parametrize(("hint", "directions"), [("In", ["to device"]), ("Out", ["to host"])])
def test_a_hint_saves_one_copy_and_the_device_array_lives_only_for_the_launch(
    gpu, hint, directions
):
    with profiled() as result:
        gpu.scale[1, 128](getattr(gpu.cuda, hint)(np.ones(128)), 2.0)
    assert [row["name"] for row in rows_of_kind(result, "copy")] == [
        f"{SCALE}: x {direction}" for direction in directions
    ]
    allocated, freed = events_of(result, DataEvent)
    assert allocated.alloc == freed.alloc
    assert (allocated.alloc.space, allocated.alloc.name, allocated.alloc.size) == (
        "Cuda",
        f"{SCALE}: x",
        1024,
    )


def test_mapped_and_managed_arguments_are_not_copied(gpu):
    with profiled() as result:
        gpu.scale[1, 128](gpu.cuda.mapped_array(128), 2.0)
        gpu.scale[1, 128](gpu.cuda.managed_array(64), 2.0)
        with gpu.cuda.pinned(np.ones(32)):
            pass
    assert rows_of_kind(result, "copy") == []
    assert [(e.alloc.space, e.alloc.size) for e in events_of(result, AllocateDataEvent)] == [
        ("CudaHostPinned", 1024),
        ("CudaUVM", 512),
        ("CudaHostPinned", 256),
    ]


@pytest.mark.parametrize("make", ["device_array", "managed_array", "pinned_array", "mapped_array"])
def test_a_block_lives_as_long_as_any_slice_of_it(gpu, make):
    with profiled() as result:
        part = getattr(gpu.cuda, make)(100)[10:20]
        gc.collect()
        kprof.mark("only the slice")
        del part
        gc.collect()
    assert kinds(result.events) == ["AllocateData", "Profile", "DeallocateData"]


def test_waits_are_fences_on_their_stream_or_whole_device(gpu):
    stream, event = gpu.cuda.stream(), gpu.cuda.event()
    with profiled() as result:
        gpu.spin[1, 1, stream](MS, gpu.x)
        line = next_line()
        with stream.auto_synchronize():
            pass
        event.synchronize()
        gpu.cuda.synchronize()
    assert [(e.name, e.dev_id) for e in events_of(result, BeginFenceEvent)] == [
        (f"stream.synchronize at {THIS_FILE}:{line}", stream_dev_id(stream)),
        (f"event.synchronize at {THIS_FILE}:{line + 2}", device_id("Cuda", 0, 0)),
        (f"cuda.synchronize at {THIS_FILE}:{line + 3}", device_id("Cuda", 0, 0)),
    ]
    assert result.row(f"stream.synchronize at {THIS_FILE}:{line}")["total_ns"] == MS - 5000


def test_each_signature_and_each_callee_is_compiled_once(gpu):
    cuda = gpu.cuda

    @kprof.kernel
    @cuda.jit(device=True)
    def twice(value):
        return 2 * value

    @cuda.jit
    def double(x):
        x[0] = twice(x[0]) + twice(x[1])

    with profiled() as result:
        for dtype in (np.float64, np.float32) * 2:
            double[1, 1](cuda.device_array(2, dtype))
    assert result.calls == {"double": 4}
    assert [result.row(name, "compile")["calls"] for name in ("double", "twice")] == [2, 2]
    assert len(rows_of_kind(result, "compile")) == 2


@pytest.mark.parametrize("auto", [True, False])
def test_an_annotated_kernel_is_one_kernel_however_it_is_launched(unhooked, auto):
    gpu, stream = unhooked, unhooked.cuda.stream()
    kernel = kprof.kernel("mine", bytes=10)(gpu.scale)
    with profiled(auto=auto) as result:
        kernel[1, 128](np.ones(12_800), 2.0)
        kernel[1, 128, stream, 0](gpu.x, 2.0)
        kernel.forall(128)(gpu.x, 2.0)
        kernel.specialize(gpu.x, 2.0)[1, 128](gpu.x, 2.0)
        kprof.kernel("mine", bytes=10)(gpu.scale[1, 128])(gpu.x, 2.0)
    (row,) = rows_of_kind(result, "for")
    assert (row["name"], row["calls"], row["bytes"], row["device_ns"]) == ("mine", 5, 50, 500_000)
    assert len(rows_of_kind(result, "copy")) == 2 * auto
    assert stream_dev_id(stream) in {time.dev_id for time in result.times}


def test_an_annotated_kernel_behaves_like_numbas_kernel(gpu):
    kernel = kprof.kernel(gpu.scale)
    assert isinstance(kernel, type(gpu.scale)) and kernel.signatures == gpu.scale.signatures
    assert tuple(kernel[2, 3].griddim) == (2, 1, 1)
    with pytest.raises(ValueError, match="launch configuration was not specified"):
        kernel(gpu.x, 2.0)
    with profiled(auto=False) as result:
        pickle.loads(pickle.dumps(kernel))[1, 128](gpu.x, 2.0)
    assert result.row(SCALE)["device_ns"] == 100_000


def test_launches_nest_inside_regions_and_blocks(gpu):
    with profiled() as result:
        kprof.region("phase")(kprof.kernel("named")(gpu.spin))[1, 1](MS, gpu.x)
        with kprof.kernel("block"):
            gpu.spin[1, 1](MS, gpu.x)
    assert result.shape == {"phase": {"named": {}}, "block": {SPIN: {}}}
    assert (result.row("block")["device_ns"], result.row(SPIN)["device_ns"]) == (None, MS)


def test_a_number_passed_as_the_stream_gets_numbas_own_error(gpu):
    with pytest.raises(Exception) as plain:
        gpu.spin[1, 1, 4096](MS, gpu.x)
    with profiled(), pytest.raises(plain.type) as recorded_error:
        gpu.spin[1, 1, 4096](MS, gpu.x)
    assert str(recorded_error.value) == str(plain.value)


def test_a_copy_to_the_host_reports_the_earlier_device_times(gpu):
    with profiled() as result:
        for _ in range(2):
            gpu.scale[1, 128](np.ones(128), 2.0)
        assert kinds(result.events).count("DeviceTime") == 6


def test_a_driver_that_kprof_cannot_read_causes_a_notice(gpu, monkeypatch, capsys):
    from numba.cuda.cudadrv.driver import driver

    monkeypatch.delitem(vars(driver), "lib")
    monkeypatch.setattr("kprof.integrations.cuda.driver._functions", {})
    kprof.fence()
    assert "Driver has no lib" in capsys.readouterr().err


def test_the_hooks_are_removed_when_the_last_recording_ends(unhooked):
    from numba.cuda import args, dispatcher
    from numba.cuda.cudadrv import driver

    def snapshot():
        modules = (args, dispatcher, driver)
        classes = [c for module in modules for c in vars(module).values() if inspect.isclass(c)]
        return [{k: id(v) for k, v in vars(owner).items()} for owner in (dispatcher, *classes)]

    before = snapshot()
    with profiled():
        assert snapshot() != before
    assert snapshot() == before


def test_a_changed_numba_causes_one_notice_and_the_other_hooks_still_work(
    unhooked, monkeypatch, capsys
):
    from numba.cuda import args
    from numba.cuda.cudadrv import driver

    gpu, to_device = unhooked, args.In.to_device
    monkeypatch.setattr(args.In, "to_device", lambda self, r, s, new=1: to_device(self, r, s))
    monkeypatch.setattr(driver.Context, "synchronize", lambda self: None)
    monkeypatch.delattr(driver.Context, "mempin")
    for _ in range(2):
        with profiled() as result:
            gpu.scale[1, 128](gpu.cuda.In(np.ones(128)), 2.0)
        assert result.row(SCALE)["device_ns"] == 100_000
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.endswith(
        "In.to_device takes (self, r, s, new); Context.mempin is missing; "
        "Context.synchronize does not call cuCtxSynchronize"
    )


def test_with_per_thread_default_streams_the_legacy_stream_is_not_touched(gpu, monkeypatch):
    from numba.cuda.cudadrv import driver

    monkeypatch.setenv("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    monkeypatch.setattr(driver.config, "CUDA_PER_THREAD_DEFAULT_STREAM", 1)
    monkeypatch.setattr(
        "kprof.integrations.cuda.streams._default_handle", _default_handle.__wrapped__
    )
    streams, record = [], gpu.stub.cuEventRecord
    monkeypatch.setattr(gpu.stub, "cuEventRecord", lambda e, s: streams.append(s) or record(e, s))
    with profiled():
        gpu.spin[1, 1](MS, gpu.x)
    assert streams[-2:] == [2, 2] and not {0, 1} & set(streams)
