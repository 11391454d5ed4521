"""A compiled kernel on the host, and the shortest way to call it."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from kprof.core.backend import engine
from kprof.spaces.arguments import check_outputs
from kprof.spaces.base import Space
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import build
from kprof.spaces.cpu import kernels, teams
from kprof.spaces.errors import Unsupported, refuse_short_floats
from kprof.spaces.operations import components
from kprof.spaces.source import Shape
from kprof.spaces.work import Work, span_of


def type_of(value: Any) -> Any:
    refuse_short_floats(value, "numba lacks on the host")
    try:
        return numba.typeof(value)
    except Exception:
        is_array = isinstance(value, np.ndarray)
        what = f"an array of {value.dtype}" if is_array else f"of type {type(value).__name__}"
        raise Unsupported(f"is {what}; pass views, arrays of numbers, and scalars") from None


def place_of(space: Space) -> None:
    """Every host space runs the same code."""


def is_fault_of_body(error: Exception) -> bool:
    return not isinstance(error, MemoryError | OSError)


class Kernel:
    def __init__(
        self, shape: Shape, captures: Captures, value_types: Sequence[Any], space: Space
    ) -> None:
        outputs, given = value_types[: shape.job.outputs], value_types[shape.job.outputs :]
        body, body_types = build(captures, kernels.TARGET), shape.body_types(given)
        returned = body.get_call_template(body_types, {})[0].cases[-1].return_type
        self._shape, self._several = shape, isinstance(returned, types.BaseTuple)
        self._parts = components(shape.job, returned, [as_dtype(each.dtype) for each in outputs])
        returns_one = self._parts and not (self._several or shape.cells(1))
        #: What the caller must convert the result to, if that is one number.
        self.scalar = self._parts[0].dtype.type if returns_one else None
        self._dispatcher = kernels.kernel(shape, body, given, self._parts, self._several)
        # The entry point skips numba's choice of types, and with it the hook that times calls.
        self._entry = self._dispatcher.compile(
            (*[types.int64] * (1 + 3 * shape.rank), *value_types)
        )

    def bound(self, space: Space, site: tuple[str, int], work: str | Work) -> Callable[..., Any]:
        """Return a function of the bounds and then the values."""
        job, entry, edge = self._shape.job, self._entry, 3 * self._shape.rank
        span = span_of(job.kind, work, space.dev_id, site)

        def timed(*args: Any) -> Any:
            with span:
                return entry(*args)

        call = teams.on_team(engine.traced(entry, span, timed), space)
        if not (job.outputs or self._several):
            return call
        name, scalars = span._name, [part.dtype.type for part in self._parts]
        plain_scan = (job.kind, job.outputs, edge) == ("scan", 1, 3)

        def deliver(*args: Any) -> Any:
            fits = plain_scan and args[0] == 0 and args[2] == 1 and args[1] <= len(args[3])
            if job.outputs and not fits:
                check_outputs(name, job, len(scalars), args[:edge], args[edge : edge + job.outputs])
            if type(result := call(*args)) is not tuple:
                return result
            return tuple([make(each) for make, each in zip(scalars, result, strict=True)])

        return deliver
