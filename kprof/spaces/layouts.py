"""Layouts. An `order` lists an array's axes from the slowest in memory to the fastest."""

import operator
from typing import Any

import numpy as np

Order = tuple[int, ...]
Layout = str | Order

MOST_AXES = 64  # NumPy's limit
C_ORDERS = [tuple(range(ndim)) for ndim in range(MOST_AXES + 1)]


def checked_shape(label: str, shape: Any) -> tuple[int, ...]:
    if type(shape) is int and shape >= 0:
        return (shape,)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, (tuple, list)) else [shape]))
    except TypeError:
        raise TypeError(
            f"view {label!r}: shape must be an int or a tuple of ints, not {shape!r}. "
            "For an existing array, use View.wrap"
        ) from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"view {label!r}: shape {sizes} has a negative size")
    if len(sizes) > MOST_AXES:
        raise ValueError(f"view {label!r}: a shape has at most {MOST_AXES} axes, not {len(sizes)}")
    return sizes


def checked_order(label: str, layout: Any, ndim: int) -> Order:
    axes = C_ORDERS[ndim]
    if isinstance(layout, str) and layout in ("C", "F"):
        return axes if layout == "C" else axes[::-1]
    if isinstance(layout, tuple | list) and len(layout) == ndim and all(a in layout for a in axes):
        return tuple(map(operator.index, layout))
    raise ValueError(
        f"view {label!r}: layout must be 'C', 'F' or the axes {axes} from slowest to fastest, "
        f"not {layout!r}"
    )


def name_of(order: Order) -> Layout:
    axes = C_ORDERS[len(order)]
    return "C" if order == axes else "F" if order == axes[::-1] else order


def strides_of(shape: tuple[int, ...], order: Order, itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], itemsize = itemsize, itemsize * max(shape[axis], 1)
    return tuple(strides)


def order_of(array: Any) -> Order:
    axes = tuple(range(array.ndim))
    for order in (axes, axes[::-1]):
        if is_packed(array, order):
            return order
    return tuple(sorted(axes, key=lambda axis: -abs(array.strides[axis])))


def is_packed(array: Any, order: Order) -> bool:
    """Whether an array's elements fill one block of memory, in this order."""
    shape = tuple(array.shape)
    packed = strides_of(shape, order, array.dtype.itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, array.strides, packed, strict=True))


def is_c_packed(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.flags.c_contiguous
    return is_packed(array, C_ORDERS[array.ndim])


def extent_of(array: Any, address: int) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return range(address + low, address + high + array.dtype.itemsize)


def recast(array: Any, dtype: Any, shape: tuple[int, ...], offset: int | None) -> Any:
    """Return a NumPy array's memory in another dtype.

    With an `offset` in bytes, the array must be C-packed, and `shape` is laid out from there.
    """
    return array.view(dtype) if offset is None else np.ndarray(shape, dtype, array, offset)
