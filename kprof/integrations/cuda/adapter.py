"""Every private detail of numba.cuda that kprof relies on. numba.cuda has no public hooks.

There are four variants: the numba-cuda package, numba's built-in target, the simulator of either,
and numba-cuda-mlir. That one has its own import name and launcher, and a copy of numba-cuda's
driver module. A program can import it beside any of the others.

Each patch point names a function and the parameters that it should have, and `hooks` checks both.
"""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

# The packages that a program imports as `cuda`.
NUMBA, MLIR = "numba.cuda", "numba_cuda_mlir.cuda"

_DRIVER = "numba.cuda.cudadrv.driver"
_DRIVERS = {NUMBA: _DRIVER, MLIR: "numba_cuda_mlir.numba_cuda.cudadrv.driver"}
_MLIR_DISPATCHER = "numba_cuda_mlir.descriptor"
_DISPATCHER = "numba.cuda.dispatcher"
_SIMULATOR = "numba.cuda.simulator"
_SIMULATOR_ARRAYS = f"{_SIMULATOR}.cudadrv.devicearray"
_HINTS = ("In", "Out", "InOut")


class PatchPoint(NamedTuple):
    """A function of numba.cuda to patch. `role` is the key of the hook that replaces it."""

    role: str
    module: str
    path: str
    # The expected parameters. None skips the check, for a function that has no signature or whose
    # arguments the hook does not read.
    parameters: str | None
    also_in: str | None = None  # another module that exports the function, and is patched too


class DriverPoint(NamedTuple):
    """A function of the CUDA driver API to patch.

    `caller` is a function of numba's driver module. If its code does not mention `name`, this
    version of numba would bypass the patch.
    """

    role: str
    name: str
    caller: str


def imported_packages() -> list[str]:
    """Return those of NUMBA and MLIR that the program has imported."""
    return [package for package in _DRIVERS if package in sys.modules]


def points(package: str) -> list[PatchPoint]:
    """Return the functions to patch for launches, array arguments, allocations and resets."""
    if package == MLIR:
        return _mlir_points()
    if simulated():
        return _simulator_points()
    hints = ("In", "Out") if _is_numba_cuda_package() else _HINTS
    result = [
        PatchPoint("launch", _DISPATCHER, "_LaunchConfiguration.__call__", "self, *args"),
        *(
            PatchPoint("hint", "numba.cuda.args", f"{hint}.to_device", "self, retr, stream")
            for hint in hints
        ),
        *_memory_points(_DRIVER),
    ]
    if _launches_through_core():
        result += [
            PatchPoint(
                "core launch", _DISPATCHER, "launch", "stream, config, kernel, *kernel_args"
            ),
            PatchPoint("core stream", _DRIVER, "_to_core_stream", "stream"),
        ]
    return result


def _memory_points(driver: str) -> list[PatchPoint]:
    """Return the functions of a driver module that allocate memory, or free all of it."""
    return [
        PatchPoint("Cuda", driver, "Context.memalloc", None),
        PatchPoint("CudaUVM", driver, "Context.memallocmanaged", None),
        PatchPoint("CudaHostPinned", driver, "Context.memhostalloc", None),
        PatchPoint("CudaHostPinned", driver, "Context.mempin", None),
        PatchPoint("reset", driver, "Device.reset", "self"),
    ]


def _mlir_points() -> list[PatchPoint]:
    """Return the functions to patch in numba-cuda-mlir, those for compilation included."""
    importlib.import_module(_MLIR_DISPATCHER)  # its first `cuda.jit` would do this
    functions: list[tuple[str, str, str | None]] = [
        ("mlir launch", "_ArgMarshaller.__call__", "self, *args"),
        ("mlir argument", "_ArgMarshaller._maybe_copy_to_device_item", "self, arg"),
        ("mlir launcher", "_ArgMarshaller._launch", "self, argtypes, launch_args, launch_values"),
        ("mlir compile and load", "MLIRDispatcher._compile_impl", None),
        ("mlir compile", "MLIRDispatcher._compile_public", "self, sig, abi_info, output"),
        ("mlir compile", "MLIRDispatcher._compile_device_callee", "self, sig, abi_name"),
    ]
    return [
        *(PatchPoint(role, _MLIR_DISPATCHER, path, expected) for role, path, expected in functions),
        *_memory_points(_DRIVERS[MLIR]),
    ]


def driver_points(package: str) -> list[DriverPoint]:
    """Return the driver functions to patch for waits, copies, fills and launches."""
    if package == NUMBA and simulated():
        return []
    copiers = {"HtoD": "host_to_device", "DtoH": "device_to_host", "DtoD": "device_to_device"}
    result = [
        DriverPoint("device wait", "cuCtxSynchronize", "Context.synchronize"),
        DriverPoint("stream wait", "cuStreamSynchronize", "Stream.synchronize"),
        DriverPoint("event wait", "cuEventSynchronize", "Event.synchronize"),
    ]
    for suffix in ("", "Async"):
        result += [
            DriverPoint(direction, f"cuMemcpy{direction}{suffix}", caller)
            for direction, caller in copiers.items()
        ]
        result.append(DriverPoint("fill", f"cuMemsetD8{suffix}", "device_memset"))
    if package == NUMBA and not _launches_through_core():
        for name in ("cuLaunchKernel", "cuLaunchCooperativeKernel"):
            result.append(DriverPoint("driver launch", name, "launch_kernel"))
    return result


def compile_points() -> list[PatchPoint]:
    """Return the functions of numba.cuda to patch for compilation."""
    if simulated():
        return []
    return [
        PatchPoint("kernel", _DISPATCHER, "CUDADispatcher.compile", "self, sig"),
        PatchPoint(
            "callee", _DISPATCHER, "CUDADispatcher.compile_device", "self, args, return_type"
        ),
        PatchPoint("overload", _DISPATCHER, "CUDADispatcher.add_overload", None),
        PatchPoint("cache", _DISPATCHER, "CUDACache.load_overload", None),
    ]


def _simulator_points() -> list[PatchPoint]:
    """Return the functions to patch when numba's simulator is in use."""
    module = f"{_SIMULATOR}.args" if _is_numba_cuda_package() else "numba.cuda.args"
    copying = "self, ary, stream"
    return [
        PatchPoint(
            "simulated launch", f"{_SIMULATOR}.kernel", "FakeCUDAKernel.__call__", "self, *args"
        ),
        PatchPoint(
            "simulated shape",
            f"{_SIMULATOR}.kernel",
            "FakeCUDAKernel.__getitem__",
            "self, configuration",
        ),
        *(PatchPoint("hint", module, f"{hint}.to_device", "self, retr, stream") for hint in _HINTS),
        PatchPoint(
            "simulated to_device",
            _SIMULATOR_ARRAYS,
            "to_device",
            "ary, stream, copy, to",
            "numba.cuda",
        ),
        PatchPoint("simulated Cuda", _SIMULATOR_ARRAYS, "device_array", None, "numba.cuda"),
        PatchPoint(
            "simulated CudaHostPinned", _SIMULATOR_ARRAYS, "pinned_array", None, "numba.cuda"
        ),
        PatchPoint(
            "simulated CudaHostPinned", _SIMULATOR_ARRAYS, "mapped_array", None, "numba.cuda"
        ),
        PatchPoint("simulated copy in", _SIMULATOR_ARRAYS, "FakeCUDAArray.copy_to_device", copying),
        PatchPoint("simulated copy out", _SIMULATOR_ARRAYS, "FakeCUDAArray.copy_to_host", copying),
        PatchPoint("device wait", f"{_SIMULATOR}.api", "synchronize", "", "numba.cuda"),
        PatchPoint("stream wait", f"{_SIMULATOR}.api", "stream.synchronize", "self"),
        PatchPoint("simulated auto wait", f"{_SIMULATOR}.api", "stream.auto_synchronize", "self"),
        PatchPoint("event wait", f"{_SIMULATOR}.api", "Event.synchronize", "self"),
    ]


def lookup(module: str, path: str) -> Any:
    """Return the attribute at the dotted `path` in `module`, or None. It imports nothing."""
    value: Any = sys.modules.get(module)
    for name in filter(None, path.split(".")):
        value = getattr(value, name, None)
    return value


def driver_class(package: str) -> Any:
    """Return the class whose `__getattr__` makes each function of the driver API, or None."""
    cls = lookup(_DRIVERS[package], "Driver")
    return cls if hasattr(cls, "__getattr__") else None


def is_called_by_numba(package: str, point: DriverPoint) -> bool:
    """Whether numba's `point.caller` refers to the driver function."""
    return point.name in _names_in(lookup(_DRIVERS[package], point.caller))


def _launches_through_core() -> bool:
    """Whether kernels are launched through cuda.core, as in recent versions of numba-cuda."""
    return "launch" in _names_in(lookup(_DISPATCHER, "_Kernel.launch"))


def _names_in(function: Any) -> tuple[str, ...]:
    """Return the global and attribute names that a function's code uses."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return tuple(getattr(getattr(function, "__code__", None), "co_names", ()))


def _is_numba_cuda_package() -> bool:
    """Whether numba.cuda comes from NVIDIA's numba-cuda package."""
    return bool(lookup("numba.cuda", "implementation") == "NVIDIA")


def is_loaded() -> bool:
    return _DISPATCHER in sys.modules or MLIR in sys.modules


def simulated() -> bool:
    return "numba.cuda.simulator_init" in sys.modules


def _driver_attributes(package: str) -> dict[str, Any]:
    """Return the attributes of a package's driver object.

    They are read from its `__dict__`, because `getattr` for a missing one would start the driver.
    """
    return getattr(lookup(_DRIVERS[package], "driver"), "__dict__", {})


def _started_drivers() -> list[dict[str, Any]]:
    """Return the attributes of each driver object that this process has started."""
    drivers = map(_driver_attributes, _DRIVERS)
    return [attributes for attributes in drivers if attributes.get("pid") == os.getpid()]


def driver_problems(package: str) -> list[str]:
    """Return a message for each missing driver attribute that kprof needs.

    Those attributes show whether the driver has started, and in which process.
    """
    if package == NUMBA and simulated():
        return []
    attributes = _driver_attributes(package)
    needed = ["pid", "devices"]
    if not attributes.get("initialization_error"):
        needed.append("lib")
    return [f"Driver has no {name}" for name in needed if name not in attributes]


def started_library() -> ctypes.CDLL | None:
    """Return the driver's shared library, or None unless this process has started the driver."""
    libraries = (attributes.get("lib") for attributes in _started_drivers())
    return next((library for library in libraries if isinstance(library, ctypes.CDLL)), None)


def contexts_in_use() -> list[tuple[int, Any]]:
    """Return the number of each device that has a context, and that context's handle."""
    handles = {  # both packages use a device's one primary context
        int(number): context.handle
        for attributes in _started_drivers()
        for number, device in dict(attributes.get("devices", {})).items()
        if (context := vars(device).get("primary_context")) is not None
    }
    return sorted(handles.items())


def default_is_per_thread() -> bool:
    """Whether stream 0 means the per-thread default stream, rather than the legacy one."""
    if _is_numba_cuda_package() or MLIR in sys.modules or lookup(_DRIVER, "USE_NV_BINDING"):
        return os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") not in ("", "0")
    return bool(lookup(_DRIVER, "config.CUDA_PER_THREAD_DEFAULT_STREAM"))


def launch_details(configuration: Any) -> tuple[Any, Any, Any, Any]:
    """Return the function, grid, block and stream of `kernel[grid, block, stream]`."""
    function = configuration.dispatcher.py_func
    grid, block = tuple(configuration.griddim), tuple(configuration.blockdim)
    return function, grid, block, configuration.stream


def mlir_launch_details(configuration: Any) -> tuple[Any, Any, Any]:
    """Return the function, grid and block of numba-cuda-mlir's `kernel[grid, block]`."""
    shape = configuration._available_launch_config
    return configuration._dispatcher.py_func, tuple(shape["grid"]), tuple(shape["block"])


def mlir_stream(configuration: Any, args: Sequence[Any]) -> Any:
    """Return the stream that numba-cuda-mlir's launcher will use, as a handle or an object.

    If the launch names none, that is the current stream of the library whose arrays it is given.
    """
    stream = configuration._launch_stream
    if stream is not None:
        return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))  # PyTorch's, CuPy's
    tensor, array = lookup("torch", "Tensor"), lookup("cupy", "ndarray")
    for value in args if tensor or array else ():
        if type(value) is tensor:
            return _torch_stream()
        if type(value) is array:
            return _cupy_stream()
    return 0


def _torch_stream() -> int:
    return int(lookup("torch.cuda", "current_stream")().cuda_stream)


def _cupy_stream() -> int:
    return int(lookup("cupy.cuda", "get_current_stream")().ptr)


def current_library_streams() -> list[int]:
    """Return the handles of PyTorch's and CuPy's current streams, other than the default stream."""
    handles = []
    # Either may be missing, or unable to use this GPU. Asking PyTorch too early would start it.
    with contextlib.suppress(Exception):
        if "torch" in sys.modules and lookup("torch.cuda", "is_initialized")():
            handles.append(_torch_stream())
    with contextlib.suppress(Exception):
        if "cupy" in sys.modules:
            handles.append(_cupy_stream())
    return [handle for handle in handles if handle]


def is_graph_builder(stream: Any) -> bool:
    """Whether this is a `GraphBuilder` of cuda.core, which numba-cuda accepts as a stream."""
    cls = type(stream)
    return cls.__name__ == "GraphBuilder" and cls.__module__.startswith("cuda.core.")


def is_building(builder: Any) -> bool:
    """Whether a `GraphBuilder` is capturing its stream."""
    try:
        return bool(builder.is_building)
    except Exception:  # it has been closed, or its capture is already invalid
        return False


def make_mlir_context() -> None:
    """Start numba-cuda-mlir's driver and give this thread a context, as its launcher would."""
    lookup(MLIR, "current_context")()


def mlir_copies_back(configuration: Any) -> list[Any]:
    """Return the list of functions that copy a launch's host arrays back after it."""
    copies: list[Any] = configuration._callbacks
    return copies


def mlir_load_callbacks(dispatcher: Any) -> list[Any]:
    """Return the list of functions that the launcher calls after it has loaded a kernel's code."""
    callbacks: list[Any] = dispatcher._module_setup_callbacks
    return callbacks


def mlir_signatures(dispatcher: Any) -> tuple[int, int]:
    """Return how many signatures a dispatcher has, and how many of them came from the cache."""
    count = len(dispatcher.overloads) + len(dispatcher._launch_config_overloads)
    return count, sum(dispatcher._cache_hits.values())


def simulated_launch_details(kernel: Any) -> tuple[Any, Any, Any] | None:
    """Return a simulated launch's function, grid and block, or None for a device function call."""
    inside = kernel._device or lookup(f"{_SIMULATOR}.kernel", "_kernel_context")
    if inside or not kernel.grid_dim:
        return None
    return kernel.fn, tuple(kernel.grid_dim), tuple(kernel.block_dim)


def simulated_storage(array: Any) -> Any:
    """Return the NumPy array inside a simulated device array, or else `array` itself."""
    return getattr(array, "_ary", array)


def allocation_details(memory: Any) -> tuple[object, int, int]:
    """Return an allocation's owner, address and size in bytes.

    The owner is the object that stays alive for as long as any slice of the allocation does.
    """
    address = getattr(memory, "host_pointer", None) or memory.device_pointer
    return getattr(memory, "owner", memory), int(getattr(address, "value", address)), memory.size


def is_host_array(value: Any) -> bool:
    """Whether numba has to copy this kernel argument to the device."""
    numpy = sys.modules["numpy"]
    host = isinstance(value, (numpy.ndarray, numpy.void))
    # Mapped and managed arrays are NumPy arrays that the device can reach.
    return host and not getattr(value, "__cuda_memory__", False)


def kind_of(target: object) -> str | None:
    """Return "kernel", "launch" (for an object such as `kernel[grid, block]`), or None."""
    for base in target.__class__.__mro__:
        if base.__module__.startswith(("numba.cuda.", _MLIR_DISPATCHER)):
            if base.__name__ in ("CUDADispatcher", "FakeCUDAKernel", "MLIRDispatcher"):
                return "kernel"
            if base.__name__ in ("_LaunchConfiguration", "ForAll", "_ArgMarshaller", "_ForAll"):
                return "launch"
    return None
