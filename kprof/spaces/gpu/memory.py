"""Device arrays: making them, and seeing the same memory in another shape."""

import math
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv import devicearray, driver

from kprof.spaces import layouts
from kprof.spaces.gpu.streams import Stream, on_device
from kprof.spaces.gpu.target import SIMULATED, plain


def allocate(stream: Stream, like: Any, zeroed: bool) -> tuple[Any, Any]:
    """Return storage for a view, and the object that lives exactly as long as the memory."""
    strides = layouts.strides_of(like.shape, like._order, like.dtype.itemsize)
    with stream.current():
        array = cuda.device_array(like.shape, like.dtype, strides=strides)
        if zeroed and like.size:
            driver.device_memset(as_bytes(array), 0, like.nbytes, stream=stream.raw)
            stream.wait()  # any stream may use it next
    if SIMULATED:
        return array, plain(array)
    owner = array.gpu_data.owner
    return array, owner if type(owner).__weakrefoffset__ else array.gpu_data


def adopt(array: Any, space: Any) -> Any:
    """Return any library's CUDA array as numba's, with no copy."""
    if hasattr(type(array), "__cuda_ndarray__"):
        return array
    device = getattr(space, "_device", None)
    with on_device(current_device() if device is None else device):
        return cuda.as_cuda_array(array)


def current_device() -> int:
    return 0 if SIMULATED else int(cuda.current_context().device.id)


def address_of(array: Any) -> int:
    return int(plain(array).ctypes.data if SIMULATED else array.device_ctypes_pointer.value or 0)


def as_words(array: Any, order: layouts.Order) -> Any:
    """Return an array with its axes in `order`, and a dtype whose assignment keeps every bit."""
    dtype = word_of(array.dtype)
    if SIMULATED:
        return devicearray.FakeCUDAArray(plain(array).transpose(order).view(dtype))
    shape, strides = ([sizes[axis] for axis in order] for sizes in (array.shape, array.strides))
    return devicearray.DeviceNDArray(tuple(shape), tuple(strides), dtype, gpu_data=array.gpu_data)


def recast(array: Any, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int | None) -> Any:
    """`layouts.recast`, for a device array. Unlike numba's slices, it needs no current context."""
    if SIMULATED:
        return devicearray.FakeCUDAArray(layouts.recast(plain(array), dtype, shape, offset))
    strides, data = array.strides, array.gpu_data
    if offset is not None:
        strides = layouts.strides_of(shape, layouts.C_ORDERS[len(shape)], dtype.itemsize)
        # numba cannot make a pointer to no bytes, and nothing reads an empty array's.
        if size := math.prod(shape) * dtype.itemsize:
            data = data.view(offset, offset + size)
    return devicearray.DeviceNDArray(shape, strides, dtype, array.stream, data)


def word_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}")


def as_bytes(array: Any) -> Any:
    """Return a packed array, of the host or a device, as the driver's copies take it."""
    on_device = hasattr(type(array), "__cuda_ndarray__")
    if on_device and not SIMULATED:
        return array  # only its address is read
    host = np.asarray(plain(array))
    flat = host.transpose(layouts.order_of(host)).reshape(-1).view(np.uint8)
    return devicearray.FakeCUDAArray(flat) if on_device else flat
