"""What a view is made of: its description, and the memory whose life its events follow."""

import math
import operator
import weakref
from typing import Any, cast

import numpy as np

from kprof.core import detailed_events
from kprof.core.backend import engine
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
        self._check_dtype()

    def _check_dtype(self) -> None:
        dtype = self._dtype
        sizes_fit = self._space._device is None or dtype.itemsize in (1, 2, 4, 8, 16)
        if dtype.hasobject or dtype.shape or not dtype.itemsize or not sizes_fit:
            raise TypeError(f"view {self._label!r}: {self._space!r} cannot hold dtype {dtype}")

    def _allocate(self, zeroed: bool) -> None:
        owner: Any
        if self._space._device is None:
            make, order = np.zeros if zeroed else np.empty, self._order
            if order == layouts.C_ORDERS[len(order)]:
                owner = make(self._shape, self._dtype)
                self._array = owner.view()
            else:
                owner = make([self._shape[axis] for axis in order], self._dtype)
                self._array = owner.transpose([order.index(axis) for axis in range(len(order))])
            self._on_host = self._array
        else:
            from kprof.spaces.gpu import memory

            stream = cast("Cuda", self._space)._stream
            self._array, owner = memory.allocate(stream, self, zeroed)
        fields = self._block_fields()
        token = engine.live_epoch() and detailed_events.allocated(AllocDescriptor(*fields))
        # On the storage, which a slice of `array` can keep alive for longer than the view.
        weakref.finalize(owner, _freed, fields, token).atexit = False

    def _alias(self, other: "Storage", dtype: Any, shape: Any, start: Any) -> None:
        """Describe the memory of `other` anew. The array keeps that alive."""
        self._label, self._space, array = other._label, other._space, other._array
        self._chosen, self._vote = other._chosen, other._vote
        self._dtype, self._array, self._on_host = other._dtype, None, ELSEWHERE
        if dtype is not None:
            self._dtype = np.dtype(dtype)
            self._check_dtype()
        if shape is None:
            self._shape, self._order = other._shape, other._order
        else:
            self._shape = layouts.checked_shape(self._label, shape)
            self._order = layouts.checked_order(self._label, "C", len(self._shape))
        if start is not None:
            if shape is None or not hasattr(start, "__index__"):
                raise TypeError(f"view {self._label!r}: start needs an int, and a shape with it")
            start = operator.index(start)
        if problem := self._misfit(other, shape is not None, start):
            raise ValueError(
                f"view {self._label!r} cannot be read as {self._dtype} of shape {self._shape}: "
                + problem
            )
        if array is None:
            return
        offset = None if shape is None else (start or 0) * other._dtype.itemsize
        if self._space._device is None:
            self._array = self._on_host = layouts.recast(array, self._dtype, self._shape, offset)
        else:
            from kprof.spaces.gpu import memory

            self._array = memory.recast(array, self._dtype, self._shape, offset)

    def _misfit(self, other: "Storage", reshaped: bool, start: int | None) -> str | None:
        """Say why the memory of `other` cannot have this description, if it cannot."""
        array, width, needs, has = other._array, other._dtype.itemsize, self.nbytes, other.nbytes
        if not reshaped and self._dtype.itemsize != width:
            return "the elements differ in size, so give a shape too"
        if start is None and needs != has:
            return f"that takes {needs} bytes, and it has {has}. For a part, give start="
        if start is not None and not 0 <= start * width <= has - needs:
            return f"it has {other.size} elements, so that cannot start at {start}"
        if array is None or not has:
            return None
        if reshaped and not layouts.is_c_packed(array):
            return "it is not contiguous in C order. deep_copy it into a view that is"
        if needs and (step := self._dtype.alignment) > other._dtype.alignment:
            first = other._block().ptr + (start or 0) * width
            if any(each % step for each in (first, *(() if reshaped else array.strides))):
                return f"it is not aligned to {step} bytes. deep_copy it into a new view"
        return None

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
        return math.prod(self._shape) * self._dtype.itemsize

    def _stored(self) -> Any:
        if self._array is None:
            raise ValueError(f"view {self._label!r} has no storage")
        return self._array

    def _block(self) -> AllocDescriptor:
        return AllocDescriptor(*self._block_fields())

    def _block_fields(self) -> tuple[str, str, int, int]:
        if self._space._device is None:
            address = self._array.__array_interface__["data"][0]
        else:
            from kprof.spaces.gpu import memory

            address = memory.address_of(self._array)
        return self._space.memory, self._label, address, self.nbytes


def _freed(fields: tuple[str, str, int, int], token: int) -> None:
    if token or engine.live_epoch():  # else a descriptor would be built for nobody
        detailed_events.deallocated(AllocDescriptor(*fields), token)
