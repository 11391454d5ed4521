"""kprof's own calls into the CUDA driver that the program has started.

They go round numba, which would log each "not ready" as an error, and would take our events into
its queue of deferred frees. Signatures are those of cuda.h.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from kprof.integrations.cuda import adapter

_NOT_READY, _CAPTURE_IMPLICIT = 600, 906
_NON_BLOCKING = 1
_RELAXED = 2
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
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamGetId": [c_void_p, c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}
_functions: dict[str, Callable[..., int]] = {}


class DriverError(Exception):
    """One of kprof's own calls failed. It must not get as far as the program."""


def started() -> bool:
    """Whether the program has started the driver in this process. Other calls need that."""
    if not _functions and (library := adapter.started_library()) is not None:
        _functions.update({name: _bind(library, name) for name in _PROTOTYPES})
    return bool(_functions)


def _bind(library: ctypes.CDLL, name: str) -> Callable[..., int]:
    def missing(*args: Any) -> int:
        raise DriverError(f"the driver has no {name}; one for CUDA 12 or later is needed")

    try:
        found = library[name]  # a new object, so numba's keeps its own argument types
    except AttributeError:
        return missing
    found.argtypes = _PROTOTYPES[name]
    return found


function = _functions.__getitem__  # unchecked: it returns the error code


def call(name: str, *args: Any) -> None:
    if code := _functions[name](*args):
        raise DriverError(f"{name.removesuffix('_v2')} returned CUDA error {code}")


def current_context() -> int:
    handle = c_uint64()
    call("cuCtxGetCurrent", byref(handle))
    return handle.value


def current_device() -> int:
    """Return this thread's device. If it has none yet, numba is about to take device 0."""
    device = c_int()
    return 0 if not started() or _functions["cuCtxGetDevice"](byref(device)) else device.value


def context_id(handle: int = 0) -> int:
    """Return the id of a context, or of the current one. Unlike a handle, it is never reused."""
    found = c_uint64()
    call("cuCtxGetId", handle, byref(found))
    return found.value


def stream_id(handle: int) -> int:
    found = c_uint64()
    call("cuStreamGetId", handle, byref(found))
    return found.value


def is_capturing(stream: int) -> bool:
    """The legacy stream counts as captured while any blocking stream is."""
    status = c_int()
    code = _functions["cuStreamIsCapturing"](stream, byref(status))
    if code not in (0, _CAPTURE_IMPLICIT):
        raise DriverError(f"cuStreamIsCapturing returned CUDA error {code}")
    return bool(code or status.value)


def load(kernel: int) -> None:
    """Load a kernel into the current context, which its first launch would otherwise do."""
    found = c_uint64()
    with contextlib.suppress(DriverError):  # cuFuncLoad came with CUDA 12.4
        call("cuKernelGetFunction", byref(found), kernel)
        call("cuFuncLoad", found.value)


def new_event() -> int:
    handle = c_uint64()
    call("cuEventCreate", byref(handle), 0)
    return handle.value


def new_stream() -> int:
    """Return a stream that neither waits for the default stream nor holds it up."""
    handle = c_uint64()
    call("cuStreamCreate", byref(handle), _NON_BLOCKING)
    return handle.value


def is_done(event: int) -> bool:
    if (code := _functions["cuEventQuery"](event)) not in (0, _NOT_READY):
        raise DriverError(f"cuEventQuery returned CUDA error {code}")
    return not code


def elapsed_ns(start: int, end: int) -> int:
    ms = c_float()
    if code := _functions["cuEventElapsedTime"](byref(ms), start, end):
        raise DriverError(f"cuEventElapsedTime returned CUDA error {code}")
    return round(ms.value * 1e6)


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Let us query and wait for other streams while the program captures a graph."""
    mode = c_int(_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


@contextlib.contextmanager
def inside(context: int) -> Iterator[None]:
    """Make a context current, `beside_captures`."""
    with beside_captures():
        call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", byref(c_uint64()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_functions.clear)
