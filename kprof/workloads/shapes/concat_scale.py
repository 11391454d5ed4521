"""The operators `concat(xs, axis)` and `scale(x, gain, bias=None)`, for plain formats."""

import math
import operator
from typing import Any

import numpy as np

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import Format, Shape
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.tensor import Tensor


def _check_plain_inputs(context: InferContext) -> Tensor:
    """Check that all inputs are stored in their origin format with one dtype. Return the first."""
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


def _split_at_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    """Return the sizes of `shape` collapsed to three axes: before `axis`, along it, and after."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis:][1:])


def copy_columns(i: int, j: int, y: Any, x: Any, start: int) -> None:
    """Copy one element of `x` into `y`, shifted `start` columns to the right."""
    y[i, np.uint64(start + j)] = x[i, j]


def _describe_concat(context: InferContext) -> list[Tensor]:
    first = _check_plain_inputs(context)
    axis = operator.index(context.attributes[0])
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
        if len(other) != len(shape) or any(
            size != shape[index] for index, size in enumerate(other) if index != axis
        ):
            raise ValueError(f"{first.origin_shape} and {other} may differ on axis {axis} alone")
        shape[axis] += other[axis]
    return [Tensor.describe(tuple(shape), first.dtype, first.placement, first.origin_format)]


def _compute_concat(context: InferContext) -> None:
    """Treat each tensor as a matrix, and launch one kernel to copy each input into its columns."""
    (y,) = context.outputs
    (axis,) = context.attributes
    start = 0
    rows, along, after = _split_at_axis(y.origin_shape, axis)
    joined = y.words((rows, along * after))
    for x in context.instances(0):
        extent = (rows, x.origin_shape[axis] * after)
        traffic = context.bytes * x.size // max(y.size, 1)  # this input's share of the bytes
        args = joined, x.words(extent), start
        kprof.parallel_for("concat", extent, copy_columns, *args, space=y.placement, bytes=traffic)
        start += extent[1]


def multiply(i: int, c: int, k: int, y: Any, x: Any, gain: Any) -> None:
    y[i, c, k] = x[i, c, k] * gain[c]


def multiply_add(i: int, c: int, k: int, y: Any, x: Any, gain: Any, bias: Any) -> None:
    y[i, c, k] = x[i, c, k] * gain[c] + bias[c]


def _split_at_channels(x: Tensor) -> tuple[int, int, int]:
    """Like `_split_at_axis`, for the channel axis. In the format ND, that is the last axis."""
    axis = -1 if x.origin_format is Format.ND else x.origin_format.name.index("C")
    return _split_at_axis(x.origin_shape or (1,), axis)  # a scalar has one channel


def _describe_scale(context: InferContext) -> list[Tensor]:
    x = _check_plain_inputs(context)
    if x.dtype not in (np.float32, np.float64):
        raise TypeError(f"x must be float32 or float64, not {x.dtype}")
    factor_shape = (_split_at_channels(x)[1],)
    shapes = {"gain": context.required_input_shape(1), "bias": context.optional_input_shape(2)}
    for name, shape in shapes.items():
        if shape not in (None, factor_shape):
            raise ValueError(
                f"{name} needs a value for each channel: shape {factor_shape}, not {shape}"
            )
    return [Tensor.describe(x.origin_shape, x.dtype, x.placement, x.origin_format)]


def _compute_scale(context: InferContext) -> None:
    x, *factors = context.inputs
    (y,) = context.outputs
    extent = _split_at_channels(x)
    kprof.parallel_for(
        "scale",
        extent,
        multiply if context.optional_input(2) is None else multiply_add,
        *(tensor.data.reinterpret(shape=extent) for tensor in (y, x)),
        *(tensor.data for tensor in factors),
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
