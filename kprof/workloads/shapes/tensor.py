"""`Tensor`: a logical shape, a layout in memory, and optionally the data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import kprof
from kprof.workloads.shapes import formats
from kprof.workloads.shapes.formats import Format, Shape

UINT_BY_SIZE = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Tensor:
    """A tensor's description, and its data if `view` is set.

    The origin shape and format are what the user sees. The storage shape and format are how the
    elements are laid out in memory. `placement` is the space that holds them. The constructor does
    not check that the two shapes agree; an operator does.
    """

    origin_shape: Shape
    storage_shape: Shape
    origin_format: Format
    storage_format: Format
    dtype: np.dtype[Any]
    placement: kprof.Space
    view: kprof.View | None = None

    def __post_init__(self) -> None:
        if min((0, *self.origin_shape, *self.storage_shape)) < 0:
            raise ValueError(f"a size is negative in {self.origin_shape} or {self.storage_shape}")
        if (view := self.view) is not None:
            actual = (view.shape, view.dtype, view.layout, view.space.memory)
            needed = (self.storage_shape, self.dtype, "C", self.placement.memory)
            if actual != needed:
                raise ValueError(f"view {view.label!r} has {actual}, but the tensor needs {needed}")

    @classmethod
    def describe(
        cls,
        shape: Shape,
        dtype: DTypeLike,
        placement: kprof.Space,
        origin: Format = Format.ND,
        storage: Format | None = None,
    ) -> "Tensor":
        """Return a tensor with no data, whose storage shape follows from its formats."""
        storage = storage or origin
        stored = formats.storage_shape(shape, origin, storage)
        return cls(shape, stored, origin, storage, np.dtype(dtype), placement)

    @classmethod
    def of(cls, view: kprof.View, origin: Format = Format.ND) -> "Tensor":
        """Wrap a C-ordered view as a tensor in the plain format `origin`, without copying."""
        formats.check_origin(view.shape, origin)
        return cls(view.shape, view.shape, origin, origin, view.dtype, view.space, view)

    @classmethod
    def upload(
        cls, label: str, array: NDArray[Any], space: kprof.Space, origin: Format = Format.ND
    ) -> "Tensor":
        """Return a new tensor on `space` that holds a copy of `array`."""
        tensor = cls.describe(array.shape, array.dtype, space, origin).allocated(label)
        kprof.deep_copy(tensor.data, array)
        return tensor

    def allocated(self, label: str) -> "Tensor":
        """Return a tensor with this description and a new, uninitialized view called `label`."""
        view = kprof.View(label, self.storage_shape, self.dtype, self.placement, zeroed=False)
        # This runs in every call of an operator. For speed it skips `__init__` and its checks,
        # which these fields have already passed.
        tensor = object.__new__(Tensor)
        tensor.__dict__.update(self.__dict__, view=view)
        tensor.__dict__.pop("_flat", None)  # it was cached for the old view
        return tensor

    def like(self, dtype: DTypeLike) -> "Tensor":
        """Return a tensor with the same shapes, formats and space, but `dtype` and no data."""
        return replace(self, dtype=np.dtype(dtype), view=None)

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """A hashable key for the description, without the data."""
        shapes = tuple(self.origin_shape), tuple(self.storage_shape)
        names = self.origin_format.name, self.storage_format.name
        # Cached outputs refer to the input's own space object, so an equal one must not match.
        return *shapes, *names, self.dtype, self.placement, id(self.placement)

    @property
    def data(self) -> kprof.View:
        """The tensor's view. Raises ValueError if it has none."""
        if self.view is None:
            raise ValueError(f"the tensor of shape {self.origin_shape} has no data; allocate it")
        return self.view

    @property
    def address(self) -> int | None:
        """The address of the data, on the host or the device, or None if there is no data."""
        if self.view is None or self.view.array is None:
            return None
        if self.placement.memory == "Host":
            return int(self.view.array.ctypes.data)
        return int(self.view.__cuda_array_interface__["data"][0])

    @property
    def size(self) -> int:
        """The number of elements stored, including padding."""
        return math.prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.storage_shape) * self.dtype.itemsize

    def words(self, shape: Shape | None = None) -> kprof.View:
        """Return the data as unsigned integers of the same size, flat or else with `shape`.

        A kernel that only moves or compares bits then works for every dtype of that size.
        """
        return (
            self.data.reinterpret(UINT_BY_SIZE[self.dtype.itemsize], shape) if shape else self._flat
        )

    @cached_property
    def _flat(self) -> kprof.View:
        return self.data.reinterpret(UINT_BY_SIZE[self.dtype.itemsize], self.size)
