"""The layouts of a tensor's elements in memory.

A tensor's origin format is how the user sees it, and its storage format is how it is laid out. A
blocked format splits one or two axes into blocks of `BLOCK` elements, and pads them with zeros.
"""

from enum import Enum

Shape = tuple[int, ...]
BLOCK = 16


class Format(Enum):
    """A layout. N, C, H and W are the batch, channel, height and width axes.

    In a blocked format, axis X is split into X1 blocks of X0 elements each.
    """

    ND = "ND"  # any rank, in C order
    NCHW = "NCHW"
    HWCN = "HWCN"
    NC1HWC0 = "NC1HWC0"  # channels in C1 blocks of C0
    FRACTAL_Z = "FRACTAL_Z"  # (C1 * H * W, N1, N0, C0): a convolution's weights
    FRACTAL_NZ = "FRACTAL_NZ"  # (..., N1, M1, M0, N0): matrices of M rows and N columns


PLAIN_FORMATS = (Format.ND, Format.NCHW, Format.HWCN)


def block_count(size: int) -> int:
    """Return the number of blocks that `size` elements need."""
    return (size + BLOCK - 1) // BLOCK


def check_origin(shape: Shape, origin: Format) -> None:
    """Raise ValueError unless `origin` is a plain format that can have this shape."""
    if origin not in PLAIN_FORMATS:
        raise ValueError(f"an origin format is ND, NCHW or HWCN, not {origin.name}")
    if origin is not Format.ND and len(shape) != 4:
        raise ValueError(f"{origin.name} has 4 axes, but the shape is {shape}; use ND")


def nchw_sizes(shape: Shape, origin: Format) -> Shape:
    """Return the sizes of an NCHW or HWCN shape, in the order NCHW."""
    return tuple(shape[origin.name.index(axis)] for axis in "NCHW")


def storage_shape(shape: Shape, origin: Format, storage: Format) -> Shape:
    """Return the shape in memory of a tensor that the user sees as `shape` in `origin`."""
    check_origin(shape, origin)
    if storage in (origin, Format.ND):
        return shape
    if storage is Format.FRACTAL_NZ:
        if len(shape) < 2:
            raise ValueError(f"FRACTAL_NZ holds matrices, but the shape is {shape}; add an axis")
        *batch, rows, columns = shape
        return (*batch, block_count(columns), block_count(rows), BLOCK, BLOCK)
    if origin is Format.ND:
        raise ValueError(f"{storage.name} needs named axes; give the origin format NCHW or HWCN")
    n, c, h, w = nchw_sizes(shape, origin)
    return {
        Format.NCHW: (n, c, h, w),
        Format.HWCN: (h, w, c, n),
        Format.NC1HWC0: (n, block_count(c), h, w, BLOCK),
        Format.FRACTAL_Z: (block_count(c) * h * w, block_count(n), BLOCK, BLOCK),
    }[storage]
