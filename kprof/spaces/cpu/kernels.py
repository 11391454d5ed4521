"""The source of the host's kernels. Each thread takes an equal run of the indices, in C order."""

import functools
from collections.abc import Sequence
from typing import Any

import numba
from numba import types

from kprof.spaces.atomics import atomic_add
from kprof.spaces.bodies.rewrite import Target
from kprof.spaces.cpu import intrinsics
from kprof.spaces.operations import Component
from kprof.spaces.source import Shape, contributions, define, indented, listed

_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
# From this index on, the compiler knows that `i`, and `i - 1` to `i - 4`, are not negative. It
# then drops numba's wrap-around of negative indices, which would keep it from using SIMD.
_SURELY_POSITIVE = 4


def _jit(function: Any, options: dict[str, Any], annotation: Any, is_body: bool) -> Any:
    compiled = numba.njit(**{**_INNER, "forceinline": is_body, **options})(function)
    return annotation(compiled) if annotation and not is_body else compiled


TARGET = Target(_jit, lambda value, _: intrinsics.atomic_add if value is atomic_add else value)


def kernel(
    shape: Shape, body: Any, value_types: Sequence[Any], parts: Sequence[Component], several: bool
) -> Any:
    """Return a function of a team's address, and then of all that `shape` lists."""
    scope = {**vars(intrinsics), "body": body}
    for k, part in enumerate(parts):
        scope[f"combine{k}"] = _combiner(part)
        scope[f"identity{k}"] = part.identity
    each = range(len(parts))
    scan = shape.job.kind == "scan"
    outputs = shape.outputs[:scan]
    own = listed([*shape.bounds, *outputs, *shape.values])
    shared = listed(["parts", "hi", *(f"partial{k}" for k in each)]) + own

    # A container could keep a slice past the launch, and so needs the true owner.
    keeps = not all(isinstance(t, types.Array | types.Number | types.Boolean) for t in value_types)
    arrays = [
        v for v, t in zip(shape.values, value_types, strict=True) if isinstance(t, types.Array)
    ]
    before = [f"{name} = borrowed({name})" for name in [*outputs, *arrays] if not keeps]
    before += [f"acc{k} = identity{k}" for k in each]
    folds = [
        f"acc{k} = combine{k}(acc{k}, {c})" for k, c in enumerate(contributions(parts, several))
    ]
    if scan:
        store = f"out0[{shape.indices}] = acc0"
        folds = [*folds, store] if shape.job.inclusive else [store, *folds]
    after = [f"partial{k}[number] = acc{k}" for k in each]
    steps = [f"c = {shape.call}", *folds]
    scope["part"] = _part(shape, shared, before, steps, after, scope)

    lines = [
        f"hi = {shape.total}",
        "parts = max(1, min(team_size(team), hi))",
        *(f"partial{k} = on_stack(identity{k}, parts)" for k in each),
        f"run_parts(part, team, parts, ({shared}))",
        *(f"acc{k} = partial{k}[0]" for k in each),
    ]
    if parts and not scan:
        lines += ["for number in range(1, parts):"]
        lines += [f"    acc{k} = combine{k}(acc{k}, partial{k}[number])" for k in each]
    if scan:  # the body has run once; now all threads add the earlier parts' total to each part
        moves = [
            f"out0[{shape.indices}] = combine0(offset, {parts[0].work}(out0[{shape.indices}]))"
        ]
        moved = listed(["parts", "hi", "partial0", *shape.bounds, "out0"])
        scope["move"] = _moving_part(shape, moved, moves, scope)
        lines += [
            "for number in range(1, parts):",
            "    acc0, partial0[number] = combine0(acc0, partial0[number]), acc0",
            "if parts > 1:",
            f"    run_parts(move, team, parts, ({moved}))",
        ]
    if cells := shape.cells(len(parts)):
        lines += [f"{cell} = acc{k}" for k, cell in enumerate(cells)]
    elif parts:
        lines += [f"return {listed(f'acc{k}' for k in each) if several else 'acc0'}"]
    names = listed([*shape.bounds, *shape.outputs, *shape.values])
    launch = define([f"def launch(team, {names}):", *indented(lines)], "launch", scope)
    return numba.njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy")(launch)


@functools.cache
def _combiner(part: Component) -> Any:
    return numba.njit(**_INNER, forceinline=True)(part.combiner())


def _share(number: str, lo: str = "0") -> str:
    """Return the source of the first position of a part."""
    return f"share({lo}, hi, parts, {number})"


def _part(
    shape: Shape, names: str, before: list[str], steps: list[str], after: list[str], scope: Any
) -> Any:
    ends = f"first, last = {_share('number')}, {_share('number + 1')}"
    lines = [*before, ends, *_walk(shape, steps), *after]
    return numba.njit(**_INNER)(
        define([f"def part(number, {names}):", *indented(lines)], "part", scope)
    )


def _moving_part(shape: Shape, names: str, steps: list[str], scope: Any) -> Any:
    """The first part is already right, so the rest is shared out afresh."""
    lines = [
        f"rest = {_share('1')}",
        f"begin, end = {_share('number', 'rest')}, {_share('number + 1', 'rest')}",
        "for owner in range(1, parts):",
        "    offset = partial0[owner]",
        f"    first, last = max(begin, {_share('owner')}), min(end, {_share('owner + 1')})",
        *indented(_walk(shape, steps)),
    ]
    return numba.njit(**_INNER)(
        define([f"def move(number, {names}):", *indented(lines)], "move", scope)
    )


def _walk(shape: Shape, steps: list[str]) -> list[str]:
    """Return loops that run `steps` for the positions from `first` up to `last`."""
    d = shape.rank - 1
    # A stencil reaches back no further than its rows start, so they need no slow beginning.
    margin = shape.row_start if d and 0 < shape.row_start < _SURELY_POSITIVE else _SURELY_POSITIVE
    row = [
        f"split = stop if step{d} != 1 else min(stop, max(k{d}, {margin} - start{d}))",
        f"for k in range(k{d}, split):",
        f"    i{d} = start{d} + k * step{d}",
        *indented(steps),
        "if split < stop:",
        f"    for i{d} in range(start{d} + split, start{d} + stop):",
        # Left to work this out, it is too late: with AVX-512 it has chosen slow gathers by then.
        *indented([f"assume(i{d} >= {margin})", *steps], 2),
    ]
    if d == 0:
        return ["k0, stop = first, last", *row]
    # Dividing for each index is many times slower than nested loops.
    place = [f"k0, k{d} = divmod(first, count{d})", *["k0, k1 = divmod(k0, count1)"] * (d == 2)]
    carry = ["k1 += 1", "if k1 == count1:", "    k0, k1 = k0 + 1, 0"] if d == 2 else ["k0 += 1"]
    rows = [
        *(f"i{outer} = start{outer} + k{outer} * step{outer}" for outer in range(d)),
        f"stop = min(count{d}, k{d} + last - first)",
        *row,
        f"first, k{d} = first + stop - k{d}, 0",
        *carry,
    ]
    return ["if first < last:", *indented([*place, "while first < last:", *indented(rows)])]
