"""Helpers for generating the Python source of kernels, for both the host and a device."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from kprof.spaces.errors import Unsupported
from kprof.spaces.reductions import Component, PatternOptions

# NumPy's scalar types by name, such as `int64`. All generated code can use them.
_CASTS = {name: getattr(np, name) for name in (np.dtype(code).name for code in "bBhHiIqQfdFD")}


class KernelSignature(NamedTuple):
    """Describes a kernel's parameters, and gives the names that they have in its source.

    A kernel takes `start`, `count` and `step` for each dimension, then its outputs, then the
    arguments of the body, then the data that the body captures.
    """

    options: PatternOptions
    rank: int  # the number of dimensions of the extent
    argument_count: int  # not counting the indices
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

    def body_arguments(self, values: Sequence[Any], indices: Sequence[Any]) -> tuple[Any, ...]:
        """Put values in the rewritten body's order: captured data, indices, then arguments."""
        return (*values[self.argument_count :], *indices, *values[: self.argument_count])

    def body_types(self, value_types: Sequence[Any]) -> tuple[Any, ...]:
        return self.body_arguments(value_types, [types.int64] * self.rank)

    @property
    def call(self) -> str:
        """The expression that calls the body."""
        return f"body({', '.join(self.body_arguments(self.values, [self.indices]))})"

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
    return [
        component.converted(f"c[{k}]" if several else "c") for k, component in enumerate(components)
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
