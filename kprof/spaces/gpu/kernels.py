"""The source of the device's kernels.

Every loop strides over the grid with 64-bit indices, so any grid gives the right result. Every
thread of a block reaches each barrier. No kernel uses atomics, so results repeat exactly.
"""

from collections.abc import Sequence
from typing import Any

from numba import cuda

from kprof.spaces.gpu import target
from kprof.spaces.operations import Component
from kprof.spaces.source import Shape, define, indented, listed

_THREAD = ["t = int64(cuda.threadIdx.x)", "b = int64(cuda.blockIdx.x)"]


def _kernel(name: str, parameters: Sequence[str], lines: list[str], scope: dict[str, Any]) -> Any:
    source = [f"def {name}({listed(parameters)}):", *indented([*_THREAD, *lines])]
    return define(source, name, {"cuda": cuda, "BLOCK": target.BLOCK, **scope})


def _positions(rank: int) -> list[str]:
    """Split `k` into a position on each axis. Neighbouring threads differ in the last."""
    lines = ["k0 = k"]
    for d in range(rank - 1, 0, -1):
        lines += [f"rest = k0 // count{d}", f"k{d} = k0 - rest * count{d}", "k0 = rest"]
    return lines


def _indices(shape: Shape) -> list[str]:
    return _positions(shape.rank) + [f"i{d} = start{d} + k{d} * step{d}" for d in range(shape.rank)]


def _loop(first: str, end: str, stride: str, steps: list[str]) -> list[str]:
    return [f"k, end = {first}, {end}", "while k < end:", *indented([*steps, f"k += {stride}"])]


def _over_grid(total: str, steps: list[str]) -> list[str]:
    return _loop("b * BLOCK + t", total, "int64(cuda.gridDim.x) * BLOCK", steps)


def _start(parts: Sequence[Component]) -> list[str]:
    shared = [f"shared{k} = cuda.shared.array(BLOCK, {part.work})" for k, part in enumerate(parts)]
    return shared + [f"acc{k} = identity{k}" for k in range(len(parts))]


def _tree(count: int) -> list[str]:
    """Combine the block's accumulators into `shared[0]`."""
    each = range(count)
    return [
        *(f"shared{k}[t] = acc{k}" for k in each),
        "cuda.syncthreads()",
        "half = BLOCK // 2",
        "while half > 0:",
        "    if t < half:",
        *(f"        shared{k}[t] = combine{k}(shared{k}[t], shared{k}[t + half])" for k in each),
        "    cuda.syncthreads()",
        "    half //= 2",
    ]


def _contribution(shape: Shape) -> str:
    return f"c = contribute({shape.indices}, {listed(shape.values)})"


def for_each(shape: Shape, scope: dict[str, Any]) -> Any:
    lines = _over_grid(shape.total, [*_indices(shape), _contribution(shape)])
    return _kernel("parallel_for", [*shape.bounds, *shape.values], lines, scope)


def reduce_blocks(shape: Shape, parts: Sequence[Component], scope: dict[str, Any]) -> Any:
    """Leave each block's result in `partial`."""
    each = range(len(parts))
    folds = [f"acc{k} = combine{k}(acc{k}, c[{k}])" for k in each]
    lines = [
        *_start(parts),
        *_over_grid(shape.total, [*_indices(shape), _contribution(shape), *folds]),
        *_tree(len(parts)),
        "if t == 0:",
        *(f"    partial{k}[b] = shared{k}[0]" for k in each),
    ]
    names = [*shape.bounds, *(f"partial{k}" for k in each), *shape.values]
    return _kernel("parallel_reduce", names, lines, scope)


def reduce_partials(shape: Shape, parts: Sequence[Component], scope: dict[str, Any]) -> Any:
    """Combine the results of a launch that had the same grid. One block does it all."""
    each = range(len(parts))
    folds = [f"acc{k} = combine{k}(acc{k}, partial{k}[k])" for k in each]
    lines = [
        "if b > 0:",
        "    return",
        *_start(parts),
        *_loop("t", "int64(cuda.gridDim.x)", "BLOCK", folds),
        *_tree(len(parts)),
        "if t == 0:",
        *(f"    {cell} = shared{k}[0]" for k, cell in enumerate(shape.cells(len(parts)))),
    ]
    names = [*(f"partial{k}" for k in each), *shape.outputs]
    return _kernel("parallel_reduce_end", names, lines, scope)


def _segment(shape: Shape) -> list[str]:
    """Give each block of a scan one run of whole tiles."""
    return [
        f"total = {shape.total}",
        "round = int64(cuda.gridDim.x) * BLOCK",
        "length = (total + round - 1) // round * BLOCK",
        "base = b * length",
        "stop = base + length if base + length < total else total",
    ]


def scan_blocks(shape: Shape, parts: Sequence[Component], scope: dict[str, Any]) -> Any:
    """Scan each block's run into `out`, a tile at a time, and leave its total in `partial`."""
    own = "value" if shape.job.inclusive else "shared0[t - 1] if t > 0 else identity0"
    tile = [
        "k = base + t",
        *_indices(shape),
        "value = identity0",
        "if k < stop:",
        *indented([_contribution(shape), "value = c[0]"]),
        "shared0[t] = value",
        "cuda.syncthreads()",
        "reach = 1",
        "while reach < BLOCK:",
        "    if t >= reach:",
        "        value = combine0(shared0[t - reach], value)",
        "    cuda.syncthreads()",
        "    shared0[t] = value",
        "    cuda.syncthreads()",
        "    reach *= 2",
        "if k < stop:",
        f"    out0[{shape.indices}] = combine0(acc0, {own})",
        "acc0 = combine0(acc0, shared0[BLOCK - 1])",
        "cuda.syncthreads()",
        "base += BLOCK",
    ]
    lines = [*_start(parts), *_segment(shape), "while base < stop:", *indented(tile)]
    lines += ["if t == 0:", "    partial0[b] = acc0"]
    return _kernel(
        "parallel_scan", [*shape.bounds, "partial0", "out0", *shape.values], lines, scope
    )


def scan_partials(shape: Shape, parts: Sequence[Component], scope: dict[str, Any]) -> Any:
    """Add the earlier blocks' total to each block's run. The grid is that of `scan_blocks`."""
    element = f"out0[{shape.indices}]"
    move = [*_indices(shape), f"{element} = combine0(shared0[0], {parts[0].work}({element}))"]
    lines = [
        *_start(parts),
        *_segment(shape),
        *_loop("t", "b", "BLOCK", ["acc0 = combine0(acc0, partial0[k])"]),
        *_tree(1),
        "if b > 0:",
        *indented(_loop("base + t", "stop", "BLOCK", move)),
        "if t == 0 and b == cuda.gridDim.x - 1:",
        f"    {shape.cells(1)[0]} = combine0(shared0[0], partial0[b])",
    ]
    return _kernel("parallel_scan_end", [*shape.bounds, "partial0", *shape.outputs], lines, scope)


def assign(rank: int, from_scalar: bool) -> Any:
    """`dst[...] = src`, for arrays of one shape and any strides."""
    at = f"[{listed(f'k{d}' for d in range(rank))}]" if rank else "[()]"
    steps = [*_positions(rank), f"dst{at} = src{'' if from_scalar else at}"]
    lines = [*(f"count{d} = dst.shape[{d}]" for d in range(rank)), *_over_grid("dst.size", steps)]
    return _kernel("fill" if from_scalar else "reorder", ["dst", "src"], lines, {})
