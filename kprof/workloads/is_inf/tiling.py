"""Planning an `is_inf` launch: which variant runs, and how the elements are split into blocks."""

from enum import IntEnum
from typing import NamedTuple

import kprof
from kprof.workloads.shapes import Tensor

#: Each block starts at a multiple of this many bytes, in the input, the output and the workspace.
ALIGNMENT = 32
# Block lengths are in elements.
MIN_BLOCK_LENGTH = 1024  # for a shorter block, the cost of starting its loop would dominate
MAX_HOST_BLOCK_LENGTH = 1 << 18
DEVICE_BLOCK_LENGTH = 4096
DEVICE_LANES = 256


class Key(IntEnum):
    """Identifies the kernel's variant. The names are the dtypes', so bfloat16 needs no import."""

    float16 = 1
    float32 = 2
    bfloat16 = 3


class Tiling(NamedTuple):
    """The plan of one `is_inf` launch."""

    key: Key
    blocks: int
    length: int  # the number of elements in each block except the last
    tail: int  # the number of elements in the last block, whose end need not be aligned
    lanes: int  # the number of threads that share a block
    workspace: tuple[int, int]  # its shape: a row for each block, with a one-byte flag per lane

    @property
    def workspace_bytes(self) -> int:
        return self.workspace[0] * self.workspace[1]


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def _align_up(count: int) -> int:
    return _ceil_div(count, ALIGNMENT) * ALIGNMENT


def tile(x: Tensor) -> Tiling:
    """Return the plan for `is_inf(x)`. This needs only the tensor's description, and no data."""
    dtype, size, space = x.dtype, x.size, x.placement
    key = Key.__members__.get(dtype.name)
    if key is None or not dtype.isnative:
        raise TypeError(f"x must be float16, float32 or bfloat16 in native order, not {dtype}")
    if space.memory == "Host":
        workers = space.n if isinstance(space, kprof.Threads) else 1
        # Give each worker the same number of blocks. The smallest element, the output's, is one
        # byte, so a length that is a multiple of `ALIGNMENT` aligns the blocks in every array.
        blocks_per_worker = max(1, _ceil_div(size, workers * MAX_HOST_BLOCK_LENGTH))
        length = max(MIN_BLOCK_LENGTH, _align_up(_ceil_div(size, workers * blocks_per_worker)))
        lanes = 1
    else:
        length = DEVICE_BLOCK_LENGTH
        lanes = DEVICE_LANES
    blocks = _ceil_div(size, length)
    tail = size - max(blocks - 1, 0) * length
    return Tiling(key, blocks, length, tail, lanes, (blocks, _align_up(lanes)))
