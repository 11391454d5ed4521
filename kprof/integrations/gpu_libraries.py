"""The source that notes which GPU libraries a program uses, of those whose work kprof cannot see.

It looks when a recording ends. A process that is killed never gets that far, so the import of a
library that is built for a GPU is noted at once too. Nothing here imports a library, or starts a
GPU driver.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations import numba_cuda_is_imported
from kprof.integrations.base import ImportHooks, LibraryHooks
from kprof.tracefile import layout as fmt


def _has_cuda_context() -> bool:
    """Whether anything in this process has a CUDA context, which all work on a device needs."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    count, flags, active = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    context = ctypes.c_void_p()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return False  # the driver has not been started
    if not driver.cuCtxGetCurrent(ctypes.byref(context)) and context.value:
        return True
    return any(
        not driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        and active.value
        for device in range(count.value)
    )


def _uses_cuda(module: Any) -> bool:
    """The test for a library that does not say: it is imported, and something uses a device."""
    return _has_cuda_context()


def _cupy_used(cupy: Any) -> Any:
    if not _has_cuda_context():
        return False
    # numba-cuda-mlir imports CuPy wherever it is installed, so then look for CuPy's own memory.
    return "numba_cuda_mlir" not in sys.modules or cupy.get_default_memory_pool().total_bytes() > 0


def _torch_used(torch: Any) -> bool:
    devices = (getattr(torch, name, None) for name in ("cuda", "xpu"))  # `cuda` covers AMD's too
    return any(device and device.is_initialized() for device in devices)


def _torch_built_for_gpu(torch: Any) -> bool:
    return any(getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu"))


def _jax_used(jax: Any) -> bool:
    bridge = sys.modules["jax._src.xla_bridge"]
    return bridge.backends_are_initialized() and any(name != "cpu" for name in bridge.backends())


def _yes(module: Any) -> bool:
    return True


def _no(module: Any) -> bool:
    return False


class _Library(NamedTuple):
    """A library, and two tests that take its module."""

    name: str
    used: Callable[[Any], bool]  # whether it has used a GPU
    built_for_gpu: Callable[[Any], bool]  # whether its import alone makes that likely


_LIBRARIES = {  # by module
    "cupy": _Library("CuPy", _cupy_used, _yes),
    "torch": _Library("PyTorch", _torch_used, _torch_built_for_gpu),
    "jax": _Library("JAX", _jax_used, _no),
    "tensorflow": _Library("TensorFlow", _uses_cuda, _no),
    "warp": _Library("Warp", _uses_cuda, _no),
    "taichi": _Library("Taichi", _uses_cuda, _no),
    "cudf": _Library("cuDF", _uses_cuda, _yes),
    "cuml": _Library("cuML", _uses_cuda, _yes),
    "nvmath": _Library("nvmath-python", _uses_cuda, _yes),
    # These two may have destroyed their contexts by the time that a program ends.
    "pycuda": _Library("PyCUDA", _yes, _yes),
    "pyopencl": _Library("PyOpenCL", _yes, _yes),
}


def _is_numba_using_a_device() -> bool:
    if not numba_cuda_is_imported():
        return False
    from kprof.integrations.cuda import adapter

    return bool(adapter.contexts_in_use())


def _note(name: str, status: str) -> None:
    engine.write_meta(f"{fmt.GPU_LIBRARY_KEY_PREFIX}{name}", status)


def _on_import(library: _Library, module: ModuleType) -> None:
    if _answer(library.built_for_gpu, module):
        _note(library.name, fmt.GPU_IMPORTED)


def _answer(test: Callable[[Any], bool], module: ModuleType) -> bool:
    """Return `test(module)`, or False if it is some other module of that name."""
    try:
        return bool(test(module))
    except (AttributeError, KeyError):
        return False


class GpuLibrariesSource(LibraryHooks):
    """Writes a META record for each such library. A later record replaces an earlier one."""

    needs_open_file = True

    def wanted(self, options: RecordingOptions) -> bool:
        return True

    def import_hooks(self) -> ImportHooks:
        return {name: functools.partial(_on_import, each) for name, each in _LIBRARIES.items()}

    def flush(self) -> None:
        if not self.users:
            return
        any_used = False
        for name, library in _LIBRARIES.items():
            if module := sys.modules.get(name):
                used = _answer(library.used, module)
                any_used |= used
                _note(library.name, fmt.GPU_USED if used else fmt.GPU_UNUSED)
        if not any_used and not _is_numba_using_a_device() and _has_cuda_context():
            _note("", fmt.GPU_USED)


SOURCE = GpuLibrariesSource()
