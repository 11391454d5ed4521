"""How a tensor's elements lie in memory. Blocked formats pad an axis with zeros to whole blocks."""

from enum import Enum

Shape = tuple[int, ...]
BLOCK = 16


class Format(Enum):
    ND = "ND"  # any rank, in C order
    NCHW = "NCHW"
    HWCN = "HWCN"
    NC1HWC0 = "NC1HWC0"  # channels in C1 blocks of C0
    FRACTAL_Z = "FRACTAL_Z"  # (C1 * H * W, N1, N0, C0): a convolution's weights
    FRACTAL_NZ = "FRACTAL_NZ"  # (..., N1, M1, M0, N0): matrices of M rows and N columns


PLAIN = (Format.ND, Format.NCHW, Format.HWCN)


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def check_origin(shape: Shape, origin: Format) -> None:
    if origin not in PLAIN:
        raise ValueError(f"an origin format is ND, NCHW or HWCN, not {origin.name}")
    if origin is not Format.ND and len(shape) != 4:
        raise ValueError(f"{origin.name} has 4 axes, but the shape is {shape}; use ND")


def nchw(shape: Shape, origin: Format) -> Shape:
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
        return (*batch, blocks(columns), blocks(rows), BLOCK, BLOCK)
    if origin is Format.ND:
        raise ValueError(f"{storage.name} needs named axes; give the origin format NCHW or HWCN")
    n, c, h, w = nchw(shape, origin)
    return {
        Format.NCHW: (n, c, h, w),
        Format.HWCN: (h, w, c, n),
        Format.NC1HWC0: (n, blocks(c), h, w, BLOCK),
        Format.FRACTAL_Z: (blocks(c) * h * w, blocks(n), BLOCK, BLOCK),
    }[storage]
