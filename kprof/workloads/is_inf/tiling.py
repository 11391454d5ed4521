"""The step before the kernel: which variant runs, and how the elements are cut into blocks."""

from enum import IntEnum
from typing import NamedTuple

import kprof
from kprof.workloads.shapes import Tensor

#: Each block starts at a multiple of this many bytes, in the input, the output and the workspace.
ALIGNMENT = 32
SHORTEST = 1024  # a block's elements; fewer would not pay for starting its loop
HOST_LONGEST = 1 << 18
DEVICE_LONGEST = 4096
DEVICE_LANES = 256


class Key(IntEnum):
    """Chooses the kernel's variant. Named like the dtypes, so that bfloat16 needs no import."""

    float16 = 1
    float32 = 2
    bfloat16 = 3


class Tiling(NamedTuple):
    key: Key
    blocks: int
    length: int  # the elements of each block but the last
    tail: int  # those of the last, which may end at any byte
    lanes: int  # the threads that share a block
    workspace: tuple[int, int]  # a row of bytes for each block, with a flag for each lane

    @property
    def workspace_bytes(self) -> int:
        return self.workspace[0] * self.workspace[1]


def _aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def tile(x: Tensor) -> Tiling:
    """Plan `is_inf(x)`. This needs no data."""
    dtype, size, space = x.dtype, x.size, x.placement
    key = Key.__members__.get(dtype.name)
    if key is None or not dtype.isnative:
        raise TypeError(f"x must be float16, float32 or bfloat16 in native order, not {dtype}")
    if space.memory == "Host":
        workers = space.n if isinstance(space, kprof.Threads) else 1
        # The same number of blocks for each worker. An output element is one byte.
        wanted = workers * max(1, -(-size // (workers * HOST_LONGEST)))
        length, lanes = max(SHORTEST, _aligned(-(-size // wanted))), 1
    else:
        length, lanes = DEVICE_LONGEST, DEVICE_LANES
    blocks = -(-size // length)
    tail = size - max(blocks - 1, 0) * length
    return Tiling(key, blocks, length, tail, lanes, (blocks, _aligned(lanes)))
