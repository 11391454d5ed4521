"""`ExternalInput`, an operator whose batches come from calls to `Pipeline.feed`."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
from attrs import converters, validators

from kprof import View
from kprof.workloads.pipeline.batches import Batch, Shape, as_view, copy_batch, memory_of
from kprof.workloads.pipeline.operators import (
    IS_BOOL,
    IS_STR,
    Operator,
    Stage,
    Step,
    dtype_name,
    int_at_least,
)


@attrs.frozen
class ExternalInput(Operator):
    """An operator that outputs the data passed to `Pipeline.feed`.

    If `dtype`, `ndim` or `layout` is set, each batch is checked against it. With `no_copy`, the
    data is by default used in place. If the consumer asks for a batch that has not been fed, it
    gets an error; with `blocking`, it waits for another thread to feed one.
    """

    DEVICES = ("cpu", "gpu")

    dtype: str | None = attrs.field(default=None, converter=converters.optional(dtype_name))
    ndim: int | None = attrs.field(default=None, validator=validators.optional(int_at_least(0)))
    layout: str = attrs.field(default="", validator=IS_STR)
    no_copy: bool = attrs.field(default=False, validator=IS_BOOL)
    blocking: bool = attrs.field(default=False, validator=IS_BOOL)

    def __attrs_post_init__(self) -> None:
        if self.layout and self.ndim not in (None, len(self.layout)):
            raise ValueError(
                f"{self.name!r}: layout {self.layout!r} does not have {self.ndim} axes"
            )
        if self.layout:
            object.__setattr__(self, "ndim", len(self.layout))

    def accept(self, stage: Stage, given: Batch, copy: bool | None, kernel: bool) -> Batch:
        """Check a batch that is being fed, and return the batch to queue: itself, or a copy.

        `copy` and `kernel` are as in `Pipeline.feed`.
        """
        given.layout = given.layout or self.layout
        actual = {"dtype": given.dtype.name, "ndim": given.ndim, "layout": given.layout}
        for key, value in actual.items():
            if getattr(self, key) not in (None, "", value):
                raise ValueError(f"{self.name!r} takes {key} {getattr(self, key)}, not {value}")
        if given.layout and len(given.layout) != given.ndim:
            raise ValueError(
                f"{self.name!r}: layout {given.layout!r} does not have {given.ndim} axes"
            )
        if copy is None:
            copy = not self.no_copy
        if not copy:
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
        assert stage.input_queue is not None
        batch = stage.input_queue.popleft()
        if not step.data:  # external inputs are the first stages, and the first sets the size
            step.size = len(batch)
        elif len(batch) != step.size:
            raise ValueError(
                f"{self.name!r} was fed {len(batch)} samples, but {next(iter(step.data))!r} "
                f"was fed {step.size}. All inputs must get the same number for each batch"
            )
        return [batch]


def wrap_as_batch(
    data: Any, shapes: Sequence[Shape] | None, layout: str, max_samples: int
) -> Batch:
    """Wrap the arguments of `Pipeline.feed` as a batch, without copying the data."""
    is_list = isinstance(data, list | tuple)
    buffers = data if is_list else [data]
    views = [as_view(buffer, "fed") for buffer in buffers]
    for view in views:
        dtype_name(view.dtype)  # raises unless it is numeric
    if len({(view.dtype, memory_of(view.space)) for view in views}) > 1:
        raise ValueError("a batch's samples must have one dtype, and be in one memory")
    if is_list:
        shapes = [view.shape for view in views] if shapes is None else shapes
        _check_shapes(shapes, max_samples)
        if len(shapes) != len(views):
            raise ValueError(f"{len(views)} buffers were fed with {len(shapes)} shapes")
        return Batch(list(map(_reshape, views, map(tuple, shapes))), layout)
    (buffer,) = views
    if shapes is None:  # each index of its first axis is one sample
        shapes = [buffer.shape[1:]] * len(buffer)
    _check_shapes(shapes, max_samples)
    return Batch.within(_reshape(buffer, (sum(map(math.prod, shapes)),)), shapes, layout)


def _check_shapes(shapes: Sequence[Shape], max_samples: int) -> None:
    if not 1 <= len(shapes) <= max_samples:
        raise ValueError(f"a batch has from 1 to {max_samples} samples, not {len(shapes)}")
    if len(set(map(len, shapes))) > 1:
        raise ValueError("a batch's samples must have one rank")


def _reshape(view: View, shape: Shape) -> View:
    if view.size != math.prod(shape):
        raise ValueError(f"the shapes need {math.prod(shape)} elements, but {view.size} were fed")
    return view if view.shape == shape else view.reinterpret(shape=shape)
