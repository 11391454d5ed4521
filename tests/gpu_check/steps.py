"""The steps that need no pytest: `python -m gpu_check.steps FUNCTION [--stub]`."""

import ctypes
import subprocess
import sys
import tempfile
import traceback
from ctypes import byref, c_int, c_uint64, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import kprof
from gpu_check import FAILED, NOT_RUN, PASSED, RUNNING, send
from kprof.core.backend import engine

ON_STUB = "--stub" in sys.argv
_CAN_SAMPLE_LINES = all(map(find_spec, ["capstone", "elftools"]))  # few GPU nodes have these
_CAPTURE_MODE_GLOBAL = 0


def _driver(name, *args):
    code = ctypes.CDLL("libcuda.so.1")[name](*args)
    assert code == 0, f"{name} returned CUDA error {code}"


def describe_device():
    from numba import cuda  # first, so that the Cuda space uses it too, and not numba-cuda-mlir

    build = {"version": kprof.__version__, "engine": engine.NAME, "lines": _CAN_SAMPLE_LINES}
    send("machine", kprof=build)
    try:
        kprof.Cuda()
    except RuntimeError as error:
        sys.exit(str(error).partition(". Use ")[0])  # the rest advises running without a GPU
    device, version = cuda.get_current_device(), c_int()
    _driver("cuDriverGetVersion", byref(version))
    kernel_module = Path("/proc/driver/nvidia/version")
    send(
        "machine",
        card=device.name.decode() if isinstance(device.name, bytes) else device.name,
        compute_capability="{}.{}".format(*device.compute_capability),
        memory_bytes=int(cuda.current_context().get_memory_info().total),
        devices=kprof.Cuda.count(),
        driver=kernel_module.read_text().splitlines()[0] if kernel_module.exists() else None,
        driver_cuda_version=f"{version.value // 1000}.{version.value % 1000 // 10}",
        numba_cuda_target=cuda.implementation,
    )


def check_unmodified_program():
    with tempfile.TemporaryDirectory() as folder:
        trace, program = Path(folder, "t.kprof"), Path(__file__).with_name("program.py")
        command = [sys.executable, "-m", "kprof", "run", "-o", trace]
        command += [*["--no-lines"] * (not _CAN_SAMPLE_LINES), program, *["--stub"] * ON_STUB]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        rows = kprof.load(trace).summary().to_dict()["rows"]
    (kernel,) = (row for row in rows if row["kind"] == "for")
    assert (kernel["name"], kernel["calls"], kernel["device_calls"]) == ("double", 5, 5), kernel
    assert kernel["device_ns"] > 0, kernel
    assert [row["bytes"] for row in rows if row["kind"] == "copy"] == [800_000] * 2, rows


def _square(i, x):
    x[i] = i * i


def _element(i, x):
    return x[i]


def check_patterns():
    from numba import cuda  # noqa: F401  (as in describe_device)

    n, space = 300_001, kprof.Cuda()
    x, sums = (kprof.View(name, n, np.int64, space) for name in ("x", "sums"))
    expected = np.arange(n) ** 2
    kprof.parallel_for("square", n, _square, x)
    np.testing.assert_array_equal(np.asarray(x), expected)
    np.testing.assert_equal(kprof.parallel_reduce("sum", n, _element, x), expected.sum())
    kprof.parallel_scan("sums", n, _element, x, out=sums, inclusive=True)
    np.testing.assert_array_equal(np.asarray(sums), expected.cumsum())


def _add_one(x):
    x[0] += 1


def check_graph_capture():
    from numba import cuda

    stream, x, graph, executable = cuda.stream(), cuda.to_device([0]), c_void_p(), c_void_p()
    launch, handle = cuda.jit(_add_one)[1, 1, stream], c_void_p(int(stream))
    with kprof.record():
        launch(x)
        _driver("cuStreamBeginCapture_v2", handle, _CAPTURE_MODE_GLOBAL)
        try:
            launch(x)
            kprof.fence()
        finally:
            _driver("cuStreamEndCapture", handle, byref(graph))
        _driver("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        for _ in range(3):
            _driver("cuGraphLaunch", executable, handle)
        stream.synchronize()
    np.testing.assert_equal(x[0], 4)


def check_basics():
    checks = {
        "kprof run gives an unmodified program's kernels and copies": check_unmodified_program,
        "parallel_for, parallel_reduce and parallel_scan agree with NumPy": check_patterns,
        "a graph that is captured during a recording can be launched": check_graph_capture,
    }
    for name in checks:
        send("check", name=name, result=NOT_RUN, detail="its step ended before it")
    for name, check in checks.items():
        send("check", name=name, result=RUNNING, detail="")
        try:
            check()
        except Exception:
            send("check", name=name, result=FAILED, detail=traceback.format_exc())
        else:
            send("check", name=name, result=PASSED, detail="")


def measure_figures():
    from benchmarks import gpu as benchmark

    if ON_STUB:
        benchmark.N, benchmark.ROUNDS, benchmark.LAUNCHES = 1 << 12, 1, 2
    for figure in benchmark.run():
        if ON_STUB:  # neither its fake clock nor the CPU's speed can meet or miss a goal
            figure = figure._replace(measure=f"{figure.measure} (stub, not a GPU)", met=None)
        send("figure", **figure._asdict())


if __name__ == "__main__":
    step = globals()[sys.argv[1]]
    if ON_STUB:
        from support import cuda_stub

        with cuda_stub.in_use() as stub:
            stub.run_kernels()
            step()
    else:
        step()
