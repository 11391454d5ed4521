"""Generating kernels: what the host's and the device's have in common."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from kprof.spaces.errors import Unsupported
from kprof.spaces.operations import Component, Job

_CASTS = {name: getattr(np, name) for name in (np.dtype(code).name for code in "bBhHiIqQfdFD")}


class Shape(NamedTuple):
    """The names in a kernel's source.

    A kernel takes `start`, `count` and `step` for each dimension, then its outputs, then the
    arguments of the body, then the data that the body captures.
    """

    job: Job
    rank: int
    given: int
    captured: int
    output_ranks: tuple[int, ...]
    row_start: int = 0  # the last axis's first index at the first launch; a hint, for speed alone

    @property
    def bounds(self) -> list[str]:
        return [f"{word}{d}" for d in range(self.rank) for word in ("start", "count", "step")]

    @property
    def outputs(self) -> list[str]:
        return [f"out{k}" for k in range(self.job.outputs)]

    @property
    def values(self) -> list[str]:
        return [f"a{k}" for k in range(self.given + self.captured)]

    @property
    def total(self) -> str:
        return " * ".join(f"count{d}" for d in range(self.rank))

    @property
    def indices(self) -> str:
        return ", ".join(f"i{d}" for d in range(self.rank))

    def body_arguments(self, values: Sequence[Any], indices: Sequence[Any]) -> tuple[Any, ...]:
        return (*values[self.given :], *indices, *values[: self.given])

    def body_types(self, value_types: Sequence[Any]) -> tuple[Any, ...]:
        return self.body_arguments(value_types, [types.int64] * self.rank)

    @property
    def call(self) -> str:
        return f"body({', '.join(self.body_arguments(self.values, [self.indices]))})"

    def cells(self, count: int) -> list[str]:
        """Return where each of `count` reduced values goes, if they go to outputs."""
        skipped = self.job.kind == "scan"
        names, ranks = self.outputs[skipped:], self.output_ranks[skipped:]
        if len(names) == 1 and count > 1:
            if ranks[0] != 1:
                raise Unsupported(f"out must be a tuple of {count}, or have shape ({count},)")
            return [f"{names[0]}[{k}]" for k in range(count)]
        return [f"{name}[{(0,) * rank}]" for name, rank in zip(names, ranks, strict=True)]


def contributions(parts: Sequence[Component], several: bool) -> list[str]:
    """Return the source of each of the `work` values in the body's result, `c`."""
    return [part.converted(f"c[{k}]" if several else "c") for k, part in enumerate(parts)]


def listed(names: Iterable[str]) -> str:
    """Join names so that they make a tuple, or a list of parameters."""
    return "".join(f"{name}, " for name in names)


def indented(lines: Iterable[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]


def define(lines: Iterable[str], name: str, scope: dict[str, Any]) -> Any:
    """Run source that defines a function. It has no module, which marks it as generated."""
    scope = {**_CASTS, **scope}
    exec(compile("\n".join(lines), f"<kprof {name}>", "exec"), scope)
    scope[name].__module__ = None
    return scope[name]
