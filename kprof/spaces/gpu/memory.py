"""Allocates device arrays, and makes other arrays that share their memory."""

import math
from typing import Any

import numpy as np

from kprof.spaces import layouts
from kprof.spaces.gpu.package import cuda, devicearray, driver
from kprof.spaces.gpu.streams import Stream, on_device
from kprof.spaces.gpu.target import SIMULATED, unwrap_simulated


def allocate(stream: Stream, like: Any, zeroed: bool) -> tuple[Any, Any]:
    """Allocate a device array for the view `like`. Return it and the owner of its memory.

    The owner is an object that is freed exactly when the memory is.
    """
    strides = layouts.strides_of(like.shape, like._order, like.dtype.itemsize)
    with stream.current():
        array = cuda.device_array(like.shape, like.dtype, strides=strides)
        if zeroed and like.size:
            driver.device_memset(as_bytes(array), 0, like.nbytes, stream=stream.raw)
            stream.wait()  # any stream may use it next
    if SIMULATED:
        return array, unwrap_simulated(array)
    owner = array.gpu_data.owner
    return array, owner if type(owner).__weakrefoffset__ else array.gpu_data


def adopt(array: Any, space: Any) -> Any:
    """Return any library's CUDA array as a numba device array, with no copy."""
    if hasattr(type(array), "__cuda_ndarray__") and (
        SIMULATED or isinstance(array, devicearray.DeviceNDArrayBase)  # not the other package's
    ):
        return array
    device = getattr(space, "_device", None)
    with on_device(current_device() if device is None else device):
        return cuda.as_cuda_array(array)


def current_device() -> int:
    return 0 if SIMULATED else int(cuda.current_context().device.id)


def address_of(array: Any) -> int:
    return int(
        unwrap_simulated(array).ctypes.data if SIMULATED else array.device_ctypes_pointer.value or 0
    )


def as_words(array: Any, order: layouts.Order) -> Any:
    """Return an array's memory with its axes in `order`, and with the dtype of `word_of`."""
    dtype = word_of(array.dtype)
    if SIMULATED:
        return devicearray.FakeCUDAArray(unwrap_simulated(array).transpose(order).view(dtype))
    shape, strides = ([sizes[axis] for axis in order] for sizes in (array.shape, array.strides))
    return devicearray.DeviceNDArray(tuple(shape), tuple(strides), dtype, gpu_data=array.gpu_data)


def recast(array: Any, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int | None) -> Any:
    """Do what `layouts.recast` does, for a device array. Unlike slicing, it needs no context."""
    if SIMULATED:
        return devicearray.FakeCUDAArray(
            layouts.recast(unwrap_simulated(array), dtype, shape, offset)
        )
    strides, data = array.strides, array.gpu_data
    if offset is not None:
        strides = layouts.strides_of(shape, layouts.C_ORDERS[len(shape)], dtype.itemsize)
        # numba cannot make a pointer to zero bytes, but an empty array's pointer is never read.
        if size := math.prod(shape) * dtype.itemsize:
            data = data.view(offset, offset + size)
    return devicearray.DeviceNDArray(shape, strides, dtype, array.stream, data)


def word_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return a dtype of the same size that a kernel can assign without changing any bit."""
    return np.dtype("c16" if dtype.itemsize == 16 else f"u{dtype.itemsize}")


def as_bytes(array: Any) -> Any:
    """Return a packed host or device array in the form that the driver's copy functions take."""
    is_on_device = hasattr(type(array), "__cuda_ndarray__")
    if is_on_device and not SIMULATED:
        return array  # only its address is read
    host = np.asarray(unwrap_simulated(array))
    flat = host.transpose(layouts.order_of(host)).reshape(-1).view(np.uint8)
    return devicearray.FakeCUDAArray(flat) if is_on_device else flat
