"""Labelled arrays on any space."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kprof.core.annotations import caller_location
from kprof.spaces import layouts
from kprof.spaces.base import Space, memory_of
from kprof.spaces.cuda import Cuda
from kprof.spaces.storage import NO_HOST_ARRAY, Storage


def is_device_array(value: object) -> bool:
    """Whether `value` is a CUDA array of numba or of another library. A View does not count."""
    cls = type(value)
    marked = hasattr(cls, "__cuda_ndarray__") or hasattr(cls, "__cuda_array_interface__")
    return marked and not isinstance(value, View)


class View(Storage):
    """A labelled array of zeros on a space.

    `layout` is "C", "F", or a tuple of the axes from the slowest-varying in memory to the fastest.

    With `allocate=False` the view has a shape but no storage. With `zeroed=False` its memory is
    left uninitialised, which saves a pass over an output that a kernel will fill.
    """

    __slots__ = ()

    def __init__(
        self,
        label: str,
        shape: int | Sequence[int],
        dtype: DTypeLike = np.float64,
        space: Space | None = None,
        layout: str | Sequence[int] = "C",
        *,
        allocate: bool = True,
        zeroed: bool = True,
    ) -> None:
        self._describe(label, shape, dtype, space, layout)
        if allocate:
            self._allocate(zeroed)

    @classmethod
    def wrap(cls, label: str, array: Any, space: Space | None = None) -> Self:
        """Label a NumPy array or a CUDA array, with no copy and no allocation event."""
        view = cls.__new__(cls)
        if isinstance(array, View):
            if space is None:
                space = array._chosen if array._space._device is None else array._space
            array = array._array
        memory_space = space
        if array is None:
            return cls(label, 0, space=space, allocate=False)
        if on_device := is_device_array(array):
            from kprof.spaces.gpu import memory

            array = memory.adopt(array, space)
            if memory_space is None:
                memory_space = Cuda(memory.current_device(), getattr(array, "stream", 0) or 0)
        elif not isinstance(array, np.ndarray):
            raise TypeError(
                f"view {label!r}: only a NumPy array or a CUDA array can be wrapped, not a "
                f"{type(array).__name__}"
            )
        view._describe(
            label, tuple(array.shape), array.dtype, memory_space, layouts.order_of(array)
        )
        if on_device != isinstance(memory_space, Cuda):
            location = "on a device" if on_device else "in host memory"
            raise ValueError(
                f"view {label!r}: the array is {location}, so it cannot be wrapped for {space!r}. "
                "Make a View there, and deep_copy into it"
            )
        view._chosen = space
        view._chosen_dev_id = None if space is None else space.dev_id
        view._array = array
        view._on_host = NO_HOST_ARRAY if on_device else array
        return view

    def mirror(self, space: Space | None = None) -> "View":
        """Return a new view of this shape, dtype and layout, by default on the host.

        The elements are not copied.
        """
        has_storage = self._array is not None
        label = f"{self._label}_mirror"
        return View(label, self._shape, self._dtype, space, self._order, allocate=has_storage)

    def reinterpret(
        self,
        dtype: DTypeLike | None = None,
        shape: int | Sequence[int] | None = None,
        *,
        start: SupportsIndex | None = None,
    ) -> "View":
        """Return a view of the same bytes with another dtype or shape, with no copy and no event.

        To give a `shape`, this view must be contiguous in C order. Without one, `dtype` must have
        the same size as this view's. The result must cover every byte, unless `start` gives the
        index of the element at which it begins.
        """
        view = View.__new__(View)
        view._alias(self, dtype, shape, start)
        return view

    @contextlib.contextmanager
    def map(self, write: bool = True) -> Iterator[NDArray[Any] | None]:
        """Yield the contents as a NumPy array, and write it back at the end, even on an error.

        With `write=False` the array is read-only. A view with no storage yields None.
        """
        from kprof.spaces.copies import copy

        frame = sys._getframe(2)  # skip contextlib's frame
        site = (frame.f_code.co_filename, frame.f_lineno or 0)
        del frame
        if self._array is None:
            yield None
            return
        host = self if self._space._device is None else self.mirror()
        if host is not self:
            copy(host, self, None, site)
        array = host._array.view()
        array.flags.writeable &= write
        try:
            yield array
        finally:
            if write and host is not self:
                copy(self, host, None, site)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Return the storage itself if it is on the host, or else a copy, which is recorded."""
        from kprof.spaces import copies

        array = self._stored()
        if self._space._device is not None:
            if copy is False:
                raise ValueError(
                    f"view {self._label!r} is on {self._space!r}, so it must be copied"
                )
            host = self.mirror()
            copy = None  # one copy is enough
            copies.copy(host, self, None, caller_location())
            array = host._array
        if copy is False and dtype is not None and np.dtype(dtype) != self._dtype:
            raise ValueError(f"view {self._label!r} holds {self._dtype}, so it must be copied")
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not isinstance(self._space, Cuda) or self._array is None:
            raise AttributeError(f"view {self._label!r} has no storage on a device")
        packed = layouts.is_c_packed(self._array)
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.str,
            "strides": None if packed else tuple(self._array.strides),
            "data": (self._block().ptr if self.size else 0, False),
            "stream": self._space._stream.number,
        }

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError(f"view {self._label!r} has no axes, and so no length")
        return self._shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._indexable()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._indexable()[key] = value

    def __repr__(self) -> str:
        allocate = ", allocate=False" if self._array is None else ""
        return (
            f"View({self._label!r}, {self._shape}, {str(self._dtype)!r}, {self._space!r}, "
            f"{self.layout!r}{allocate})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if self._space._device is not None:
            raise TypeError(f"view {self._label!r} is on a device; deep_copy it to the host first")
        if self._array is None:
            return _without_storage, (
                self._label,
                self._shape,
                self._dtype,
                self._chosen,
                self._order,
            )
        return View.wrap, (self._label, self._array, self._chosen)

    def _indexable(self) -> Any:
        """Return the array to index, or raise if it is not in host memory."""
        if self._space._device is not None:
            raise TypeError(
                f"view {self._label!r} is in {memory_of(self._space._device)}. To reach it from "
                "Python, write `with view.map() as array:`"
            )
        return self._stored()


def _without_storage(*description: Any) -> View:
    """Unpickle a view that has no storage. Pickles refer to this function by name."""
    return View(*description, allocate=False)


def scratch(like: View, space: Space, order: layouts.Order) -> View:
    """Return an uninitialised view with the shape and dtype of `like`, for one step of a copy."""
    return View(f"{like.label}_scratch", like.shape, like.dtype, space, order, zeroed=False)
