"""The host's back end: compiles a kernel, and calls it with as little overhead as possible.

`plans` uses `Kernel`, `type_of`, `context_of` and `is_fault_of_body`. `gpu/launches.py` has the
same four names.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype, from_dtype

from kprof.core.backend import engine
from kprof.spaces.arguments import check_outputs
from kprof.spaces.base import Space
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import build
from kprof.spaces.codegen import KernelSignature
from kprof.spaces.cpu import disk_cache, kernels, teams
from kprof.spaces.errors import Unsupported, refuse_short_floats
from kprof.spaces.options import PatternOptions
from kprof.spaces.reductions import array_component, plan_components, result_builder
from kprof.spaces.work import DeclaredWork, span_of

# The gap between two threads' copies of an array, so that they never share a cache line.
_PADDING_BYTES = 128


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


def _compile(
    signature: KernelSignature, captures: Captures, value_types: Sequence[Any]
) -> disk_cache.CompiledKernel:
    """Compile a kernel. `value_types` are those of its outputs, arguments and captured data."""
    options = signature.options
    outputs, argument_types = value_types[: options.outputs], value_types[options.outputs :]
    output_dtypes = [as_dtype(output.dtype) for output in outputs]
    leading = [types.int64]  # the team's address
    if options.is_chunked:
        leading.append(types.int64)  # the chunk size
    private = []
    if options.shape:
        component = array_component(options, output_dtypes)
        private.append(types.Array(from_dtype(component.accumulator), len(options.shape), "C"))
        leading.append(private[0].copy(ndim=2))
        leading.append(outputs[0] if outputs else private[0].copy(from_dtype(component.dtype)))
        value_types = argument_types
    body = build(captures, kernels.TARGET, options.fastmath)
    body_types = signature.body_types(argument_types, private)
    returned = body.get_call_template(body_types, {})[0].cases[-1].return_type
    returns_tuple = isinstance(returned, types.BaseTuple)
    components = plan_components(options, signature.rank, returned, output_dtypes)
    functions = kernels.kernel(signature, body, argument_types, components, returns_tuple)
    # Calling the entry point skips numba's dispatch on types, and the hook that records calls.
    entry = functions.launch.compile((*leading, *[types.int64] * 3 * signature.rank, *value_types))
    return disk_cache.CompiledKernel(entry, components, returns_tuple, functions)


class Kernel:
    """A compiled pattern. `value_types` are those of its outputs, arguments and captured data."""

    def __init__(
        self,
        signature: KernelSignature,
        captures: Captures,
        value_types: Sequence[Any],
        space: Space,
    ) -> None:
        self._rank = signature.rank
        self._compiled = disk_cache.load_or_compile(signature, captures, value_types, _compile)
        components = self._compiled.components
        self._returns_tuple = self._compiled.returns_tuple or len(components) > 1
        returns_one = components and not (
            self._returns_tuple or signature.options.shape or signature.output_elements(1)
        )
        #: If the kernel returns one number, the type to which the caller must convert it.
        self.scalar = components[0].dtype.type if returns_one else None

    @functools.cached_property
    def _build_result(self) -> Callable[[Any], Any]:
        return result_builder(self._compiled.components, self._compiled.returns_tuple)

    def bound(
        self, space: Space, site: tuple[str, int], options: PatternOptions, work: str | DeclaredWork
    ) -> Callable[..., Any]:
        """Return a function that runs the kernel on `space`, inside a span named by `work`.

        It takes the bounds and then the values. `site` is the body's file and line.
        """
        entry = self._compiled.entry
        bound_count = 3 * self._rank
        span = span_of(options.kind, work, space.dev_id, site)

        def timed(*args: Any) -> Any:
            with span:
                return entry(*args)

        call = teams.on_team(engine.traced(entry, span, timed), space)
        if options.is_chunked:
            call = functools.partial(call, options.chunk)
        name = span._name
        if options.shape:
            return self._reducing_to_array(call, space, options, name)
        if not (options.outputs or self._returns_tuple):
            return call
        count = len(self._compiled.components)
        build_result = self._build_result
        is_1d_scan = (options.kind, options.outputs, bound_count) == ("scan", 1, 3)

        def check_and_call(*args: Any) -> Any:
            """Check the outputs, run the kernel, and convert its results to NumPy scalars."""
            # A fast test for the usual scan: start 0, step 1, and a count that `out` has room for.
            fits = is_1d_scan and args[0] == 0 and args[2] == 1 and args[1] <= len(args[3])
            if options.outputs and not fits:
                outputs = args[bound_count : bound_count + options.outputs]
                check_outputs(name, options, count, args[:bound_count], outputs)
            result = call(*args)
            return build_result(result) if type(result) is tuple else result

        return check_and_call

    def _reducing_to_array(
        self, call: Callable[..., Any], space: Space, options: PatternOptions, name: str
    ) -> Callable[..., Any]:
        """Wrap `call`, to give it a copy of the result for each thread, and the result's array."""
        (component,) = self._compiled.components
        row_size = math.prod(options.shape) + _PADDING_BYTES // component.accumulator.itemsize
        bound_count = 3 * self._rank

        def reduce_to_array(*args: Any) -> Any:
            copies = np.empty((getattr(space, "n", 1), row_size), component.accumulator)
            if not options.outputs:
                result = np.empty(options.shape, component.dtype)
                call(copies, result, *args)
                return result
            bounds, out = args[:bound_count], args[bound_count]
            check_outputs(name, options, 1, bounds, [out])
            return call(copies, out, *bounds, *args[bound_count + 1 :])

        return reduce_to_array
