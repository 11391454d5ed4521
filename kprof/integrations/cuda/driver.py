"""kprof's own calls into the CUDA driver, once the program has started it.

They bypass numba, which would log each "not ready" as an error, and would put kprof's events into
its queue of deferred frees. Signatures and constants are those of cuda.h.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from kprof.common.forks import after_fork
from kprof.integrations.cuda import adapter

_ERROR_NOT_READY, _ERROR_CAPTURE_UNSUPPORTED, _ERROR_CAPTURE_IMPLICIT = 600, 900, 906
_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_PROTOTYPES: dict[str, list[Any]] = {
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxGetDevice": [c_void_p],
    "cuCtxGetId": [c_void_p, c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxSynchronize": [],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventElapsedTime": [c_void_p, c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuFuncLoad": [c_void_p],
    "cuKernelGetFunction": [c_void_p, c_void_p],
    "cuLibraryGetKernel": [c_void_p, c_void_p, ctypes.c_char_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamGetId": [c_void_p, c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}
_functions: dict[str, Callable[..., int]] = {}


class DriverError(Exception):
    """One of kprof's own driver calls failed. This must never reach the profiled program."""


class CaptureInvalidated(DriverError):
    """The call is not allowed during a graph capture, and has invalidated one."""


def started() -> bool:
    """Whether the program has started the driver in this process.

    The other functions here work only after this has returned True.
    """
    if not _functions and (library := adapter.started_library()) is not None:
        _functions.update({name: _bind(library, name) for name in _PROTOTYPES})
    return bool(_functions)


def _bind(library: ctypes.CDLL, name: str) -> Callable[..., int]:
    """Return a driver function, or one that raises DriverError if the driver lacks it."""

    def missing(*args: Any) -> int:
        raise DriverError(f"the driver has no {name}; one for CUDA 12 or later is needed")

    try:
        bound = library[name]  # a new object, so numba's keeps its own argument types
    except AttributeError:
        return missing
    bound.argtypes = _PROTOTYPES[name]
    return bound


# Returns the raw driver function of a given name. Its caller must check the error code.
function = _functions.__getitem__


def call(name: str, *args: Any) -> None:
    """Call a driver function, and raise DriverError if it fails."""
    if code := _functions[name](*args):
        error = CaptureInvalidated if code == _ERROR_CAPTURE_UNSUPPORTED else DriverError
        raise error(f"{name.removesuffix('_v2')} returned CUDA error {code}")


def current_context() -> int:
    handle = c_uint64()
    call("cuCtxGetCurrent", byref(handle))
    return handle.value


def has_context() -> bool:
    """Whether this thread has a current context."""
    handle = c_uint64()
    return not _functions["cuCtxGetCurrent"](byref(handle)) and bool(handle.value)


def current_device() -> int:
    """Return this thread's device. If it has none yet, return 0, which numba will select."""
    device = c_int()
    if not started() or _functions["cuCtxGetDevice"](byref(device)):
        return 0
    return device.value


def context_id(handle: int = 0) -> int:
    """Return the id of a context, or of the current one. Unlike a handle, it is never reused."""
    result = c_uint64()
    call("cuCtxGetId", handle, byref(result))
    return result.value


def stream_id(handle: int) -> int:
    result = c_uint64()
    call("cuStreamGetId", handle, byref(result))
    return result.value


def is_capturing(stream: int) -> bool:
    """Whether a stream is being captured into a CUDA graph.

    The legacy default stream counts as captured while any blocking stream is.
    """
    status = c_int()
    code = _functions["cuStreamIsCapturing"](stream, byref(status))
    if code not in (0, _ERROR_CAPTURE_IMPLICIT):
        raise DriverError(f"cuStreamIsCapturing returned CUDA error {code}")
    return bool(code or status.value)


def load(kernel: int) -> None:
    """Load a kernel into the current context, which its first launch would otherwise do."""
    handle = c_uint64()
    with contextlib.suppress(DriverError):  # cuFuncLoad came with CUDA 12.4
        call("cuKernelGetFunction", byref(handle), kernel)
        call("cuFuncLoad", handle.value)


def kernel_in(library: int, name: str) -> int:
    """Return the handle of the kernel called `name` in a library of device code."""
    handle = c_uint64()
    call("cuLibraryGetKernel", byref(handle), library, name.encode())
    return handle.value


def new_event() -> int:
    handle = c_uint64()
    call("cuEventCreate", byref(handle), 0)
    return handle.value


def new_stream() -> int:
    """Create a stream that does not synchronise with the default stream."""
    handle = c_uint64()
    call("cuStreamCreate", byref(handle), _STREAM_NON_BLOCKING)
    return handle.value


def is_done(event: int) -> bool:
    if (code := _functions["cuEventQuery"](event)) not in (0, _ERROR_NOT_READY):
        raise DriverError(f"cuEventQuery returned CUDA error {code}")
    return not code


def elapsed_ns(start: int, end: int) -> int:
    ms = c_float()
    if code := _functions["cuEventElapsedTime"](byref(ms), start, end):
        raise DriverError(f"cuEventElapsedTime returned CUDA error {code}")
    return round(ms.value * 1e6)


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Allow this thread to query and wait for streams while the program captures a graph."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


@contextlib.contextmanager
def in_context(context: int) -> Iterator[None]:
    """Make a context current for the block, and apply `relaxed_capture_mode`."""
    with relaxed_capture_mode():
        call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", byref(c_uint64()))


after_fork(_functions.clear)  # a child cannot use the driver that its parent started
