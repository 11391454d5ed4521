"""`convert(x, format)`, which copies a tensor into another storage format.

Every format can be seen as a sequence of matrices: one matrix of N by C for each pixel, or, for
FRACTAL_NZ, the matrices of the last two axes. An element's offset is then a linear function of five
indices: the matrix, the block of rows, the row in that block, the block of columns, and the column
in that block. So a single kernel can convert between any two formats.
"""

import math
from typing import Any, NamedTuple

import numpy as np

import kprof
from kprof.workloads.shapes.context import InferContext
from kprof.workloads.shapes.formats import BLOCK, PLAIN_FORMATS, Format, block_count, nchw_sizes
from kprof.workloads.shapes.operator import Kind, Operator
from kprof.workloads.shapes.tensor import Tensor


class MatrixLayout(NamedTuple):
    """A matrix's size including padding, and the stride in elements along each of the indices."""

    rows: int
    columns: int
    matrix_stride: int
    row_block_stride: int
    row_stride: int
    column_block_stride: int
    column_stride: int


def _matrix_layout(storage: Format, count: int, rows: int, columns: int) -> MatrixLayout:
    """Return the layout, in the format `storage`, of `count` matrices of `rows` by `columns`."""
    padded_rows = block_count(rows) * BLOCK
    padded_columns = block_count(columns) * BLOCK
    if storage is Format.NC1HWC0:
        return MatrixLayout(
            rows,
            padded_columns,
            matrix_stride=BLOCK,
            row_block_stride=BLOCK * padded_columns * count,
            row_stride=padded_columns * count,
            column_block_stride=count * BLOCK,
            column_stride=1,
        )
    if storage is Format.FRACTAL_Z:
        return MatrixLayout(
            padded_rows,
            padded_columns,
            matrix_stride=padded_rows * BLOCK,
            row_block_stride=BLOCK * BLOCK,
            row_stride=BLOCK,
            column_block_stride=count * padded_rows * BLOCK,
            column_stride=1,
        )
    if storage is Format.FRACTAL_NZ:
        return MatrixLayout(
            padded_rows,
            padded_columns,
            matrix_stride=padded_rows * padded_columns,
            row_block_stride=BLOCK * BLOCK,
            row_stride=BLOCK,
            column_block_stride=padded_rows * BLOCK,
            column_stride=1,
        )
    matrix, row, column = {  # the strides of a plain format
        Format.ND: (rows * columns, columns, 1),
        Format.NCHW: (1, columns * count, count),
        Format.HWCN: (rows * columns, 1, rows),
    }[storage]
    return MatrixLayout(rows, columns, matrix, BLOCK * row, row, BLOCK * column, column)


def _offset(layout: MatrixLayout, matrix: int, row: int, block: int) -> int:
    """Return the offset of the first element of one block of columns, in one row of a matrix."""
    along_rows = row // BLOCK * layout.row_block_stride + row % BLOCK * layout.row_stride
    return matrix * layout.matrix_stride + along_rows + block * layout.column_block_stride


def move_block(
    i: int,
    j: int,
    k: int,
    y: Any,
    y_layout: MatrixLayout,
    x: Any,
    x_layout: MatrixLayout,
    unpadded_shape: Any,
    by_pixel: bool,
) -> None:
    """Copy one block of columns of one row from `x` to `y`, and set any padding in it to zero.

    `i`, `j` and `k` are the matrix, the row and the block. With `by_pixel` they are the row, the
    block and the matrix. `unpadded_shape` is the shape of a matrix without padding.
    """
    matrix, row, block = (k, i, j) if by_pixel else (i, j, k)
    y_start = _offset(y_layout, matrix, row, block)
    x_start = _offset(x_layout, matrix, row, block)
    filled = min(BLOCK, unpadded_shape[1] - block * BLOCK) if row < unpadded_shape[0] else 0
    # The indices are unsigned, so that numba does not check each one for being negative.
    for column in range(filled):
        value = x[np.uint64(x_start + column * x_layout.column_stride)]
        y[np.uint64(y_start + column * y_layout.column_stride)] = value
    for column in range(filled, min(BLOCK, y_layout.columns - block * BLOCK)):
        y[np.uint64(y_start + column * y_layout.column_stride)] = 0


def _as_matrices(x: Tensor, y: Tensor) -> tuple[tuple[int, int, int], Format, Format]:
    """Return (matrix count, rows, columns), and the formats that lay those out in `x` and `y`."""
    formats = [x.storage_format, y.storage_format]
    formats = [x.origin_format if storage is Format.ND else storage for storage in formats]
    if x.origin_format is not Format.ND and Format.FRACTAL_NZ not in formats:
        n, c, h, w = nchw_sizes(x.origin_shape, x.origin_format)
        return (h * w, n, c), formats[0], formats[1]
    if not set(formats) <= {x.origin_format, Format.FRACTAL_NZ}:
        raise ValueError(
            f"{formats[0].name} and {formats[1].name} divide different axes; convert to "
            f"{x.origin_format.name} in between"
        )
    *batch, rows, columns = (1, 1, *x.origin_shape)
    source, target = (Format.ND if storage in PLAIN_FORMATS else storage for storage in formats)
    return (math.prod(batch), rows, columns), source, target


def _describe(context: InferContext) -> list[Tensor]:
    (x,) = context.inputs
    (storage,) = context.attributes
    y = Tensor.describe(x.origin_shape, x.dtype, x.placement, x.origin_format, Format(storage))
    _as_matrices(x, y)  # raises if the two formats cannot be converted directly
    return [y]


def _compute(context: InferContext) -> None:
    (x,) = context.inputs
    (y,) = context.outputs
    sizes, source, target = _as_matrices(x, y)
    x_layout = _matrix_layout(source, *sizes)
    y_layout = _matrix_layout(target, *sizes)
    by_pixel = target in (Format.NCHW, Format.NC1HWC0)  # loop in the output's order in memory
    count = sizes[0]
    rows = y_layout.rows
    blocks_per_row = block_count(y_layout.columns)
    kprof.parallel_for(
        f"{x.storage_format.name} to {y.storage_format.name}",
        (rows, blocks_per_row, count) if by_pixel else (count, rows, blocks_per_row),
        move_block,
        *(y.words(), y_layout, x.words(), x_layout, sizes[1:], by_pixel),
        space=x.placement,
        bytes=context.bytes,
    )


convert = Operator("convert", {"x": Kind.REQUIRED}, ["format"], ["y"], _describe, _compute)
