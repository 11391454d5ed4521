"""`convert(x, format)`: the same tensor in another storage format.

Each format is a stack of matrices: of N by C for each pixel, or for FRACTAL_NZ, of the last two
axes. An element's offset is then linear in five indices, so one kernel serves every pair.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import BLOCK, PLAIN, Format, blocks, nchw
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.tensor import Tensor


class Stack(NamedTuple):
    """The sizes of a matrix, padding included, and the steps in memory along each index."""

    rows: int
    columns: int
    matrix_step: int
    row_block_step: int
    row_step: int
    column_block_step: int
    column_step: int


def _stack(storage: Format, count: int, rows: int, columns: int) -> Stack:
    high, wide = blocks(rows) * BLOCK, blocks(columns) * BLOCK
    if storage is Format.NC1HWC0:
        return Stack(rows, wide, BLOCK, BLOCK * wide * count, wide * count, count * BLOCK, 1)
    if storage is Format.FRACTAL_Z:
        return Stack(high, wide, high * BLOCK, BLOCK * BLOCK, BLOCK, count * high * BLOCK, 1)
    if storage is Format.FRACTAL_NZ:
        return Stack(high, wide, high * wide, BLOCK * BLOCK, BLOCK, high * BLOCK, 1)
    matrix, row, column = {
        Format.ND: (rows * columns, columns, 1),
        Format.NCHW: (1, columns * count, count),
        Format.HWCN: (rows * columns, 1, rows),
    }[storage]
    return Stack(rows, columns, matrix, BLOCK * row, row, BLOCK * column, column)


def _offset(stack: Stack, matrix: int, row: int, block: int) -> int:
    along_rows = row // BLOCK * stack.row_block_step + row % BLOCK * stack.row_step
    return matrix * stack.matrix_step + along_rows + block * stack.column_block_step


def move_block(
    i: int, j: int, k: int, y: Any, to: Stack, x: Any, of: Stack, real: Any, by_pixel: bool
) -> None:
    """Move one block of a row. `real` is a matrix's shape without padding."""
    matrix, row, block = (k, i, j) if by_pixel else (i, j, k)
    target, source = _offset(to, matrix, row, block), _offset(of, matrix, row, block)
    filled = min(BLOCK, real[1] - block * BLOCK) if row < real[0] else 0
    # Unsigned, so that numba does not test each index for a count from the end.
    for at in range(filled):
        y[np.uint64(target + at * to.column_step)] = x[np.uint64(source + at * of.column_step)]
    for at in range(filled, min(BLOCK, to.columns - block * BLOCK)):
        y[np.uint64(target + at * to.column_step)] = 0


def _stacks(x: Tensor, y: Tensor) -> tuple[tuple[int, int, int], Format, Format]:
    """Return the stack's sizes, and the format in which to read each side as one."""
    sides = [x.storage_format, y.storage_format]
    sides = [x.origin_format if side is Format.ND else side for side in sides]
    if x.origin_format is not Format.ND and Format.FRACTAL_NZ not in sides:
        n, c, h, w = nchw(x.origin_shape, x.origin_format)
        return (h * w, n, c), sides[0], sides[1]
    if not set(sides) <= {x.origin_format, Format.FRACTAL_NZ}:
        raise ValueError(
            f"{sides[0].name} and {sides[1].name} divide different axes; convert to "
            f"{x.origin_format.name} in between"
        )
    *batch, rows, columns = (1, 1, *x.origin_shape)
    source, target = (Format.ND if side in PLAIN else side for side in sides)
    return (math.prod(batch), rows, columns), source, target


def _describe(context: InferContext) -> list[Tensor]:
    (x,), (storage,) = context.inputs, context.attributes
    y = Tensor.describe(x.origin_shape, x.dtype, x.placement, x.origin_format, Format(storage))
    _stacks(x, y)
    return [y]


def _compute(context: InferContext) -> None:
    (x,), (y,) = context.inputs, context.outputs
    sizes, source, target = _stacks(x, y)
    of, to = _stack(source, *sizes), _stack(target, *sizes)
    by_pixel = target in (Format.NCHW, Format.NC1HWC0)  # follow the order of the output
    count, across = sizes[0], blocks(to.columns)
    kprof.parallel_for(
        f"{x.storage_format.name} to {y.storage_format.name}",
        (to.rows, across, count) if by_pixel else (count, to.rows, across),
        move_block,
        *(y.words(), to, x.words(), of, sizes[1:], by_pixel),
        space=x.placement,
        bytes=context.bytes,
    )


convert = Operator("convert", {"x": Kind.REQUIRED}, ["format"], ["y"], _describe, _compute)
