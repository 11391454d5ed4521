"""Checking a launch: its extent, its space, its values and its outputs."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kprof.spaces.base import Space, checked_space, memory_of
from kprof.spaces.host import DEFAULT
from kprof.spaces.operations import Job
from kprof.spaces.view import View, is_device_array

LIMIT = 1 << 62  # leaves room to add a stride


def bounds_of(name: str, extent: Any) -> tuple[int, ...]:
    """Return the start, count and step of each dimension, in one tuple."""
    dimensions = extent if isinstance(extent, tuple | list) else (extent,)
    if not 1 <= len(dimensions) <= 3:
        raise ValueError(f"kernel {name!r}: an extent has 1 to 3 dimensions, not {len(dimensions)}")
    bounds: tuple[int, ...] = ()
    total = 1
    for each in dimensions:
        if type(each) is not range:
            try:
                count = operator.index(each)
            except TypeError:
                raise TypeError(
                    f"kernel {name!r}: the extent must be a count, a range, or a tuple of those, "
                    f"not {each!r}"
                ) from None
            if count < 0:
                raise ValueError(f"kernel {name!r}: the count {count} is negative")
            each = range(count)
        start, step = each.start, each.step
        if not (-LIMIT < start < LIMIT and -LIMIT < each.stop < LIMIT and -LIMIT < step < LIMIT):
            total = LIMIT
            break
        bounds += (start, len(each), step)
        total *= len(each)
    if total >= LIMIT:
        raise ValueError(f"kernel {name!r}: the extent {extent!r} is beyond 2**62")
    return bounds


def _views(values: Sequence[Any]) -> Iterator[View]:
    for value in values:
        if isinstance(value, View):
            yield value
        elif isinstance(value, tuple):
            yield from _views(value)


def space_of(name: str, values: Sequence[Any], space: Any) -> Space:
    """Return the space that was asked for, or else the one on which the views were made."""
    if space is not None:
        return checked_space(space)
    views = list(_views(values))
    voters = [view for view in views if view._chosen is not None]
    voters = voters or [view for view in views if view.space._device is not None][:1]
    for view in voters[1:]:
        if view.space != voters[0].space:
            same_memory = view.space._device == voters[0].space._device
            raise ValueError(
                f"kernel {name!r}: view {voters[0].label!r} is on {voters[0].space!r} but "
                f"{view.label!r} is on {view.space!r}. "
                + ("Choose with space=" if same_memory else "deep_copy one of them to the other's")
            )
    return voters[0].space if voters else DEFAULT


def placed(name: str, value: Any, role: str, space: Space) -> Any:
    """Return a value as a kernel on `space` takes it. `role` says what it is, for errors."""
    if isinstance(value, tuple):
        parts = [placed(name, part, role, space) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    if isinstance(value, View):
        if value.array is None:
            raise ValueError(f"kernel {name!r}: view {value.label!r} has no storage")
        if value.space._device == space._device:
            return value.array
        role, where = f"view {value.label!r}", memory_of(value.space._device)
    elif is_device_array(value):
        if space._device is not None:
            from kprof.spaces.gpu import memory

            return memory.adopt(value, space)
        where = "device memory"
    elif isinstance(value, np.ndarray | np.void) and space._device is not None:
        where = memory_of(None)
    elif isinstance(value, list | dict | set):
        raise TypeError(f"kernel {name!r}: {role} is a {type(value).__name__}; pass an array")
    else:
        return bool(value) if isinstance(value, np.bool_) else value
    raise ValueError(
        f"kernel {name!r} cannot run on {space!r}: {role} is in {where}. deep_copy it into a View "
        "on that space, or launch on another with space="
    )


def check_outputs(
    name: str, job: Job, count: int, bounds: Sequence[int], outputs: Sequence[Any]
) -> None:
    """Check that the outputs have room for a scan, and for `count` reduced values."""
    word = "out"
    if job.kind == "scan":
        shape, outputs, word = tuple(outputs[0].shape), outputs[1:], "total"
        if len(bounds) != 3 * len(shape):
            raise ValueError(
                f"kernel {name!r}: out has shape {shape}, but the extent is {len(bounds) // 3}-D"
            )
        for axis, size in enumerate(shape if math.prod(bounds[1::3]) else ()):
            start, length, step = bounds[3 * axis : 3 * axis + 3]
            for index in (start, start + (length - 1) * step):
                if not 0 <= index < size:
                    raise ValueError(
                        f"kernel {name!r}: out has shape {shape}, but the scan writes at index "
                        f"{index} of axis {axis}"
                    )
    for output in outputs:
        shared = len(outputs) == 1 and count > 1
        if tuple(output.shape) != (count,) if shared else output.size != 1:
            room = f"shape ({count},)" if shared else "one element"
            raise ValueError(
                f"kernel {name!r}: {word} must have {room}, not shape {tuple(output.shape)}"
            )
