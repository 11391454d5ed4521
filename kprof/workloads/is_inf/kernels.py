"""The operator. It compares bits, so it needs no arithmetic in 16-bit floats, which numba lacks."""

from typing import Any

import numpy as np

import kprof
from kprof.workloads.is_inf.tiling import ALIGNMENT, DEVICE_LANES, Key, tile
from kprof.workloads.shapes import InferContext, Kind, Operator, Tensor

#: Every bit but the sign; and an infinity, which has a full exponent and no fraction.
BITS = {
    Key.float16: (np.uint16(0x7FFF), np.uint16(0x7C00)),
    Key.float32: (np.uint32(0x7FFF_FFFF), np.uint32(0x7F80_0000)),
    Key.bfloat16: (np.uint16(0x7FFF), np.uint16(0x7F80)),
}


def _test(y: Any, x: Any, i: int, bits: Any) -> Any:
    y[i] = hit = x[i] & bits[0] == bits[1]
    return hit


def whole_block(block: int, y: Any, flags: Any, x: Any, length: int, keep: Any, inf: Any) -> None:
    """On the host, one thread takes a block.

    It reads the quarters side by side, since one stream leaves a core waiting for memory. Each is
    a slice, as an index that might be negative would keep the compiler from using SIMD.
    """
    start, bits = block * length, (keep, inf)
    x0, y0, found = x[start : start + length], y[start : start + length], False
    quarter = len(x0) // (4 * ALIGNMENT) * ALIGNMENT
    x1, x2, x3, x4 = x0[quarter:], x0[2 * quarter :], x0[3 * quarter :], x0[4 * quarter :]
    y1, y2, y3, y4 = y0[quarter:], y0[2 * quarter :], y0[3 * quarter :], y0[4 * quarter :]
    for i in range(quarter):
        found |= _test(y0, x0, i, bits) | _test(y1, x1, i, bits)
        found |= _test(y2, x2, i, bits) | _test(y3, x3, i, bits)
    for i in range(len(x4)):
        found |= _test(y4, x4, i, bits)
    flags[block, 0] = found


def one_lane(
    block: int, lane: int, y: Any, flags: Any, x: Any, length: int, keep: Any, inf: Any
) -> None:
    """On a device, neighbouring threads take neighbouring elements, so their loads coalesce."""
    start, bits, found = block * length, (keep, inf), False
    for i in range(start + lane, min(start + length, len(x)), DEVICE_LANES):
        found |= _test(y, x, i, bits)
    flags[block, lane] = found


def flag(block: int, lane: int, flags: Any) -> Any:
    return flags[block, lane]


def _describe(context: InferContext) -> list[Tensor]:
    (x,) = context.inputs
    tiling = tile(x)
    # The mask has any format: padding is zero, so False.
    outputs = [x.like(bool), Tensor.describe(tiling.workspace, bool, x.placement)]
    alone = tiling.lanes == 1
    launch = (tiling.blocks, whole_block) if alone else ((tiling.blocks, tiling.lanes), one_lane)
    moved = sum(tensor.nbytes for tensor in (x, *outputs))
    options = tiling.length, *BITS[tiling.key]  # a tuple among them would slow each launch
    context.plan = (f"is_inf {tiling.key.name}", *launch), options, moved
    return outputs


def _compute(context: InferContext) -> None:
    (x,), (y, workspace), (launch, options, moved) = context.inputs, context.outputs, context.plan
    mask = y.data if len(y.storage_shape) == 1 else y.data.reinterpret(shape=y.size)
    args = mask, workspace.data, x.words(), *options
    kprof.parallel_for(*launch, *args, space=x.placement, bytes=moved)


#: `is_inf(x)` gives the mask, and `is_inf.run(x)` the mask and the workspace.
is_inf = Operator("is_inf", {"x": Kind.REQUIRED}, [], ["y", "workspace"], _describe, _compute)


def any_inf(workspace: Tensor) -> bool:
    """Whether the run that left this workspace found an infinity. It does not read the mask."""
    blocks = workspace.origin_shape[0]
    lanes = 1 if workspace.placement.memory == "Host" else DEVICE_LANES
    extent, flags = (blocks, lanes), workspace.data
    return bool(kprof.parallel_reduce("any_inf", extent, flag, flags, op="max"))
