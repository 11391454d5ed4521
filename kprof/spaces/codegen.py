"""Helpers for generating the Python source of kernels, for both the host and a device."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from kprof.spaces.errors import Unsupported
from kprof.spaces.options import PatternOptions
from kprof.spaces.reductions import Component, grouped

# NumPy's scalar types by name, such as `int64`. All generated code can use them.
_CASTS = {name: getattr(np, name) for name in (np.dtype(code).name for code in "bBhHiIqQfdFD")}


class KernelSignature(NamedTuple):
    """Describes a kernel's parameters, and gives the names that they have in its source.

    A kernel takes `start`, `count` and `step` for each dimension, then its outputs, then the
    arguments of the body, then the data that the body captures.
    """

    options: PatternOptions
    rank: int  # the number of dimensions of the extent
    argument_count: int  # those that the caller passes
    capture_count: int
    output_ranks: tuple[int, ...]
    # The first index of the last dimension, at the first launch. It affects only speed.
    row_start: int = 0

    @property
    def bounds(self) -> list[str]:
        return [f"{bound}{d}" for d in range(self.rank) for bound in ("start", "count", "step")]

    @property
    def outputs(self) -> list[str]:
        return [f"out{k}" for k in range(self.options.outputs)]

    @property
    def values(self) -> list[str]:
        return [f"a{k}" for k in range(self.argument_count + self.capture_count)]

    @property
    def total(self) -> str:
        """The expression for the number of iterations."""
        return " * ".join(f"count{d}" for d in range(self.rank))

    @property
    def indices(self) -> str:
        return ", ".join(f"i{d}" for d in range(self.rank))

    @property
    def leading_arguments(self) -> str:
        """What the kernel gives the body: the indices, then any `private` copy of the result."""
        return f"{self.indices}, private" if self.options.shape else self.indices

    def body_arguments(self, values: Sequence[Any], leading: Sequence[Any]) -> tuple[Any, ...]:
        """Put values in the rewritten body's order: captured data, `leading`, then arguments."""
        return (*values[self.argument_count :], *leading, *values[: self.argument_count])

    def body_types(self, value_types: Sequence[Any], private: Sequence[Any]) -> tuple[Any, ...]:
        """Return the body's argument types. `private` has the type of the result's copy, if any."""
        return self.body_arguments(value_types, [*[types.int64] * self.rank, *private])

    @property
    def call(self) -> str:
        """The expression that calls the body."""
        return f"body({', '.join(self.body_arguments(self.values, [self.leading_arguments]))})"

    def output_elements(self, count: int) -> list[str]:
        """Return the output element that receives each of `count` reduced values.

        The list is empty if the values are returned instead.
        """
        skipped = 1 if self.options.kind == "scan" else 0  # a scan's first output is not a total
        names, ranks = self.outputs[skipped:], self.output_ranks[skipped:]
        if len(names) == 1 and count > 1:
            if ranks[0] != 1:
                raise Unsupported(f"out must be a tuple of {count}, or have shape ({count},)")
            return [f"{names[0]}[{k}]" for k in range(count)]
        return [f"{name}[{(0,) * rank}]" for name, rank in zip(names, ranks, strict=True)]


def contributions(components: Sequence[Component], several: bool) -> list[str]:
    """Return an expression for each accumulator's value in `c`, the body's result.

    `several` says that `c` is a tuple.
    """
    values = []
    for position, (number, *indices) in enumerate(grouped(components)):
        values.append(components[number].converted(f"c[{position}]" if several else "c"))
        values += [f"i{d}" for d in range(len(indices))]
    return values


def merge(
    components: Sequence[Component],
    target: str,
    source: str | Sequence[str],
    in_host_loop: bool = False,
) -> list[str]:
    """Return lines that combine `source` into `target`, for each component.

    In both, `{k}` stands for the component's number. `source` may instead be an expression for each
    component. `in_host_loop` adds a fast path, which uses the host's intrinsics.
    """
    numbers = range(len(components))
    old = [target.format(k=k) for k in numbers]
    new = [source.format(k=k) for k in numbers] if isinstance(source, str) else source
    lines = []
    for k, *indices in grouped(components):
        if not indices:
            lines.append(f"{old[k]} = combine{k}({old[k]}, {new[k]})")
            continue
        is_lower = f"{new[indices[-1]]} < {old[indices[-1]]}"
        for j in reversed(indices[:-1]):
            is_lower = f"{new[j]} < {old[j]} or ({new[j]} == {old[j]} and ({is_lower}))"
        value, best = f"value{k}", old[k]
        is_better = f"{value} {'<' if components[k].op == 'minloc' else '>'} {best}"
        # As in NumPy, a NaN beats any number. A tie, also between NaNs, goes to the lower index.
        wins = f"{is_better} or ({value} != {value} and {best} == {best})"
        ties = f"{value} == {best} or {value} != {value}"
        updates = [(best, value), *((old[j], new[j]) for j in indices)]
        general = [
            f"if {wins} or (({ties}) and ({is_lower})):",
            *(f"    {kept} = {candidate}" for kept, candidate in updates),
        ]
        lines.append(f"{value} = {new[k]}")
        if not in_host_loop:
            lines += general
            continue
        # The usual case has no branch on the values, so their order does not affect its speed.
        lines += [
            f"if unlikely({value} != {value}) or unlikely({is_lower}):",
            *indented(general),
            "else:",
            f"    wins{k} = {is_better}",
            *(f"    {kept} = select(wins{k}, {candidate}, {kept})" for kept, candidate in updates),
        ]
    return lines


def final_values(components: Sequence[Component], accumulator: str) -> list[str]:
    """Return an expression for each component's result. The index of an empty range is -1.

    In `accumulator`, `{k}` stands for the component's number.
    """
    values = [accumulator.format(k=k) for k in range(len(components))]
    return [
        f"(-1 if {value} == identity{k} else {value})" if components[k].op == "index" else value
        for k, value in enumerate(values)
    ]


def comma_list(names: Iterable[str]) -> str:
    """Join names with a comma after each, which suits both a tuple and a parameter list."""
    return "".join(f"{name}, " for name in names)


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


def define(lines: Iterable[str], name: str, scope: dict[str, Any]) -> Any:
    """Run source code that defines the function `name`, with the globals `scope`, and return it.

    The function has no `__module__`, which marks it as generated.
    """
    scope = {**_CASTS, **scope}
    exec(compile("\n".join(lines), f"<kprof {name}>", "exec"), scope)
    scope[name].__module__ = None
    return scope[name]
