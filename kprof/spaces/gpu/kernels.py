"""Generates the device's kernels, as Python functions for numba.cuda to compile.

Every loop strides over the grid with 64-bit indices, so any grid gives the right result. Every
thread of a block reaches each barrier. No kernel uses atomics, so results repeat exactly.

In the generated code, `t` is the thread's index in its block, `b` is the block's index, and `k` is
the number of an iteration in C order. `scope` supplies `contribute`, which calls the body, and each
component's `combine<n>` and `identity<n>`.
"""

from collections.abc import Sequence
from typing import Any

from kprof.spaces.codegen import KernelSignature, comma_list, define, final_values, indented, merge
from kprof.spaces.gpu import target
from kprof.spaces.gpu.package import cuda
from kprof.spaces.reductions import Component

_THREAD = ["t = int64(cuda.threadIdx.x)", "b = int64(cuda.blockIdx.x)"]


def _kernel(name: str, parameters: Sequence[str], lines: list[str], scope: dict[str, Any]) -> Any:
    """Return a kernel function whose body is `lines`."""
    source = [f"def {name}({comma_list(parameters)}):", *indented([*_THREAD, *lines])]
    return define(source, name, {"cuda": cuda, "BLOCK": target.BLOCK, **scope})


def _positions(rank: int) -> list[str]:
    """Return lines that split `k` into a position on each axis. The last axis varies fastest."""
    lines = ["k0 = k"]
    for d in range(rank - 1, 0, -1):
        lines += [f"rest = k0 // count{d}", f"k{d} = k0 - rest * count{d}", "k0 = rest"]
    return lines


def _indices(signature: KernelSignature) -> list[str]:
    """Return lines that compute the body's indices from `k`."""
    return _positions(signature.rank) + [
        f"i{d} = start{d} + k{d} * step{d}" for d in range(signature.rank)
    ]


def _loop(first: str, end: str, stride: str, steps: list[str]) -> list[str]:
    return [f"k, end = {first}, {end}", "while k < end:", *indented([*steps, f"k += {stride}"])]


def _grid_stride_loop(total: str, steps: list[str]) -> list[str]:
    """Return a grid-stride loop that runs `steps` for each `k` below `total`."""
    return _loop("b * BLOCK + t", total, "int64(cuda.gridDim.x) * BLOCK", steps)


def _declarations(components: Sequence[Component]) -> list[str]:
    """Return lines that declare each component's shared array and accumulator."""
    shared = [
        f"shared{k} = cuda.shared.array(BLOCK, {component.accumulator})"
        for k, component in enumerate(components)
    ]
    return shared + [f"acc{k} = identity{k}" for k in range(len(components))]


def _block_reduction(components: Sequence[Component]) -> list[str]:
    """Return lines that reduce the block's accumulators, in a tree, into `shared<n>[0]`."""
    return [
        *(f"shared{k}[t] = acc{k}" for k in range(len(components))),
        "cuda.syncthreads()",
        "half = BLOCK // 2",
        "while half > 0:",
        "    if t < half:",
        *indented(merge(components, "shared{k}[t]", "shared{k}[t + half]"), 2),
        "    cuda.syncthreads()",
        "    half //= 2",
    ]


def _contribution(signature: KernelSignature) -> str:
    return f"c = contribute({signature.leading_arguments}, {comma_list(signature.values)})"


def for_each(signature: KernelSignature, scope: dict[str, Any]) -> Any:
    """Return the kernel of `parallel_for`."""
    lines = _grid_stride_loop(signature.total, [*_indices(signature), _contribution(signature)])
    return _kernel("parallel_for", [*signature.bounds, *signature.values], lines, scope)


def reduce_blocks(
    signature: KernelSignature, components: Sequence[Component], scope: dict[str, Any]
) -> Any:
    """Return a reduction's first kernel, which stores each block's result in `partial<n>`."""
    numbers = range(len(components))
    accumulate = merge(components, "acc{k}", "c[{k}]")
    lines = [
        *_declarations(components),
        *_grid_stride_loop(
            signature.total, [*_indices(signature), _contribution(signature), *accumulate]
        ),
        *_block_reduction(components),
        "if t == 0:",
        *(f"    partial{k}[b] = shared{k}[0]" for k in numbers),
    ]
    names = [*signature.bounds, *(f"partial{k}" for k in numbers), *signature.values]
    return _kernel("parallel_reduce", names, lines, scope)


def reduce_partials(
    signature: KernelSignature, components: Sequence[Component], scope: dict[str, Any]
) -> Any:
    """Return a reduction's second kernel, in which one block combines the blocks' results.

    It must be launched with the same grid as the first.
    """
    numbers = range(len(components))
    accumulate = merge(components, "acc{k}", "partial{k}[k]")
    results = final_values(components, "shared{k}[0]")
    lines = [
        "if b > 0:",
        "    return",
        *_declarations(components),
        *_loop("t", "int64(cuda.gridDim.x)", "BLOCK", accumulate),
        *_block_reduction(components),
        "if t == 0:",
        *(
            f"    {element} = {results[k]}"
            for k, element in enumerate(signature.output_elements(len(components)))
        ),
    ]
    names = [*(f"partial{k}" for k in numbers), *signature.outputs]
    return _kernel("parallel_reduce_end", names, lines, scope)


def _element(array: str, rank: int) -> tuple[list[str], str]:
    """Return lines that find element number `e` of the first `rank` axes, and its subscript."""
    lines = ["j0 = e"]
    for d in range(rank - 1, 0, -1):
        lines += [f"j{d} = j0 % {array}.shape[{d}]", f"j0 = j0 // {array}.shape[{d}]"]
    return lines, ", ".join(f"j{d}" for d in range(rank))


def reduce_to_copies(signature: KernelSignature, scope: dict[str, Any]) -> Any:
    """Return the first kernel of a reduction to an array, in which each thread has its own copy.

    The copies lie along the last axis of `copies`, so that neighbouring threads use neighbouring
    memory. Threads for which there is no copy do nothing.
    """
    rank = len(signature.options.shape)
    subscript = ", ".join(f"j{d}" for d in range(rank))
    initialise = [f"private[{subscript}] = identity0"]
    for d in reversed(range(rank)):
        initialise = [f"for j{d} in range(copies.shape[{d}]):", *indented(initialise)]
    lines = [
        f"thread, threads = b * BLOCK + t, copies.shape[{rank}]",
        "if thread >= threads:",
        "    return",
        f"private = copies[{':, ' * rank}thread]",
        *initialise,
        *_loop(
            "thread", signature.total, "threads", [*_indices(signature), _contribution(signature)]
        ),
    ]
    names = [*signature.bounds, "copies", *signature.values]
    return _kernel("parallel_reduce", names, lines, scope)


def combine_copies(
    signature: KernelSignature, components: Sequence[Component], scope: dict[str, Any]
) -> Any:
    """Return the second kernel of a reduction to an array. A block combines an element's copies."""
    rank = len(signature.options.shape)
    find_element, subscript = _element("out0", rank)
    accumulate = [f"acc0 = combine0(acc0, copies[{subscript}, k])"]
    one_element = [
        *find_element,
        "acc0 = identity0",
        *_loop("t", f"copies.shape[{rank}]", "BLOCK", accumulate),
        *_block_reduction(components),
        "if t == 0:",
        f"    out0[{subscript}] = shared0[0]",
        "e += int64(cuda.gridDim.x)",
    ]
    lines = [*_declarations(components), "e = b", "while e < out0.size:", *indented(one_element)]
    return _kernel("parallel_reduce_end", ["copies", "out0"], lines, scope)


def _segment(signature: KernelSignature) -> list[str]:
    """Return lines that give this block a segment of a scan, from `base` up to `stop`.

    A segment is a whole number of tiles, and a tile has one element for each thread of a block.
    """
    return [
        f"total = {signature.total}",
        "round = int64(cuda.gridDim.x) * BLOCK",
        "length = (total + round - 1) // round * BLOCK",
        "base = b * length",
        "stop = base + length if base + length < total else total",
    ]


def scan_blocks(
    signature: KernelSignature, components: Sequence[Component], scope: dict[str, Any]
) -> Any:
    """Return a scan's first kernel.

    Each block scans its segment into `out0`, one tile at a time, and stores its total in
    `partial0`.
    """
    prefix = "value" if signature.options.inclusive else "shared0[t - 1] if t > 0 else identity0"
    tile = [
        "k = base + t",
        *_indices(signature),
        "value = identity0",
        "if k < stop:",
        *indented([_contribution(signature), "value = c[0]"]),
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
        f"    out0[{signature.indices}] = combine0(acc0, {prefix})",
        "acc0 = combine0(acc0, shared0[BLOCK - 1])",
        "cuda.syncthreads()",
        "base += BLOCK",
    ]
    lines = [
        *_declarations(components),
        *_segment(signature),
        "while base < stop:",
        *indented(tile),
    ]
    lines += ["if t == 0:", "    partial0[b] = acc0"]
    return _kernel(
        "parallel_scan", [*signature.bounds, "partial0", "out0", *signature.values], lines, scope
    )


def scan_partials(
    signature: KernelSignature, components: Sequence[Component], scope: dict[str, Any]
) -> Any:
    """Return a scan's second kernel, which adds the earlier blocks' total to each segment.

    It must be launched with the same grid as the first.
    """
    element = f"out0[{signature.indices}]"
    add_offset = [
        *_indices(signature),
        f"{element} = combine0(shared0[0], {components[0].accumulator}({element}))",
    ]
    lines = [
        *_declarations(components),
        *_segment(signature),
        *_loop("t", "b", "BLOCK", ["acc0 = combine0(acc0, partial0[k])"]),
        *_block_reduction(components),
        "if b > 0:",
        *indented(_loop("base + t", "stop", "BLOCK", add_offset)),
        "if t == 0 and b == cuda.gridDim.x - 1:",
        f"    {signature.output_elements(1)[0]} = combine0(shared0[0], partial0[b])",
    ]
    return _kernel(
        "parallel_scan_end", [*signature.bounds, "partial0", *signature.outputs], lines, scope
    )


def assign(rank: int, from_scalar: bool) -> Any:
    """Return a kernel that does `dst[...] = src`, for a scalar or an array with any strides."""
    subscript = f"[{comma_list(f'k{d}' for d in range(rank))}]" if rank else "[()]"
    steps = [*_positions(rank), f"dst{subscript} = src{'' if from_scalar else subscript}"]
    lines = [
        *(f"count{d} = dst.shape[{d}]" for d in range(rank)),
        *_grid_stride_loop("dst.size", steps),
    ]
    return _kernel("fill" if from_scalar else "reorder", ["dst", "src"], lines, {})
