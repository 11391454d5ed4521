"""The host's back end: compiles a kernel, and calls it with as little overhead as possible.

`plans` uses `Kernel`, `type_of`, `context_of` and `is_fault_of_body`. `gpu/launches.py` has the
same four names.
"""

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
from kprof.spaces.codegen import KernelSignature
from kprof.spaces.cpu import kernels, teams
from kprof.spaces.errors import Unsupported, refuse_short_floats
from kprof.spaces.reductions import plan_components
from kprof.spaces.work import DeclaredWork, span_of


def type_of(value: Any) -> Any:
    """Return numba's type for a value, or raise Unsupported."""
    refuse_short_floats(value, "numba lacks on the host")
    try:
        return numba.typeof(value)
    except Exception:
        is_array = isinstance(value, np.ndarray)
        description = (
            f"an array of {value.dtype}" if is_array else f"of type {type(value).__name__}"
        )
        raise Unsupported(f"is {description}; pass views, arrays of numbers, and scalars") from None


def context_of(space: Space) -> None:
    """Return what loaded code is tied to, for the cache's key. All host spaces share their code."""


def is_fault_of_body(error: Exception) -> bool:
    """Whether an error from compiling should be reported as a CompileError."""
    return not isinstance(error, MemoryError | OSError)


class Kernel:
    """A compiled pattern. `value_types` are those of its outputs, arguments and captured data."""

    def __init__(
        self,
        signature: KernelSignature,
        captures: Captures,
        value_types: Sequence[Any],
        space: Space,
    ) -> None:
        outputs, argument_types = (
            value_types[: signature.options.outputs],
            value_types[signature.options.outputs :],
        )
        body = build(captures, kernels.TARGET)
        body_types = signature.body_types(argument_types)
        returned = body.get_call_template(body_types, {})[0].cases[-1].return_type
        self._signature = signature
        self._returns_tuple = isinstance(returned, types.BaseTuple)
        self._components = plan_components(
            signature.options, returned, [as_dtype(output.dtype) for output in outputs]
        )
        returns_one = self._components and not (self._returns_tuple or signature.output_elements(1))
        #: If the kernel returns one number, the type to which the caller must convert it.
        self.scalar = self._components[0].dtype.type if returns_one else None
        self._dispatcher = kernels.kernel(
            signature, body, argument_types, self._components, self._returns_tuple
        )
        # Calling the entry point skips numba's dispatch on types, and the hook that records calls.
        self._entry = self._dispatcher.compile(
            (*[types.int64] * (1 + 3 * signature.rank), *value_types)
        )

    def bound(
        self, space: Space, site: tuple[str, int], work: str | DeclaredWork
    ) -> Callable[..., Any]:
        """Return a function that runs the kernel on `space`, inside a span named by `work`.

        It takes the bounds and then the values. `site` is the body's file and line.
        """
        options = self._signature.options
        entry = self._entry
        bound_count = 3 * self._signature.rank
        span = span_of(options.kind, work, space.dev_id, site)

        def timed(*args: Any) -> Any:
            with span:
                return entry(*args)

        call = teams.on_team(engine.traced(entry, span, timed), space)
        if not (options.outputs or self._returns_tuple):
            return call
        name = span._name
        scalar_types = [component.dtype.type for component in self._components]
        is_1d_scan = (options.kind, options.outputs, bound_count) == ("scan", 1, 3)

        def check_and_call(*args: Any) -> Any:
            """Check the outputs, run the kernel, and convert its results to NumPy scalars."""
            # A fast test for the usual scan: start 0, step 1, and a count that `out` has room for.
            fits = is_1d_scan and args[0] == 0 and args[2] == 1 and args[1] <= len(args[3])
            if options.outputs and not fits:
                check_outputs(
                    name,
                    options,
                    len(scalar_types),
                    args[:bound_count],
                    args[bound_count : bound_count + options.outputs],
                )
            if type(result := call(*args)) is not tuple:
                return result
            return tuple(
                [convert(value) for convert, value in zip(scalar_types, result, strict=True)]
            )

        return check_and_call
