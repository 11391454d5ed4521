"""Checks the arguments of a launch: its extent, its space, its values and its outputs.

In each function, `name` is the kernel's name, for error messages.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kprof.spaces.base import Space, checked_space, memory_of
from kprof.spaces.host import DEFAULT_SPACE
from kprof.spaces.options import INDEX_LIMIT, PatternOptions
from kprof.spaces.view import View, is_device_array


def bounds_of(name: str, extent: Any) -> tuple[int, ...]:
    """Return the start, count and step of each dimension of `extent`, in one flat tuple."""
    dimensions = extent if isinstance(extent, tuple | list) else (extent,)
    if not 1 <= len(dimensions) <= 3:
        raise ValueError(f"kernel {name!r}: an extent has 1 to 3 dimensions, not {len(dimensions)}")
    bounds: tuple[int, ...] = ()
    total = 1
    for dimension in dimensions:
        if type(dimension) is not range:
            try:
                count = operator.index(dimension)
            except TypeError:
                raise TypeError(
                    f"kernel {name!r}: the extent must be a count, a range, or a tuple of those, "
                    f"not {dimension!r}"
                ) from None
            if count < 0:
                raise ValueError(f"kernel {name!r}: the count {count} is negative")
            dimension = range(count)
        start, step = dimension.start, dimension.step
        if not (
            -INDEX_LIMIT < start < INDEX_LIMIT
            and -INDEX_LIMIT < dimension.stop < INDEX_LIMIT
            and -INDEX_LIMIT < step < INDEX_LIMIT
        ):
            total = INDEX_LIMIT
            break
        bounds += (start, len(dimension), step)
        total *= len(dimension)
    if total >= INDEX_LIMIT:
        raise ValueError(f"kernel {name!r}: the extent {extent!r} is beyond 2**62")
    return bounds


def _views(values: Sequence[Any]) -> Iterator[View]:
    """Yield the views among `values`, including those inside tuples."""
    for value in values:
        if isinstance(value, View):
            yield value
        elif isinstance(value, tuple):
            yield from _views(value)


def space_of(name: str, values: Sequence[Any], space: Any) -> Space:
    """Return the space to launch on.

    That is `space` if it is given. Otherwise it is the space that was given to the views among
    `values`, which must all agree, or else the first device that holds a view, or else `Threads()`.
    """
    if space is not None:
        return checked_space(space)
    views = list(_views(values))
    deciding = [view for view in views if view._chosen is not None]
    if not deciding:
        deciding = [view for view in views if view.space._device is not None][:1]
    for view in deciding[1:]:
        if view.space != deciding[0].space:
            if view.space._device == deciding[0].space._device:
                advice = "Choose with space="
            else:
                advice = "deep_copy one of them to the other's space"
            raise ValueError(
                f"kernel {name!r}: view {deciding[0].label!r} is on {deciding[0].space!r} but "
                f"{view.label!r} is on {view.space!r}. {advice}"
            )
    return deciding[0].space if deciding else DEFAULT_SPACE


def convert_for_space(name: str, value: Any, role: str, space: Space) -> Any:
    """Return `value` in the form that a kernel on `space` takes, or raise if it is out of reach.

    `role` describes the value for error messages, as in "argument 2".
    """
    if isinstance(value, tuple):
        items = [convert_for_space(name, item, role, space) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, View):
        if value.array is None:
            raise ValueError(f"kernel {name!r}: view {value.label!r} has no storage")
        if value.space._device == space._device:
            return value.array
        role = f"view {value.label!r}"
        location = memory_of(value.space._device)
    elif is_device_array(value):
        if space._device is not None:
            from kprof.spaces.gpu import memory

            return memory.adopt(value, space)
        location = "device memory"
    elif isinstance(value, np.ndarray | np.void) and space._device is not None:
        location = memory_of(None)
    elif isinstance(value, list | dict | set):
        raise TypeError(f"kernel {name!r}: {role} is a {type(value).__name__}; pass an array")
    else:
        return bool(value) if isinstance(value, np.bool_) else value
    raise ValueError(
        f"kernel {name!r} cannot run on {space!r}: {role} is in {location}. "
        "deep_copy it into a View on that space, or launch on another with space="
    )


def check_outputs(
    name: str, options: PatternOptions, count: int, bounds: Sequence[int], outputs: Sequence[Any]
) -> None:
    """Check that `outputs` have room for the results, which include `count` reduced values.

    A scan's first output must also cover every index of `bounds`.
    """
    parameter = "out"
    if options.kind == "scan":
        _check_scan_output(name, bounds, tuple(outputs[0].shape))
        outputs = outputs[1:]
        parameter = "total"
    for output in outputs:
        if options.shape:
            fits, required = tuple(output.shape) == options.shape, f"shape {options.shape}"
        elif len(outputs) == 1 and count > 1:
            fits, required = tuple(output.shape) == (count,), f"shape ({count},)"
        else:
            fits, required = output.size == 1, "one element"
        if not fits:
            raise ValueError(
                f"kernel {name!r}: {parameter} must have {required}, "
                f"not shape {tuple(output.shape)}"
            )


def _check_scan_output(name: str, bounds: Sequence[int], shape: tuple[int, ...]) -> None:
    """Check that an output of this shape has every index that the scan writes to."""
    if len(bounds) != 3 * len(shape):
        raise ValueError(
            f"kernel {name!r}: out has shape {shape}, but the extent is {len(bounds) // 3}-D"
        )
    if not math.prod(bounds[1::3]):
        return  # an empty scan writes nothing
    for axis, size in enumerate(shape):
        start, length, step = bounds[3 * axis : 3 * axis + 3]
        for index in (start, start + (length - 1) * step):
            if not 0 <= index < size:
                raise ValueError(
                    f"kernel {name!r}: out has shape {shape}, but the scan writes at index "
                    f"{index} of axis {axis}"
                )
