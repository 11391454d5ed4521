"""Generates the host's kernels, as Python source for numba to compile.

The iterations are numbered from 0 in C order, and that range of positions is divided into one equal
partition for each thread. A kernel is a `launch` function, which runs a `partition` function on
each thread and then combines the results. A scan has a second pass, `add_offsets`.

With a dynamic schedule or a `chunk`, the positions are divided into more chunks than there are
threads. Each chunk has its own result, and those are combined in order, so the outcome does not
depend on which thread ran which. Otherwise each thread's partition is its only chunk.

In a reduction to an array, each thread updates its `private` copy, which is a row of `copies`.

In the generated code, `k0`, `k1` and `k2` count the steps along each dimension, and `i0`, `i1` and
`i2` are the indices that the body gets. `acc0` and so on are the accumulators, and `partial0` and
so on hold each chunk's results.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from numba import types

from kprof.spaces.atomics import atomic_add
from kprof.spaces.bodies.rewrite import CompileTarget
from kprof.spaces.codegen import (
    KernelSignature,
    comma_list,
    contributions,
    define,
    final_values,
    indented,
    merge,
)
from kprof.spaces.cpu import intrinsics
from kprof.spaces.options import FASTMATH_FLAGS
from kprof.spaces.reductions import Component

# numba's options for a function that only compiled code calls.
_INTERNAL_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
# From this index on, the compiler knows that `i`, and `i - 1` to `i - 4`, are not negative. It then
# drops numba's wrap-around of negative indices, which would prevent vectorisation.
_DEFAULT_MARGIN = 4
# The default number of chunks for each thread. The last chunk of a triangular loop is then 3% of a
# thread's work, which bounds the imbalance.
_CHUNKS_PER_THREAD = 64
# The most chunks in a reduction or a scan, whose results are kept on the stack.
_MAX_CHUNKS = 4096


def _jit(function: Any, options: dict[str, Any], annotation: Any, is_body: bool) -> Any:
    """Compile a body or one of its helpers for the host. See `CompileTarget.jit`."""
    compiled = numba.njit(**{**_INTERNAL_OPTIONS, "forceinline": is_body, **options})(function)
    return annotation(compiled) if annotation and not is_body else compiled


def _substitute(value: Any, argument_count: int | None) -> Any:
    return intrinsics.atomic_add if value is atomic_add else value


TARGET = CompileTarget(_jit, _substitute)


class HostFunctions(NamedTuple):
    """A kernel's functions, as numba dispatchers."""

    launch: Any
    tasks: list[Any]  # those that `launch` runs on the threads, and that are not linked into it


def kernel(
    signature: KernelSignature,
    body: Any,
    value_types: Sequence[Any],
    components: Sequence[Component],
    several: bool,
) -> HostFunctions:
    """Return the functions of a kernel.

    `launch` takes a team's address, the size of a chunk if the options are chunked, `copies` if the
    result is an array, and then the parameters in `signature`. `value_types` are the types of the
    body's arguments and captured data. `several` says that the body returns a tuple.
    """
    options = signature.options
    scope = {**vars(intrinsics), "body": body}
    for k, component in enumerate(components):
        scope[f"identity{k}"] = component.identity
        if component.has_combiner:
            scope[f"combine{k}"] = _combiner(component, options.fastmath)
    scalars = [] if options.shape else components
    numbers = range(len(scalars))
    is_scan = options.kind == "scan"
    scan_output = signature.outputs[:1] if is_scan else []
    division = ["partitions", "total", *(["chunks", "chunk"] if options.is_chunked else [])]
    shared = [f"partial{k}" for k in numbers]
    shared += ["counter"] if options.schedule == "dynamic" else []
    shared += ["copies", "shape", "size"] if options.shape else []
    parameters = comma_list(
        [*division, *shared, *signature.bounds, *scan_output, *signature.values]
    )

    before = []
    # Borrowing is unsafe if the body has a container, which could keep a slice after the launch.
    if all(isinstance(t, types.Array | types.Number | types.Boolean) for t in value_types):
        typed_values = zip(signature.values, value_types, strict=True)
        arrays = [name for name, t in typed_values if isinstance(t, types.Array)]
        before += [f"{name} = borrowed({name})" for name in [*scan_output, *arrays]]
    if options.shape:
        before += [
            "for element in range(size):",
            "    copies[number, element] = identity0",
            "private = row_as_array(copies, number, shape)",
        ]
    accumulate = merge(scalars, "acc{k}", contributions(scalars, several), in_host_loop=True)
    if is_scan:
        store = f"out0[{signature.indices}] = acc0"
        accumulate = [*accumulate, store] if options.inclusive else [store, *accumulate]
    steps = [f"c = {signature.call}", *accumulate]
    scope["partition"] = _partition_function(signature, parameters, before, steps, numbers, scope)
    tasks = [scope["partition"]]

    lines = [
        *_divide(signature, has_partials=bool(scalars)),
        *(f"partial{k} = on_stack(identity{k}, chunks)" for k in numbers),
        f"run_partitions(partition, team, partitions, ({parameters}))",
        *(f"acc{k} = partial{k}[0]" for k in numbers),
    ]
    if is_scan:
        # Each chunk has been scanned on its own. Replace its total by the total of the earlier
        # chunks, and add that offset to its elements. The body does not run again.
        element = f"out0[{signature.indices}]"
        steps = [f"{element} = combine0(offset, {components[0].accumulator}({element}))"]
        parameters = comma_list([*division, "partial0", *signature.bounds, "out0"])
        scope["add_offsets"] = _offset_function(signature, parameters, steps, scope)
        tasks.append(scope["add_offsets"])
        lines += [
            "for number in range(1, chunks):",
            "    acc0, partial0[number] = combine0(acc0, partial0[number]), acc0",
            "if chunks > 1:",
            f"    run_partitions(add_offsets, team, partitions, ({parameters}))",
        ]
    elif scalars:
        lines += ["for number in range(1, chunks):"]
        lines += indented(merge(scalars, "acc{k}", "partial{k}[number]"))
    results = final_values(scalars, "acc{k}")
    if options.shape:
        lines += _combine_copies(len(options.shape))
    elif elements := signature.output_elements(len(scalars)):
        lines += [
            f"{element} = {result}" for element, result in zip(elements, results, strict=True)
        ]
    elif scalars:
        lines += [f"return {comma_list(results) if several or len(results) > 1 else results[0]}"]
    names = ["team", *(["chunk"] if options.is_chunked else [])]
    names += ["copies", "out0"] if options.shape else []
    names += [*signature.bounds, *([] if options.shape else signature.outputs), *signature.values]
    launch = define([f"def launch({comma_list(names)}):", *indented(lines)], "launch", scope)
    jit = numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy")
    return HostFunctions(jit(launch), tasks)


@functools.cache
def _combiner(component: Component, fastmath: bool | frozenset[str]) -> Any:
    flags = set(FASTMATH_FLAGS if fastmath is True else fastmath or ())
    flags.discard("ninf")  # the identities of min and max are infinite
    jit = numba.njit(**_INTERNAL_OPTIONS, forceinline=True, fastmath=flags or False)
    return jit(component.combiner())


def _divide(signature: KernelSignature, has_partials: bool) -> list[str]:
    """Return the lines of `launch` that choose the numbers of threads and of chunks."""
    options = signature.options
    lines = [f"total = {signature.total}", "partitions = max(1, min(team_size(team), total))"]
    if options.shape:
        lines += [
            "shape, size = out0.shape, out0.size",
            "partitions = min(partitions, len(copies))",
        ]
    if not options.is_chunked:
        return [*lines, "chunks = partitions"]
    smallest = f"(total + {_MAX_CHUNKS - 1}) // {_MAX_CHUNKS}" if has_partials else "1"
    lines += [
        "if partitions == 1:",
        "    chunk = total",
        "elif chunk == 0:",
        f"    chunk = total // (partitions * {_CHUNKS_PER_THREAD})",
        f"chunk = max(1, {smallest}, min(chunk, total))",
        "chunks = max(1, (total + chunk - 1) // chunk)",
        "partitions = min(partitions, chunks)",
    ]
    if options.schedule == "dynamic":
        # Each thread starts with the chunk of its own number.
        lines += ["counter = on_stack(partitions, 1)", "counter[0] = partitions"]
    return lines


def _combine_copies(rank: int) -> list[str]:
    """Return lines that combine the threads' copies of an array of `rank` axes into `out0`."""
    position = comma_list(f"j{d}" for d in range(rank))
    store = [f"out0[{position}] = copies[0, element]", "element += 1"]
    for d in reversed(range(rank)):
        store = [f"for j{d} in range(shape[{d}]):", *indented(store)]
    return [
        "for number in range(1, partitions):",
        "    for element in range(size):",
        "        copies[0, element] = combine0(copies[0, element], copies[number, element])",
        "element = 0",
        *store,
    ]


def _start_of(number: str, lo: str = "0") -> str:
    """Return the expression for a partition's first position, if the range begins at `lo`."""
    return f"partition_start({lo}, total, partitions, {number})"


def _chunk_start(signature: KernelSignature, number: str) -> str:
    """Return the expression for a chunk's first position."""
    return f"min(total, ({number}) * chunk)" if signature.options.is_chunked else _start_of(number)


def _partition_function(
    signature: KernelSignature,
    parameters: str,
    before: list[str],
    steps: list[str],
    accumulators: range,
    scope: Any,
) -> Any:
    """Return one thread's function, which runs `before`, then `steps` at each of its positions.

    `accumulators` are the numbers of those that `steps` update.
    """
    starts = (_chunk_start(signature, number) for number in ("current", "current + 1"))
    lines = [
        *(f"acc{k} = identity{k}" for k in accumulators),
        f"first, last = {comma_list(starts)}",
        *_loops(signature, steps),
        *(f"partial{k}[current] = acc{k}" for k in accumulators),
    ]
    if signature.options.is_chunked:
        is_dynamic = signature.options.schedule == "dynamic"
        advance = "current = take_next(counter)" if is_dynamic else "current += partitions"
        lines = ["while current < chunks:", *indented([*lines, advance])]
    lines = [*before, "current = number", *lines]
    source = [f"def partition(number, {parameters}):", *indented(lines)]
    return numba.njit(**_INTERNAL_OPTIONS)(define(source, "partition", scope))


def _offset_function(
    signature: KernelSignature, parameters: str, steps: list[str], scope: Any
) -> Any:
    """Return a scan's second pass, which runs `steps` with `offset` set for each position.

    The first chunk needs no offset, so the remaining positions are divided again among all the
    threads. A thread's share can then overlap several of the first pass's chunks.
    """
    first, last = (_chunk_start(signature, number) for number in ("owner", "owner + 1"))
    lines = [
        f"rest = {_chunk_start(signature, '1')}",
        f"begin, end = {_start_of('number', 'rest')}, {_start_of('number + 1', 'rest')}",
        f"for owner in range(1, {'chunks' if signature.options.is_chunked else 'partitions'}):",
        "    offset = partial0[owner]",
        f"    first, last = max(begin, {first}), min(end, {last})",
        *indented(_loops(signature, steps)),
    ]
    source = [f"def add_offsets(number, {parameters}):", *indented(lines)]
    return numba.njit(**_INTERNAL_OPTIONS)(define(source, "add_offsets", scope))


def _loops(signature: KernelSignature, steps: list[str]) -> list[str]:
    """Return loops that run `steps` for the positions from `first` up to, but excluding, `last`.

    Each row of the last dimension has two loops: a general one for indices below a margin, or for
    a step other than 1, and one for the rest, which the compiler can vectorise.
    """
    d = signature.rank - 1
    margin = _DEFAULT_MARGIN
    if d > 0 and 0 < signature.row_start < _DEFAULT_MARGIN:
        # A stencil whose rows start at n looks back at most n elements, so n is margin enough.
        margin = signature.row_start
    row = [
        f"split = stop if step{d} != 1 else min(stop, max(k{d}, {margin} - start{d}))",
        f"for k in range(k{d}, split):",
        f"    i{d} = start{d} + k * step{d}",
        *indented(steps),
        "if split < stop:",
        f"    for i{d} in range(start{d} + split, start{d} + stop):",
        # LLVM would deduce this itself, but only after choosing slow gathers on AVX-512.
        *indented([f"assume(i{d} >= {margin})", *steps], 2),
    ]
    if d == 0:
        return ["k0, stop = first, last", *row]

    # Divide only to find the first position: dividing at each one is many times slower.
    find_first = [f"k0, k{d} = divmod(first, count{d})"]
    if d == 2:
        find_first.append("k0, k1 = divmod(k0, count1)")
        next_row = ["k1 += 1", "if k1 == count1:", "    k0, k1 = k0 + 1, 0"]
    else:
        next_row = ["k0 += 1"]
    rows = [
        *(f"i{outer} = start{outer} + k{outer} * step{outer}" for outer in range(d)),
        f"stop = min(count{d}, k{d} + last - first)",
        *row,
        f"first, k{d} = first + stop - k{d}, 0",
        *next_row,
    ]
    return ["if first < last:", *indented([*find_first, "while first < last:", *indented(rows)])]
