"""Generates the host's kernels, as Python source for numba to compile.

The iterations are numbered from 0 in C order, and that range of positions is divided into one equal
partition for each thread. A kernel is a `launch` function, which runs a `partition` function on
each thread and then combines the results. A scan has a second pass, `add_offsets`.

In the generated code, `k0`, `k1` and `k2` count the steps along each dimension, and `i0`, `i1` and
`i2` are the indices that the body gets. `acc0` and so on are the accumulators, and `partial0` and
so on hold each partition's results.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numba
from numba import types

from kprof.spaces.atomics import atomic_add
from kprof.spaces.bodies.rewrite import CompileTarget
from kprof.spaces.codegen import KernelSignature, comma_list, contributions, define, indented
from kprof.spaces.cpu import intrinsics
from kprof.spaces.reductions import Component

# numba's options for a function that only compiled code calls.
_INTERNAL_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
# From this index on, the compiler knows that `i`, and `i - 1` to `i - 4`, are not negative. It then
# drops numba's wrap-around of negative indices, which would prevent vectorisation.
_DEFAULT_MARGIN = 4


def _jit(function: Any, options: dict[str, Any], annotation: Any, is_body: bool) -> Any:
    """Compile a body or one of its helpers for the host. See `CompileTarget.jit`."""
    compiled = numba.njit(**{**_INTERNAL_OPTIONS, "forceinline": is_body, **options})(function)
    return annotation(compiled) if annotation and not is_body else compiled


def _substitute(value: Any, argument_count: int | None) -> Any:
    return intrinsics.atomic_add if value is atomic_add else value


TARGET = CompileTarget(_jit, _substitute)


def kernel(
    signature: KernelSignature,
    body: Any,
    value_types: Sequence[Any],
    components: Sequence[Component],
    several: bool,
) -> Any:
    """Return a numba function of a team's address, and then of the parameters in `signature`.

    `value_types` are the types of the body's arguments and captured data. `several` says that the
    body returns a tuple.
    """
    scope = {**vars(intrinsics), "body": body}
    for k, component in enumerate(components):
        scope[f"combine{k}"] = _combiner(component)
        scope[f"identity{k}"] = component.identity
    numbers = range(len(components))
    is_scan = signature.options.kind == "scan"
    scan_output = signature.outputs[:1] if is_scan else []
    partials = [f"partial{k}" for k in numbers]
    parameters = comma_list(
        ["partitions", "total", *partials, *signature.bounds, *scan_output, *signature.values]
    )

    before = []
    # Borrowing is unsafe if the body has a container, which could keep a slice after the launch.
    if all(isinstance(t, types.Array | types.Number | types.Boolean) for t in value_types):
        typed_values = zip(signature.values, value_types, strict=True)
        arrays = [name for name, t in typed_values if isinstance(t, types.Array)]
        before += [f"{name} = borrowed({name})" for name in [*scan_output, *arrays]]
    before += [f"acc{k} = identity{k}" for k in numbers]
    accumulate = [
        f"acc{k} = combine{k}(acc{k}, {value})"
        for k, value in enumerate(contributions(components, several))
    ]
    if is_scan:
        store = f"out0[{signature.indices}] = acc0"
        accumulate = [*accumulate, store] if signature.options.inclusive else [store, *accumulate]
    steps = [f"c = {signature.call}", *accumulate]
    after = [f"partial{k}[number] = acc{k}" for k in numbers]
    scope["partition"] = _partition_function(signature, parameters, before, steps, after, scope)

    lines = [
        f"total = {signature.total}",
        "partitions = max(1, min(team_size(team), total))",
        *(f"partial{k} = on_stack(identity{k}, partitions)" for k in numbers),
        f"run_partitions(partition, team, partitions, ({parameters}))",
        *(f"acc{k} = partial{k}[0]" for k in numbers),
    ]
    if is_scan:
        # Each partition has been scanned on its own. Replace its total by the total of the earlier
        # partitions, and add that offset to its elements. The body does not run again.
        element = f"out0[{signature.indices}]"
        steps = [f"{element} = combine0(offset, {components[0].accumulator}({element}))"]
        parameters = comma_list(["partitions", "total", "partial0", *signature.bounds, "out0"])
        scope["add_offsets"] = _offset_function(signature, parameters, steps, scope)
        lines += [
            "for number in range(1, partitions):",
            "    acc0, partial0[number] = combine0(acc0, partial0[number]), acc0",
            "if partitions > 1:",
            f"    run_partitions(add_offsets, team, partitions, ({parameters}))",
        ]
    elif components:
        lines += ["for number in range(1, partitions):"]
        lines += [f"    acc{k} = combine{k}(acc{k}, partial{k}[number])" for k in numbers]
    if output_elements := signature.output_elements(len(components)):
        lines += [f"{element} = acc{k}" for k, element in enumerate(output_elements)]
    elif components:
        result = comma_list(f"acc{k}" for k in numbers) if several else "acc0"
        lines += [f"return {result}"]
    names = comma_list([*signature.bounds, *signature.outputs, *signature.values])
    launch = define([f"def launch(team, {names}):", *indented(lines)], "launch", scope)
    return numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy")(launch)


@functools.cache
def _combiner(component: Component) -> Any:
    return numba.njit(**_INTERNAL_OPTIONS, forceinline=True)(component.combiner())


def _start_of(number: str, lo: str = "0") -> str:
    """Return the expression for a partition's first position, if the range begins at `lo`."""
    return f"partition_start({lo}, total, partitions, {number})"


def _partition_function(
    signature: KernelSignature,
    parameters: str,
    before: list[str],
    steps: list[str],
    after: list[str],
    scope: Any,
) -> Any:
    """Return the function that runs `before`, `steps` at each of its positions, then `after`."""
    ends = f"first, last = {_start_of('number')}, {_start_of('number + 1')}"
    lines = [*before, ends, *_loops(signature, steps), *after]
    source = [f"def partition(number, {parameters}):", *indented(lines)]
    return numba.njit(**_INTERNAL_OPTIONS)(define(source, "partition", scope))


def _offset_function(
    signature: KernelSignature, parameters: str, steps: list[str], scope: Any
) -> Any:
    """Return a scan's second pass, which runs `steps` with `offset` set for each position.

    The first partition needs no offset, so the remaining positions are divided again among all the
    threads. A thread's share can then overlap several of the first pass's partitions.
    """
    lines = [
        f"rest = {_start_of('1')}",
        f"begin, end = {_start_of('number', 'rest')}, {_start_of('number + 1', 'rest')}",
        "for owner in range(1, partitions):",
        "    offset = partial0[owner]",
        f"    first, last = max(begin, {_start_of('owner')}), min(end, {_start_of('owner + 1')})",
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
