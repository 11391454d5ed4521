"""What a view is made of: its description, and the memory whose life its events follow."""

import math
import weakref
from typing import Any

import numpy as np

from kprof.core import details
from kprof.events import AllocDescriptor
from kprof.spaces import layouts
from kprof.spaces.base import Space, checked_space
from kprof.spaces.cuda import Cuda
from kprof.spaces.host import DEFAULT

#: Stands for the host array of a view that has none. numba has no type for it, so shortcuts miss.
ELSEWHERE = object()


class Storage:
    __slots__ = (
        "__weakref__",
        "_array",
        "_chosen",
        "_dtype",
        "_label",
        "_on_host",
        "_order",
        "_shape",
        "_space",
        "_vote",
    )

    def _describe(self, label: str, shape: Any, dtype: Any, space: Any, layout: Any) -> None:
        if not isinstance(label, str):
            raise TypeError(f"a View needs a str for its label first, not a {type(label).__name__}")
        self._label = label
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        self._shape = layouts.checked_shape(label, shape)
        self._order = layouts.checked_order(label, layout, len(self._shape))
        self._chosen = None if space is None else checked_space(space)  # if so, launches follow it
        self._vote = self._chosen and self._chosen.dev_id
        self._space = self._chosen or DEFAULT
        self._array: Any = None
        self._on_host: Any = ELSEWHERE
        sizes_fit = self._space._device is None or self._dtype.itemsize in (1, 2, 4, 8, 16)
        if self._dtype.hasobject or self._dtype.shape or not self._dtype.itemsize or not sizes_fit:
            raise TypeError(f"view {label!r}: {self._space!r} cannot hold dtype {self._dtype}")

    def _allocate(self, zeroed: bool) -> None:
        owner: Any
        if isinstance(self._space, Cuda):
            from kprof.spaces.gpu import memory

            self._array, owner = memory.allocate(self._space._stream, self, zeroed)
        else:
            sizes = [self._shape[axis] for axis in self._order]
            axes = [self._order.index(axis) for axis in range(len(sizes))]
            owner = (np.zeros if zeroed else np.empty)(sizes, self._dtype)
            self._array = self._on_host = owner.transpose(axes)
        block = self._block()
        # On the storage, which a slice of `array` can keep alive for longer than the view.
        weakref.finalize(owner, details.deallocated, block, details.allocated(block)).atexit = False

    def _alias(self, other: "Storage", dtype: Any, shape: Any) -> None:
        """Describe the memory of `other` anew. The array keeps that alive."""
        sizes, order = (other._shape, other._order) if shape is None else (shape, "C")
        dtype = other._dtype if dtype is None else dtype
        self._describe(other._label, sizes, dtype, other._space, order)
        self._chosen, self._vote, array = other._chosen, other._vote, other._array
        problem = None
        if shape is None and self._dtype.itemsize != other._dtype.itemsize:
            problem = "the elements differ in size, so give a shape too"
        elif self.nbytes != other.nbytes:
            problem = f"that takes {self.nbytes} bytes, and it has {other.nbytes}"
        elif array is not None and self.size:
            if shape is not None and not layouts.is_packed(array, tuple(range(other.ndim))):
                problem = "it is not contiguous in C order. deep_copy it into a view that is"
            elif (step := self._dtype.alignment) > other._dtype.alignment:
                steps = array.strides if shape is None else ()
                if any(each % step for each in (other._block().ptr, *steps)):
                    problem = f"it is not aligned to {step} bytes. deep_copy it into a new view"
        if problem:
            raise ValueError(
                f"view {self._label!r} cannot be read as {self._dtype} of shape {self._shape}: "
                + problem
            )
        if array is None:
            return
        if self._space._device is None:
            self._array = self._on_host = layouts.recast(array, self._dtype, self._shape)
        else:
            from kprof.spaces.gpu import memory

            self._array = memory.recast(array, self._dtype, self._shape)

    @property
    def label(self) -> str:
        return self._label

    @property
    def space(self) -> Space:
        return self._space

    @property
    def array(self) -> Any:
        """The storage: a NumPy array, a numba device array, or None."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def layout(self) -> layouts.Layout:
        return layouts.name_of(self._order)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def _stored(self) -> Any:
        if self._array is None:
            raise ValueError(f"view {self._label!r} has no storage")
        return self._array

    def _block(self) -> AllocDescriptor:
        if self._space._device is None:
            address = self._array.__array_interface__["data"][0]
        else:
            from kprof.spaces.gpu import memory

            address = memory.address_of(self._array)
        return AllocDescriptor(self._space.memory, self._label, address, self.nbytes)
