"""Operators on plain formats: `concat(xs, axis)` and `scale(x, gain, bias=None)`."""

import math
import operator
from typing import Any

import numpy as np

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import Format, Shape
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.tensor import Tensor


def _check_alike(context: InferContext) -> Tensor:
    """Return the first input, if all are stored as they are seen, with one dtype."""
    first = context.inputs[0]
    for x in context.inputs:
        if x.storage_format not in (x.origin_format, Format.ND):
            raise ValueError(
                f"an input is stored as {x.storage_format.name}; convert it to "
                f"{x.origin_format.name} first"
            )
        if x.dtype != first.dtype:
            raise TypeError(f"the inputs must have one dtype, not {first.dtype} and {x.dtype}")
    return first


def _round_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    """Return how many elements lie before, along and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis:][1:])


def place(i: int, j: int, y: Any, x: Any, start: int) -> None:
    y[i, np.uint64(start + j)] = x[i, j]


def _describe_concat(context: InferContext) -> list[Tensor]:
    first, axis = _check_alike(context), operator.index(context.attributes[0])
    shape = list(first.origin_shape)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"the shape {first.origin_shape} has no axis {axis}")
    axis %= len(shape)
    for x in context.instances(0)[1:]:
        if x.origin_format is not first.origin_format:
            raise ValueError(
                f"the inputs mix {first.origin_format.name} and {x.origin_format.name}"
            )
        other = x.origin_shape
        if len(other) != len(shape) or any(n != shape[a] for a, n in enumerate(other) if a != axis):
            raise ValueError(f"{first.origin_shape} and {other} may differ on axis {axis} alone")
        shape[axis] += other[axis]
    return [Tensor.describe(tuple(shape), first.dtype, first.placement, first.origin_format)]


def _compute_concat(context: InferContext) -> None:
    (y,), (axis,), start = context.outputs, context.attributes, 0
    rows, along, after = _round_axis(y.origin_shape, axis)
    joined = y.words((rows, along * after))
    for x in context.instances(0):
        extent = (rows, x.origin_shape[axis] * after)
        share = context.bytes * x.size // max(y.size, 1)
        part = x.words(extent)
        kprof.parallel_for(
            "concat", extent, place, joined, part, start, space=y.placement, bytes=share
        )
        start += extent[1]


def multiply(i: int, c: int, k: int, y: Any, x: Any, gain: Any) -> None:
    y[i, c, k] = x[i, c, k] * gain[c]


def multiply_add(i: int, c: int, k: int, y: Any, x: Any, gain: Any, bias: Any) -> None:
    y[i, c, k] = x[i, c, k] * gain[c] + bias[c]


def _round_channels(x: Tensor) -> tuple[int, int, int]:
    """ND has its channels last."""
    return _round_axis(x.origin_shape or (1,), x.origin_format.name.find("C"))


def _describe_scale(context: InferContext) -> list[Tensor]:
    x = _check_alike(context)
    if x.dtype not in (np.float32, np.float64):
        raise TypeError(f"x must be float32 or float64, not {x.dtype}")
    wanted = (_round_channels(x)[1],)
    shapes = {"gain": context.required_input_shape(1), "bias": context.optional_input_shape(2)}
    for name, shape in shapes.items():
        if shape not in (None, wanted):
            raise ValueError(f"{name} needs a value for each channel: shape {wanted}, not {shape}")
    return [Tensor.describe(x.origin_shape, x.dtype, x.placement, x.origin_format)]


def _compute_scale(context: InferContext) -> None:
    (x, *factors), (y,) = context.inputs, context.outputs
    extent = _round_channels(x)
    kprof.parallel_for(
        "scale",
        extent,
        multiply if context.optional_input(2) is None else multiply_add,
        *(each.data.reinterpret(shape=extent) for each in (y, x)),
        *(each.data for each in factors),
        space=x.placement,
        bytes=context.bytes,
        flops=x.size * len(factors),
    )


concat = Operator(
    "concat", {"xs": Kind.DYNAMIC}, ["axis"], ["y"], _describe_concat, _compute_concat
)
scale = Operator(
    "scale",
    {"x": Kind.REQUIRED, "gain": Kind.REQUIRED, "bias": Kind.OPTIONAL},
    [],
    ["y"],
    _describe_scale,
    _compute_scale,
)
