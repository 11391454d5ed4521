"""All that kprof knows of numba.cuda's insides, which has no public hooks.

There are three variants: numba-cuda, numba's built-in target, and the simulator of either. Each
entry names what it patches and the parameters it expects, and `hooks` checks both.
"""

import ctypes
import os
import sys
from typing import Any, NamedTuple

_DRIVER = "numba.cuda.cudadrv.driver"
_DISPATCHER = "numba.cuda.dispatcher"
_FAKE = "numba.cuda.simulator"
_FAKE_ARRAYS = f"{_FAKE}.cudadrv.devicearray"
_HINTS = ("In", "Out", "InOut")


class Point(NamedTuple):
    """A function to stand in for. `role` says which of kprof's does."""

    role: str
    module: str
    path: str
    parameters: str | None  # None for one that has no signature, or whose arguments are not read
    also_in: str | None = None  # a module that exports it too


class DriverPoint(NamedTuple):
    """A function of the driver API, and one of numba's that must be seen to call it."""

    role: str
    name: str
    caller: str


def points() -> list[Point]:
    if simulated():
        return _simulator_points()
    hints = ("In", "Out") if _is_package() else _HINTS
    found = [
        Point("launch", _DISPATCHER, "_LaunchConfiguration.__call__", "self, *args"),
        *(Point("hint", "numba.cuda.args", f"{h}.to_device", "self, retr, stream") for h in hints),
        Point("Cuda", _DRIVER, "Context.memalloc", None),
        Point("CudaUVM", _DRIVER, "Context.memallocmanaged", None),
        Point("CudaHostPinned", _DRIVER, "Context.memhostalloc", None),
        Point("CudaHostPinned", _DRIVER, "Context.mempin", None),
        Point("reset", _DRIVER, "Device.reset", "self"),
    ]
    if _launches_through_core():
        found.append(
            Point("core launch", _DISPATCHER, "launch", "stream, config, kernel, *kernel_args")
        )
    return found


def driver_points() -> list[DriverPoint]:
    if simulated():
        return []
    copiers = {"HtoD": "host_to_device", "DtoH": "device_to_host", "DtoD": "device_to_device"}
    found = [
        DriverPoint("device wait", "cuCtxSynchronize", "Context.synchronize"),
        DriverPoint("stream wait", "cuStreamSynchronize", "Stream.synchronize"),
        DriverPoint("event wait", "cuEventSynchronize", "Event.synchronize"),
    ]
    for suffix in ("", "Async"):
        found += [DriverPoint(way, f"cuMemcpy{way}{suffix}", by) for way, by in copiers.items()]
        found.append(DriverPoint("fill", f"cuMemsetD8{suffix}", "device_memset"))
    if not _launches_through_core():
        for name in ("cuLaunchKernel", "cuLaunchCooperativeKernel"):
            found.append(DriverPoint("driver launch", name, "launch_kernel"))
    return found


def compile_points() -> list[Point]:
    if simulated():
        return []
    return [
        Point("kernel", _DISPATCHER, "CUDADispatcher.compile", "self, sig"),
        Point("callee", _DISPATCHER, "CUDADispatcher.compile_device", "self, args, return_type"),
        Point("overload", _DISPATCHER, "CUDADispatcher.add_overload", None),
        Point("cache", _DISPATCHER, "CUDACache.load_overload", None),
    ]


def _simulator_points() -> list[Point]:
    module = f"{_FAKE}.args" if _is_package() else "numba.cuda.args"
    copying = "self, ary, stream"
    return [
        Point("fake launch", f"{_FAKE}.kernel", "FakeCUDAKernel.__call__", "self, *args"),
        Point("fake shape", f"{_FAKE}.kernel", "FakeCUDAKernel.__getitem__", "self, configuration"),
        *(Point("hint", module, f"{hint}.to_device", "self, retr, stream") for hint in _HINTS),
        Point("fake to_device", _FAKE_ARRAYS, "to_device", "ary, stream, copy, to", "numba.cuda"),
        Point("fake Cuda", _FAKE_ARRAYS, "device_array", None, "numba.cuda"),
        Point("fake CudaHostPinned", _FAKE_ARRAYS, "pinned_array", None, "numba.cuda"),
        Point("fake CudaHostPinned", _FAKE_ARRAYS, "mapped_array", None, "numba.cuda"),
        Point("fake copy in", _FAKE_ARRAYS, "FakeCUDAArray.copy_to_device", copying),
        Point("fake copy out", _FAKE_ARRAYS, "FakeCUDAArray.copy_to_host", copying),
        Point("device wait", f"{_FAKE}.api", "synchronize", "", "numba.cuda"),
        Point("stream wait", f"{_FAKE}.api", "stream.synchronize", "self"),
        Point("fake auto wait", f"{_FAKE}.api", "stream.auto_synchronize", "self"),
        Point("event wait", f"{_FAKE}.api", "Event.synchronize", "self"),
    ]


def lookup(module: str, path: str) -> Any:
    """Return something in a module that is loaded already, or None."""
    found: Any = sys.modules.get(module)
    for name in filter(None, path.split(".")):
        found = getattr(found, name, None)
    return found


def driver_class() -> Any:
    """Return the class whose `__getattr__` makes each function of the driver API, or None."""
    found = lookup(_DRIVER, "Driver")
    return found if hasattr(found, "__getattr__") else None


def calls(point: DriverPoint) -> bool:
    return point.name in _names_in(lookup(_DRIVER, point.caller))


def _launches_through_core() -> bool:
    return "launch" in _names_in(lookup(_DISPATCHER, "_Kernel.launch"))


def _names_in(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return tuple(getattr(getattr(function, "__code__", None), "co_names", ()))


def _is_package() -> bool:
    return bool(lookup("numba.cuda", "implementation") == "NVIDIA")


def is_loaded() -> bool:
    return _DISPATCHER in sys.modules


def simulated() -> bool:
    return "numba.cuda.simulator_init" in sys.modules


def _started_driver() -> dict[str, Any]:
    """Return the attributes of numba's driver. Asking it for a missing one would start it."""
    attributes = getattr(getattr(sys.modules.get(_DRIVER), "driver", None), "__dict__", {})
    return attributes if attributes.get("pid") == os.getpid() else {}


def driver_problems() -> list[str]:
    """Say what numba's driver lacks, of that which tells us whether it runs, and for whom."""
    attributes = getattr(lookup(_DRIVER, "driver"), "__dict__", {})
    needed = ["pid", "devices", *([] if attributes.get("initialization_error") else ["lib"])]
    return [] if simulated() else [f"Driver has no {n}" for n in needed if n not in attributes]


def started_library() -> ctypes.CDLL | None:
    library = _started_driver().get("lib")
    return library if isinstance(library, ctypes.CDLL) else None


def contexts_in_use() -> list[tuple[int, Any]]:
    """Return the number of each device that has a context, and that context's handle."""
    devices = sorted(dict(_started_driver().get("devices", {})).items())
    contexts = [(number, vars(device).get("primary_context")) for number, device in devices]
    return [(int(number), context.handle) for number, context in contexts if context is not None]


def default_is_per_thread() -> bool:
    if _is_package() or lookup(_DRIVER, "USE_NV_BINDING"):
        return os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") not in ("", "0")
    return bool(lookup(_DRIVER, "config.CUDA_PER_THREAD_DEFAULT_STREAM"))


def launch_facts(configuration: Any) -> tuple[Any, Any, Any, Any]:
    """Return the function, grid, block and stream of `kernel[grid, block, stream]`."""
    function = configuration.dispatcher.py_func
    grid, block = tuple(configuration.griddim), tuple(configuration.blockdim)
    return function, grid, block, configuration.stream


def fake_launch_facts(kernel: Any) -> tuple[Any, Any, Any] | None:
    """Return the function, grid and block, unless this is a call from inside a kernel."""
    inside = kernel._device or lookup(f"{_FAKE}.kernel", "_kernel_context")
    if inside or not kernel.grid_dim:
        return None
    return kernel.fn, tuple(kernel.grid_dim), tuple(kernel.block_dim)


def fake_storage(array: Any) -> Any:
    """Return the NumPy array inside a simulated device array, or else `array` itself."""
    return getattr(array, "_ary", array)


def memory_facts(memory: Any) -> tuple[object, int, int]:
    """Return an allocation's owner, which lives while any slice does; its address and size."""
    address = getattr(memory, "host_pointer", None) or memory.device_pointer
    return getattr(memory, "owner", memory), int(getattr(address, "value", address)), memory.size


def is_host_array(value: Any) -> bool:
    numpy = sys.modules["numpy"]
    host = isinstance(value, (numpy.ndarray, numpy.void))
    return host and not getattr(value, "__cuda_memory__", False)  # mapped and managed are both


def kind_of(target: object) -> str | None:
    """Say whether this is a "kernel", a "launch" such as `kernel[grid, block]`, or neither."""
    for base in target.__class__.__mro__:
        if base.__module__.startswith("numba.cuda."):
            if base.__name__ in ("CUDADispatcher", "FakeCUDAKernel"):
                return "kernel"
            if base.__name__ in ("_LaunchConfiguration", "ForAll"):
                return "launch"
    return None
