"""The base class of `View`: its shape, dtype and layout, and the memory that it allocates."""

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
from kprof.spaces.host import DEFAULT_SPACE

#: The `_on_host` of a view that has no host array. numba has no type for it, so shortcuts miss.
NO_HOST_ARRAY = object()


class Storage:
    """A labelled array and its description. Some of the attributes need explaining:

    - `_chosen` is the space that the user gave, or None. A launch with no `space=` runs there.
    - `_space` is where the memory is: `_chosen`, or else a default.
    - `_chosen_dev_id` is the `dev_id` of `_chosen`, or None. Shortcuts compare it.
    - `_on_host` is `_array` if that is in host memory, and NO_HOST_ARRAY otherwise.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_chosen",
        "_chosen_dev_id",
        "_dtype",
        "_label",
        "_on_host",
        "_order",
        "_shape",
        "_space",
    )

    def _describe(self, label: str, shape: Any, dtype: Any, space: Any, layout: Any) -> None:
        """Check and set every attribute. The view has no memory yet."""
        if not isinstance(label, str):
            raise TypeError(f"a View needs a str for its label first, not a {type(label).__name__}")
        self._label = label
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        self._shape = layouts.checked_shape(label, shape)
        self._order = layouts.checked_order(label, layout, len(self._shape))
        self._chosen = None if space is None else checked_space(space)
        self._chosen_dev_id = None if self._chosen is None else self._chosen.dev_id
        self._space = DEFAULT_SPACE if self._chosen is None else self._chosen
        self._array: Any = None
        self._on_host: Any = NO_HOST_ARRAY
        self._check_dtype()

    def _check_dtype(self) -> None:
        dtype = self._dtype
        sizes_fit = self._space._device is None or dtype.itemsize in (1, 2, 4, 8, 16)
        if dtype.hasobject or dtype.shape or not dtype.itemsize or not sizes_fit:
            raise TypeError(f"view {self._label!r}: {self._space!r} cannot hold dtype {dtype}")

    def _allocate(self, zeroed: bool) -> None:
        """Allocate the memory, record that, and arrange to record when it is freed."""
        owner: Any
        if self._space._device is None:
            make = np.zeros if zeroed else np.empty
            order = self._order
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
        token = (
            detailed_events.emit_allocation(AllocDescriptor(*fields)) if engine.live_epoch() else 0
        )
        # Track the memory's owner, since a slice of `array` can keep it alive after the view is
        # freed.
        weakref.finalize(owner, _record_deallocation, fields, token).atexit = False

    def _alias(self, other: "Storage", dtype: Any, shape: Any, start: Any) -> None:
        """Set this view up to share the memory of `other`, as `View.reinterpret` describes."""
        array = other._array
        self._label = other._label
        self._space = other._space
        self._chosen = other._chosen
        self._chosen_dev_id = other._chosen_dev_id
        self._dtype = other._dtype
        self._array = None
        self._on_host = NO_HOST_ARRAY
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
        if problem := self._why_not_alias(other, shape is not None, start):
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

    def _why_not_alias(self, other: "Storage", reshaped: bool, start: int | None) -> str | None:
        """Return why the memory of `other` cannot have this dtype and shape, or None if it can."""
        array = other._array
        itemsize = other._dtype.itemsize
        needed_bytes = self.nbytes
        available_bytes = other.nbytes
        if not reshaped and self._dtype.itemsize != itemsize:
            return "the elements differ in size, so give a shape too"
        if start is None and needed_bytes != available_bytes:
            return (
                f"that takes {needed_bytes} bytes, and it has {available_bytes}. "
                "To view only a part of it, give start="
            )
        if start is not None and not 0 <= start * itemsize <= available_bytes - needed_bytes:
            return f"it has {other.size} elements, so that cannot start at {start}"
        if array is None or not available_bytes:
            return None
        if reshaped and not layouts.is_c_packed(array):
            return "it is not contiguous in C order. deep_copy it into a view that is"
        alignment = self._dtype.alignment
        if needed_bytes and alignment > other._dtype.alignment:
            offsets = [other._block().ptr + (start or 0) * itemsize]
            if not reshaped:
                offsets += array.strides
            if any(offset % alignment for offset in offsets):
                return f"it is not aligned to {alignment} bytes. deep_copy it into a new view"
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
        return layouts.layout_name(self._order)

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
        """Return the array, or raise ValueError if the view has no storage."""
        if self._array is None:
            raise ValueError(f"view {self._label!r} has no storage")
        return self._array

    def _block(self) -> AllocDescriptor:
        """Describe the view's memory, for an event."""
        return AllocDescriptor(*self._block_fields())

    def _block_fields(self) -> tuple[str, str, int, int]:
        """Return the memory space, label, address and size in bytes."""
        if self._space._device is None:
            address = self._array.__array_interface__["data"][0]
        else:
            from kprof.spaces.gpu import memory

            address = memory.address_of(self._array)
        return self._space.memory, self._label, address, self.nbytes


def _record_deallocation(fields: tuple[str, str, int, int], token: int) -> None:
    if token or engine.live_epoch():  # otherwise nothing is recording or listening
        detailed_events.emit_deallocation(AllocDescriptor(*fields), token)
