"""A tensor: what the user sees, how it is stored, and its data if it has any."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import kprof
from kprof.workloads.shapes import formats
from kprof.workloads.shapes.formats import Format, Shape

WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Tensor:
    """A description is kept as given. Only an operator checks that its two shapes agree."""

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
            has = (view.shape, view.dtype, view.layout, view.space.memory)
            needs = (self.storage_shape, self.dtype, "C", self.placement.memory)
            if has != needs:
                raise ValueError(f"view {view.label!r} has {has}, but the tensor needs {needs}")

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
        """Take a view in C order and a plain format as a tensor, with no copy."""
        formats.check_origin(view.shape, origin)
        return cls(view.shape, view.shape, origin, origin, view.dtype, view.space, view)

    @classmethod
    def upload(
        cls, label: str, array: NDArray[Any], space: kprof.Space, origin: Format = Format.ND
    ) -> "Tensor":
        tensor = cls.describe(array.shape, array.dtype, space, origin).allocated(label)
        kprof.deep_copy(tensor.data, array)
        return tensor

    def allocated(self, label: str) -> "Tensor":
        """Return this tensor with a new view, which the caller must fill."""
        view = kprof.View(label, self.storage_shape, self.dtype, self.placement, zeroed=False)
        # Each call of an operator comes here, so it copies what has been checked already.
        tensor = object.__new__(Tensor)
        tensor.__dict__.update(self.__dict__, view=view)
        tensor.__dict__.pop("_flat", None)  # that is of the old view
        return tensor

    def like(self, dtype: DTypeLike) -> "Tensor":
        """Return a tensor with these shapes and formats, in this place, with no data."""
        return replace(self, dtype=np.dtype(dtype), view=None)

    @cached_property
    def form(self) -> tuple[Any, ...]:
        """The description without the data, as a key."""
        shapes = tuple(self.origin_shape), tuple(self.storage_shape)
        names = self.origin_format.name, self.storage_format.name
        # Outputs get the space itself, so one that is merely equal will not do.
        return *shapes, *names, self.dtype, self.placement, id(self.placement)

    @property
    def data(self) -> kprof.View:
        if self.view is None:
            raise ValueError(f"the tensor of shape {self.origin_shape} has no data; allocate it")
        return self.view

    @property
    def address(self) -> int | None:
        if self.view is None or self.view.array is None:
            return None
        if self.placement.memory == "Host":
            return int(self.view.array.ctypes.data)
        return int(self.view.__cuda_array_interface__["data"][0])

    @property
    def size(self) -> int:
        """How many elements are stored, padding included."""
        return math.prod(self.storage_shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.storage_shape) * self.dtype.itemsize

    def words(self, shape: Shape | None = None) -> kprof.View:
        """Return the storage as unsigned integers, flat by default: those serve every dtype."""
        return self.data.reinterpret(WORDS[self.dtype.itemsize], shape) if shape else self._flat

    @cached_property
    def _flat(self) -> kprof.View:
        return self.data.reinterpret(WORDS[self.dtype.itemsize], self.size)
