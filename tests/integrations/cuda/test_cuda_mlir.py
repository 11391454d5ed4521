"""numba-cuda-mlir's real compiler and launcher, on the stub driver.

Run these with `-p support.on_mlir`.
"""

import inspect
import math
import os
import types

import numpy as np
import pytest

import kprof
from kprof.events import DataEvent
from support import cuda_stub
from support.cuda_helpers import profiled, quiet_numba, rows_of_kind
from support.helpers import MS, Result, next_line

pytestmark = [pytest.mark.mlir, quiet_numba]
KERNEL_NS = 3 * MS
cuda = None  # set by `gpu`, since the stub must be installed before this is imported


def scale(x, factor):
    i = cuda.grid(1)
    if i < x.size:
        x[i] *= factor


def double(value):
    return 2 * value


@pytest.fixture
def gpu(stub, _kept={}):  # noqa: B006
    """A compiled kernel `scale`, and a device array `x`."""
    global cuda
    from numba_cuda_mlir import cuda

    kernel = _kept.setdefault("scale", cuda.jit(scale))
    x = cuda.to_device(np.ones(128))
    kernel[1, 128](x, 1.0)
    stub.reset()
    stub.kernel_ns = KERNEL_NS
    return types.SimpleNamespace(scale=kernel, x=x)


def times(row):
    return row["calls"], row["device_calls"], row["device_ns"]


def test_a_launch_has_its_name_source_shape_and_device_time_and_adds_no_wait(stub, gpu):
    with profiled() as result:
        gpu.scale[2, 64](gpu.x, 2.0)
        gpu.scale.forall(128, 64)(gpu.x, 2.0)
    row = result.row(f"{__name__}.scale")
    assert times(row) == (2, 2, 2 * KERNEL_NS)
    assert (row["space"], row["file"]) == ("Cuda", __file__)
    assert (row["grid"], row["block"]) == ([2, 1, 1], [64, 1, 1])
    assert (len(stub.kernels), stub.waits) == (2, [])


def test_a_first_launch_has_compiling_and_loading_out_of_its_device_time(stub, gpu, capsys):
    helper = cuda.jit(device=True, inline="never")(double)

    @cuda.jit
    def first(x):
        x[0] = helper(x[0])

    stub.lazy_ns = 20 * MS
    with profiled() as result:
        for _ in range(2):
            first[1, 1](gpu.x)
    assert times(result.row("first")) == (2, 2, 2 * KERNEL_NS)
    compiled = [
        (row["name"].split(".")[-1], row["calls"]) for row in rows_of_kind(result, "compile")
    ]
    assert sorted(compiled) == [("double", 1), ("first", 1)]
    assert (first._module_setup_callbacks, capsys.readouterr().err) == ([], "")


def test_events_go_on_the_launchs_own_stream(stub, gpu):
    streams = [cuda.stream(), cuda.stream()]
    with profiled() as result:
        for stream in streams:
            gpu.scale[1, 128, stream](gpu.x, 2.0)
    first, second = stub.kernels
    assert second.start < first.end
    assert [event.device_ns for event in result.times] == [KERNEL_NS] * 2


def test_host_arguments_show_as_implicit_copies(gpu):
    with profiled() as result:
        gpu.scale[1, 128](np.ones(128), 2.0)
        gpu.scale[1, 128](cuda.In(np.ones(128)), 2.0)
    copies = {
        r["name"].split(": ")[1]: (r["calls"], r["bytes"]) for r in rows_of_kind(result, "copy")
    }
    assert copies == {"x to device": (2, 2048), "x to host": (1, 1024)}
    assert times(result.row(f"{__name__}.scale")) == (2, 2, 2 * KERNEL_NS)
    assert "implicit-copy" in [finding["code"] for finding in result["findings"]]


def test_a_record_that_the_launcher_copies_itself_is_counted(stub, gpu):
    @cuda.jit
    def move(point):
        point.x += point.y

    with profiled() as result:
        move[1, 1](np.ones(1, [("x", "f8"), ("y", "f8")])[0])
    copies = {
        r["name"].split(": ")[1]: (r["bytes"], r["device_ns"]) for r in rows_of_kind(result, "copy")
    }
    assert copies == {"point to device": (16, None), "point to host": (16, None)}
    assert [work.name for work in stub.work if work.kind == "copy"] == ["HtoD", "DtoH"]


def test_copies_allocations_and_waits_are_named_by_the_programs_line(gpu):
    with profiled() as result:
        line = next_line()
        cuda.to_device(np.ones(1000)).copy_to_host(), cuda.synchronize()
    site = f"test_cuda_mlir.py:{line}"
    for direction in ("device", "host"):
        assert result.row(f"copy to {direction} at {site}")["bytes"] == 8000
    assert result.row(f"cuda.synchronize at {site}")["kind"] == "fence"
    blocks = {(e.alloc.space, e.alloc.name) for e in result.events if isinstance(e, DataEvent)}
    assert ("Cuda", site) in blocks


@pytest.mark.parametrize("auto", [False, True])
def test_an_annotated_kernel_is_one_kernel_however_it_is_launched(gpu, auto):
    named = kprof.kernel("named", bytes=100)(gpu.scale)
    with profiled(auto=auto) as result:
        named[1, 128](gpu.x, 2.0)
        named.forall(128, 64)(gpu.x, 2.0)
        named.configure(1, 128)(gpu.x, 2.0)
        kprof.kernel("named", bytes=100)(gpu.scale[1, 128])(gpu.x, 2.0)
    (row,) = rows_of_kind(result, "for")
    assert (row["name"], row["bytes"], times(row)) == ("named", 400, (4, 4, 4 * KERNEL_NS))


def test_a_kernel_can_call_an_annotated_device_function(stub, gpu):
    helper = kprof.kernel(cuda.jit(device=True)(double))

    @cuda.jit
    def caller(x):
        x[0] = helper(x[0])

    caller[1, 1](gpu.x)
    assert len(stub.kernels) == 1


def test_fence_waits_for_the_device(stub, gpu):
    gpu.scale[1, 128](gpu.x, 2.0)
    kprof.fence()
    assert stub.now >= stub.kernels[0].end


def test_a_refused_launch_raises_as_it_would_and_has_no_device_time(gpu):
    with profiled() as result, pytest.raises(Exception, match="Failed to launch"):
        gpu.scale[1, 2048](gpu.x, 2.0)
    assert result.row(f"{__name__}.scale")["device_ns"] is None


def test_the_cuda_space_compiles_and_queues_every_pattern(stub, gpu):
    space = kprof.Cuda(stream=cuda.stream())
    x, counts = kprof.View.wrap("x", gpu.x, space), kprof.View("counts", 128, np.int64, space)
    helper = cuda.jit(device=True)(double)

    def body(i, gains):
        x[i] = helper(x[math.floor(x[i])]) * gains[1] + np.sign(x[i]) + np.sqrt(1j * x[i]).real
        kprof.atomic_add(counts, 0, np.floor(counts[i]))

    with profiled() as result:
        kprof.parallel_for("for", 128, body, (1, 2.0))
        total, found = kprof.parallel_reduce(
            "reduce", 128, lambda i: (x[i], x[i] > 0), op=("sum", "max")
        )
        kprof.parallel_scan("scan", 128, lambda i: counts[i], out=counts)
        kprof.deep_copy(x, 1.5)
        kprof.deep_copy(counts, np.arange(128))
    assert (total.dtype, found.dtype) == (np.float64, np.bool_)
    device_ns = [result.row(name)["device_ns"] for name in ("for", "reduce", "scan")]
    assert device_ns == [KERNEL_NS, 2 * KERNEL_NS, 2 * KERNEL_NS]
    assert {work.stream for work in stub.kernels} == {int(space.stream)}
    assert np.asarray(counts).tolist() == list(range(128))


def test_atomic_add_counts_a_negative_index_from_the_end(stub, gpu):
    stub.run_kernels()
    bins = kprof.View("bins", (2, 3), space=kprof.Cuda())
    kprof.parallel_for("count", 10, lambda i: kprof.atomic_add(bins, (-1, -1 - i % 2), 0.5))
    assert np.asarray(bins).tolist() == [[0, 0, 0], [0, 2.5, 2.5]]


def test_doctor_runs_a_kernel_as_the_first_that_a_process_compiles(script, run_main):
    source = """
        from support import cuda_stub

        cuda_stub.install().run_kernels()
        import numba_cuda_mlir.cuda
    """
    script(source, "site/sitecustomize.py")
    path = os.pathsep.join([os.path.abspath("site"), cuda_stub.ENV["PYTHONPATH"]])
    done = run_main("doctor", env=cuda_stub.ENV | {"PYTHONPATH": path})
    assert "compiled with numba-cuda-mlir, and ran correctly" in done.stdout


def test_a_body_that_cannot_be_compiled_is_reported_at_its_line(gpu):
    def body(i, x):
        x[i] = x.missing

    with pytest.raises(kprof.spaces.CompileError, match=r"x\[i\] = x.missing"):
        kprof.parallel_for("for", 128, body, kprof.View("x", 128, space=kprof.Cuda()))


def test_an_unmodified_program_is_profiled_without_numba_being_imported(cli, script):
    source = """
        import sys
        from support import cuda_stub
        stub = cuda_stub.install()
        from numba_cuda_mlir import cuda

        @cuda.jit(cache=True)
        def idle(steps):
            pass

        stub.kernel_ns = 7_000_000
        assert "cuInit" not in stub.calls
        idle[128, 1](3)  # the first use of the driver
        cuda.synchronize()
        assert "numba" not in sys.modules and stub.misuse == []
    """
    name = script(inspect.cleandoc(source))
    for hits in (0, 1):
        done = cli("run", "--force", "-o", "t.kprof", name, env=cuda_stub.ENV)
        assert done.returncode == 0 and done.stderr.startswith("\nkprof: python"), done.stderr
        result = Result("t.kprof")
        assert times(result.row("idle")) == (1, 1, 7 * MS)
        assert result.row("idle", "compile")["cached"] == hits
        assert "unrecorded-gpu" not in result.codes
    assert "numba_cuda_mlir" in result["meta"]["versions"]


def test_numba_cuda_is_profiled_in_the_same_process(gpu):
    from support import cuda_kernels

    y = cuda_kernels.warmed_up()
    with profiled() as result:
        cuda_kernels.scale[1, 128](y, 2.0)
        gpu.scale[1, 128](gpu.x, 2.0)
    assert [times(row) for row in rows_of_kind(result, "for")] == [(1, 1, KERNEL_NS)] * 2
