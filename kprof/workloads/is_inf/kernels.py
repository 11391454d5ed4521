"""The `is_inf` operator and its kernels.

The kernels compare bit patterns, because numba has no arithmetic on 16-bit floats.
"""

from typing import Any

import numpy as np

import kprof
from kprof.workloads.is_inf.tiling import ALIGNMENT, DEVICE_LANES, Key, tile
from kprof.workloads.shapes import InferContext, Kind, Operator, Tensor

#: For each dtype: a mask of all bits but the sign, and the bits of +infinity (an exponent of all
#: ones and a fraction of zero).
BITS = {
    Key.float16: (np.uint16(0x7FFF), np.uint16(0x7C00)),
    Key.float32: (np.uint32(0x7FFF_FFFF), np.uint32(0x7F80_0000)),
    Key.bfloat16: (np.uint16(0x7FFF), np.uint16(0x7F80)),
}


def _mark_if_inf(y: Any, x: Any, i: int, bits: Any) -> Any:
    """Set `y[i]` to whether `x[i]` is infinite, and return that. `bits` is a value of `BITS`."""
    hit = (x[i] & bits[0]) == bits[1]
    y[i] = hit
    return hit


def host_block(
    block: int, y: Any, flags: Any, x: Any, length: int, magnitude_mask: Any, inf_bits: Any
) -> None:
    """Test one block of `length` elements on the host, where one thread handles the whole block.

    It reads the block's four quarters together, since with a single stream of reads the core would
    wait for memory. Each quarter is a slice and not an offset, because an index that might be
    negative would stop the compiler from using SIMD.
    """
    start = block * length
    bits = (magnitude_mask, inf_bits)
    any_hit = False
    x0, y0 = x[start : start + length], y[start : start + length]
    quarter = len(x0) // (4 * ALIGNMENT) * ALIGNMENT
    x1, x2, x3, x4 = x0[quarter:], x0[2 * quarter :], x0[3 * quarter :], x0[4 * quarter :]
    y1, y2, y3, y4 = y0[quarter:], y0[2 * quarter :], y0[3 * quarter :], y0[4 * quarter :]
    for i in range(quarter):
        any_hit |= _mark_if_inf(y0, x0, i, bits) | _mark_if_inf(y1, x1, i, bits)
        any_hit |= _mark_if_inf(y2, x2, i, bits) | _mark_if_inf(y3, x3, i, bits)
    for i in range(len(x4)):  # the elements that remain after four aligned quarters
        any_hit |= _mark_if_inf(y4, x4, i, bits)
    flags[block, 0] = any_hit


def device_lane(
    block: int,
    lane: int,
    y: Any,
    flags: Any,
    x: Any,
    length: int,
    magnitude_mask: Any,
    inf_bits: Any,
) -> None:
    """Test one thread's share of a block on a device.

    Adjacent threads (lanes) read adjacent elements, so that their loads coalesce.
    """
    start = block * length
    bits = (magnitude_mask, inf_bits)
    any_hit = False
    for i in range(start + lane, min(start + length, len(x)), DEVICE_LANES):
        any_hit |= _mark_if_inf(y, x, i, bits)
    flags[block, lane] = any_hit


def read_flag(block: int, lane: int, flags: Any) -> Any:
    return flags[block, lane]


def _describe(context: InferContext) -> list[Tensor]:
    """Infer the mask and the workspace, and plan the launch for `_compute`."""
    (x,) = context.inputs
    tiling = tile(x)
    # The mask can keep the input's format, even a blocked one: padding is zero, which gives False.
    outputs = [x.like(bool), Tensor.describe(tiling.workspace, bool, x.placement)]
    name = f"is_inf {tiling.key.name}"
    launch: tuple[Any, ...]  # the first arguments of `parallel_for`
    if tiling.lanes == 1:
        launch = name, tiling.blocks, host_block
    else:
        launch = name, (tiling.blocks, tiling.lanes), device_lane
    traffic_bytes = sum(tensor.nbytes for tensor in (x, *outputs))
    scalars = tiling.length, *BITS[tiling.key]  # passing a tuple would make each launch slower
    context.plan = launch, scalars, traffic_bytes
    return outputs


def _compute(context: InferContext) -> None:
    (x,) = context.inputs
    y, workspace = context.outputs
    launch, scalars, traffic_bytes = context.plan
    mask = y.data if len(y.storage_shape) == 1 else y.data.reinterpret(shape=y.size)
    args = mask, workspace.data, x.words(), *scalars
    kprof.parallel_for(*launch, *args, space=x.placement, bytes=traffic_bytes)


#: `is_inf(x)` returns a boolean mask. `is_inf.run(x)` returns the mask and the workspace.
is_inf = Operator("is_inf", {"x": Kind.REQUIRED}, [], ["y", "workspace"], _describe, _compute)


def any_inf(workspace: Tensor) -> bool:
    """Return whether the `is_inf.run` call that gave this workspace found an infinity.

    This reads only the workspace's flags, which is much cheaper than reading the mask.
    """
    blocks = workspace.origin_shape[0]
    lanes = 1 if workspace.placement.memory == "Host" else DEVICE_LANES
    extent = (blocks, lanes)
    return bool(kprof.parallel_reduce("any_inf", extent, read_flag, workspace.data, op="max"))
