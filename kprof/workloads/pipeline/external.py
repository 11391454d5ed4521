"""Inputs that the caller feeds."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
from attrs import converters, validators

from kprof import View
from kprof.workloads.pipeline.batches import Batch, Shape, as_view, copy_batch, memory_of
from kprof.workloads.pipeline.operators import (
    FLAG,
    TEXT,
    Operator,
    Stage,
    Step,
    dtype_name,
    whole,
)


@attrs.frozen
class ExternalInput(Operator):
    """Gives what `Pipeline.feed` was given. `dtype`, `ndim` and `layout` are checked if set.

    With `no_copy`, data is by default read where it is. With `blocking`, a consumer that is ahead
    of the feeding waits for another thread to feed, where it would otherwise get an error.
    """

    DEVICES = ("cpu", "gpu")

    dtype: str | None = attrs.field(default=None, converter=converters.optional(dtype_name))
    ndim: int | None = attrs.field(default=None, validator=validators.optional(whole(0)))
    layout: str = attrs.field(default="", validator=TEXT)
    no_copy: bool = attrs.field(default=False, validator=FLAG)
    blocking: bool = attrs.field(default=False, validator=FLAG)

    def __attrs_post_init__(self) -> None:
        if self.layout and self.ndim not in (None, len(self.layout)):
            raise ValueError(f"{self.name!r}: layout {self.layout!r} has not {self.ndim} axes")
        if self.layout:
            object.__setattr__(self, "ndim", len(self.layout))

    def accept(self, stage: Stage, given: Batch, copy: bool | None, kernel: bool) -> Batch:
        """Check what is fed, and return the batch to queue."""
        given.layout = given.layout or self.layout
        found = {"dtype": given.dtype.name, "ndim": given.ndim, "layout": given.layout}
        for key, value in found.items():
            if getattr(self, key) not in (None, "", value):
                raise ValueError(f"{self.name!r} takes {key} {getattr(self, key)}, not {value}")
        if given.layout and len(given.layout) != given.ndim:
            raise ValueError(f"{self.name!r}: layout {given.layout!r} has not {given.ndim} axes")
        if self.no_copy if copy is None else not copy:
            if memory_of(given.space) != memory_of(stage.space):
                raise ValueError(
                    f"{self.name!r} is on {memory_of(stage.space)} and the data is on "
                    f"{memory_of(given.space)}, so it must be copied. Feed it with copy=True"
                )
            return given
        batch = stage.pools[self.name].take(given.shapes, given.dtype, given.layout)
        copy_batch(batch, given, kernel)
        return batch

    def run(self, stage: Stage, step: Step) -> list[Batch]:
        assert stage.fed is not None
        batch = stage.fed.popleft()
        if not step.data:  # inputs run first, and the first sets the size
            step.size = len(batch)
        elif len(batch) != step.size:
            raise ValueError(
                f"{self.name!r} was fed {len(batch)} samples, but {next(iter(step.data))!r} "
                f"{step.size}. Inputs must agree for each batch"
            )
        return [batch]


def describe(data: Any, shapes: Sequence[Shape] | None, layout: str, most: int) -> Batch:
    """Return the caller's buffers as a batch of at most `most` samples, with no copy."""
    views = [as_view(each, "fed") for each in (data if isinstance(data, list | tuple) else [data])]
    for view in views:
        dtype_name(view.dtype)
    if len({(view.dtype, memory_of(view.space)) for view in views}) > 1:
        raise ValueError("a batch's samples must have one dtype, and be in one memory")
    if isinstance(data, list | tuple):
        shapes = [view.shape for view in views] if shapes is None else shapes
        _check_shapes(shapes, most)
        if len(shapes) != len(views):
            raise ValueError(f"{len(views)} buffers were fed with {len(shapes)} shapes")
        return Batch(list(map(_shaped, views, map(tuple, shapes))), layout)
    (buffer,) = views
    if shapes is None:  # its first axis counts the samples
        shapes = [buffer.shape[1:]] * len(buffer)
    _check_shapes(shapes, most)
    return Batch.within(_shaped(buffer, (sum(map(math.prod, shapes)),)), shapes, layout)


def _check_shapes(shapes: Sequence[Shape], most: int) -> None:
    if not 1 <= len(shapes) <= most:
        raise ValueError(f"a batch has from 1 to {most} samples, not {len(shapes)}")
    if len(set(map(len, shapes))) > 1:
        raise ValueError("a batch's samples must have one rank")


def _shaped(view: View, shape: Shape) -> View:
    if view.size != math.prod(shape):
        raise ValueError(f"the shapes need {math.prod(shape)} elements, but {view.size} were fed")
    return view if view.shape == shape else view.reinterpret(shape=shape)
