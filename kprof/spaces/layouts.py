"""Shapes and memory layouts of arrays.

An `order` lists an array's axes from the slowest-varying in memory to the fastest. An array is
packed if its elements fill one block of memory with no gaps.
"""

import operator
from typing import Any

import numpy as np

Order = tuple[int, ...]
Layout = str | Order

MAX_AXES = 64  # NumPy's limit
C_ORDERS = [tuple(range(ndim)) for ndim in range(MAX_AXES + 1)]  # by number of axes


def checked_shape(label: str, shape: Any) -> tuple[int, ...]:
    """Return `shape` as a tuple of ints. `label` names the view in error messages."""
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
    if len(sizes) > MAX_AXES:
        raise ValueError(f"view {label!r}: a shape has at most {MAX_AXES} axes, not {len(sizes)}")
    return sizes


def checked_order(label: str, layout: Any, ndim: int) -> Order:
    """Return the order that `layout` means. `label` names the view in error messages."""
    axes = C_ORDERS[ndim]
    if isinstance(layout, str) and layout in ("C", "F"):
        return axes if layout == "C" else axes[::-1]
    if isinstance(layout, tuple | list) and len(layout) == ndim and all(a in layout for a in axes):
        return tuple(map(operator.index, layout))
    raise ValueError(
        f"view {label!r}: layout must be 'C', 'F' or the axes {axes} from slowest to fastest, "
        f"not {layout!r}"
    )


def layout_name(order: Order) -> Layout:
    """Return "C" or "F" if the order is one of those, or else the order itself."""
    axes = C_ORDERS[len(order)]
    if order == axes:
        return "C"
    return "F" if order == axes[::-1] else order


def strides_of(shape: tuple[int, ...], order: Order, itemsize: int) -> tuple[int, ...]:
    """Return the strides, in bytes, of a packed array."""
    strides = [0] * len(shape)
    stride = itemsize
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def order_of(array: Any) -> Order:
    """Return the order of an array's axes in memory."""
    axes = tuple(range(array.ndim))
    for order in (axes, axes[::-1]):
        if is_packed(array, order):
            return order
    return tuple(sorted(axes, key=lambda axis: -abs(array.strides[axis])))


def is_packed(array: Any, order: Order) -> bool:
    """Whether an array is packed, with its axes in this order."""
    shape = tuple(array.shape)
    packed = strides_of(shape, order, array.dtype.itemsize)
    return all(n == 1 or a == b for n, a, b in zip(shape, array.strides, packed, strict=True))


def is_c_packed(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.flags.c_contiguous
    return is_packed(array, C_ORDERS[array.ndim])


def address_range(array: Any, address: int) -> range:
    """Return the range of addresses that an array covers. Its first element is at `address`."""
    last_offsets = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(min(offset, 0) for offset in last_offsets)
    high = sum(max(offset, 0) for offset in last_offsets)
    return range(address + low, address + high + array.dtype.itemsize)


def recast(array: Any, dtype: Any, shape: tuple[int, ...], offset: int | None) -> Any:
    """Return a NumPy array's memory as another dtype, with no copy.

    If `offset` is None, the shape stays the same. Otherwise the array must be packed in C order,
    and the result has `shape` and begins `offset` bytes in.
    """
    return array.view(dtype) if offset is None else np.ndarray(shape, dtype, array, offset)
