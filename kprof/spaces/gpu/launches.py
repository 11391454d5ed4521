"""The Cuda space's back end: compiles a pattern's kernels, and queues them on a stream.

`plans` uses `Kernel`, `type_of`, `context_of` and `is_fault_of_body`, as it does for the host.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype, from_dtype

from kprof.common.compilations import Miss
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.integrations.cuda import timed_on_device
from kprof.integrations.numba.compilation import note_cache_use
from kprof.spaces.arguments import check_outputs
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import build, first_raise
from kprof.spaces.codegen import KernelSignature, comma_list, contributions, define
from kprof.spaces.cuda import Cuda
from kprof.spaces.errors import Unsupported, refuse_short_floats
from kprof.spaces.gpu import kernels, memory, target
from kprof.spaces.gpu.package import driver, typeof
from kprof.spaces.options import PatternOptions
from kprof.spaces.reductions import array_component, plan_components, result_builder
from kprof.spaces.work import DeclaredWork, span_of
from kprof.tracefile import layout as fmt

# In a reduction to an array, the most elements in all the threads' copies together.
_MAX_COPIED_ELEMENTS = 1 << 22


def type_of(value: Any) -> Any:
    """Return numba's type for a value, or raise Unsupported."""
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(item) for item in value], type(value))
    if isinstance(value, int | float | complex | np.number) or hasattr(value, "__cuda_ndarray__"):
        if target.SIMULATED:
            refuse_short_floats(value, "the simulator lacks")
        return typeof(target.unwrap_simulated(value) if target.SIMULATED else value)
    raise Unsupported(
        f"is of type {type(value).__name__}; a device takes views, arrays and numbers"
    )


def context_of(space: Cuda) -> Any:
    """Return the id of the space's context, for the cache's key. Loaded code is tied to one."""
    return space._stream.context


def is_fault_of_body(error: Exception) -> bool:
    """Whether an error from compiling should be reported as a CompileError."""
    names = {cls.__name__ for cls in type(error).__mro__}
    return not names & {
        "CudaDriverError",
        "CudaSupportError",
        "CUDAError",
        "MemoryError",
        "OSError",
    }


class KernelSources:
    """The kernels of one pattern, not yet compiled. Building them needs no driver.

    `kernels` has each function with its argument types. `returns_tuple` says that the body returns
    a tuple, and `returns_to_host` that the results go to the caller rather than to outputs.
    """

    def __init__(
        self, signature: KernelSignature, captures: Captures, value_types: Sequence[Any]
    ) -> None:
        # On a device, an exception only ends its thread, so a sum would silently come out wrong.
        if location := first_raise(captures):
            problem = "a device cannot raise an exception. Set a flag in a view, and test it later"
            raise Unsupported(problem).at(*location)
        options = signature.options
        outputs = list(value_types[: options.outputs])
        argument_types = value_types[options.outputs :]
        output_dtypes = [as_dtype(output.dtype) for output in outputs]
        private = []
        if options.shape:
            accumulator = from_dtype(array_component(options, output_dtypes).accumulator)
            private.append(types.Array(accumulator, len(options.shape), "A"))
        body = build(captures, target.TARGET, options.fastmath)
        returned = target.returned_type(body, signature.body_types(argument_types, private))
        self.returns_tuple = isinstance(returned, types.BaseTuple)
        self.components = components = plan_components(
            options, signature.rank, returned, output_dtypes
        )
        values = [] if private else contributions(components, self.returns_tuple)

        source = [
            f"def contribute({signature.leading_arguments}, {comma_list(signature.values)}):",
            f"    c = {signature.call}",
            f"    return {comma_list(values)}",
        ]
        contribute = define(source, "contribute", {"body": body})
        leading = [*[types.int64] * signature.rank, *private]
        bounds = [types.int64] * 3 * signature.rank
        scope = {"contribute": target.device_function(contribute, [*leading, *argument_types])}
        for k, component in enumerate(components):
            if component.has_combiner:
                scope[f"combine{k}"] = target.device_function(
                    component.combiner(), [from_dtype(component.accumulator)] * 2
                )
            scope[f"identity{k}"] = component.identity

        self.returns_to_host = bool(components) and not signature.output_elements(len(components))
        # Results for the caller are written to scratch outputs, and copied from there.
        if self.returns_to_host:
            axes = len(options.shape) or 1
            outputs += [types.Array(from_dtype(each.dtype), axes, "C") for each in components]
            ranks = tuple(output.ndim for output in outputs)
            signature = signature._replace(
                options=options._replace(outputs=len(outputs)), output_ranks=ranks
            )
        partials = [from_dtype(component.accumulator)[::1] for component in components]
        if options.kind == "for":
            self.kernels = [(kernels.for_each(signature, scope), [*bounds, *argument_types])]
        elif options.shape:
            copies = private[0].copy(ndim=len(options.shape) + 1, layout="C")
            self.kernels = [
                (kernels.reduce_to_copies(signature, scope), [*bounds, copies, *argument_types]),
                (kernels.combine_copies(signature, components, scope), [copies, *outputs]),
            ]
        elif options.kind == "reduce":
            self.kernels = [
                (
                    kernels.reduce_blocks(signature, components, scope),
                    [*bounds, *partials, *argument_types],
                ),
                (kernels.reduce_partials(signature, components, scope), [*partials, *outputs]),
            ]
        else:
            self.kernels = [
                (
                    kernels.scan_blocks(signature, components, scope),
                    [*bounds, *partials, outputs[0], *argument_types],
                ),
                (
                    kernels.scan_partials(signature, components, scope),
                    [*bounds, *partials, *outputs],
                ),
            ]


class Kernel:
    """A pattern's kernels, compiled and loaded into the context of `space`."""

    scalar = None  # its results need no conversion

    def __init__(
        self,
        signature: KernelSignature,
        captures: Captures,
        value_types: Sequence[Any],
        space: Cuda,
    ) -> None:
        self._signature = signature
        with space._stream.current():
            self._sources = KernelSources(signature, captures, value_types)
            fastmath = signature.options.fastmath is True
            self._loaded = [target.load(*kernel, fastmath) for kernel in self._sources.kernels]
        self._build_result = result_builder(self._sources.components, self._sources.returns_tuple)
        note_cache_use("miss" if signature.options.cache else "off", Miss.GPU_PATTERN)

    def bound(
        self, space: Cuda, site: tuple[str, int], options: PatternOptions, work: str | DeclaredWork
    ) -> Callable[..., Any]:
        """Return a function that queues the kernels on `space`, inside a span named by `work`.

        It takes the bounds and then the values. `site` is the body's file and line.
        """
        return functools.partial(self._launch, work, space, site, options)

    def _launch(
        self,
        work: str | DeclaredWork,
        space: Cuda,
        site: tuple[str, int],
        options: PatternOptions,
        *args: Any,
    ) -> Any:
        """Queue the kernels. If there is a result to return, wait for it and copy it back."""
        components = self._sources.components
        stream = space._stream
        bound_count = 3 * self._signature.rank
        bounds = args[:bound_count]
        outputs = args[bound_count : bound_count + options.outputs]
        values = args[bound_count + options.outputs :]
        span = span_of(options.kind, work, space.dev_id, site)
        name = span._name
        check_outputs(name, options, len(components), bounds, outputs)
        max_blocks = target.MAX_REDUCTION_BLOCKS if components else target.MAX_BLOCKS
        iterations = math.prod(bounds[1::3])
        blocks = target.blocks_for(iterations, max_blocks)
        with stream.current():
            returned = components if self._sources.returns_to_host else []
            if options.shape:
                fitting = _MAX_COPIED_ELEMENTS // math.prod(options.shape)
                threads = max(1, min(iterations, blocks * target.BLOCK, fitting))
                shape = (*options.shape, threads)
                partials = [_scratch_array(stream, "copies", shape, components[0].accumulator)]
                results = [
                    _scratch_array(stream, "array", options.shape, c.dtype) for c in returned
                ]
            else:
                partials = [
                    stream.scratch(k, max_blocks, component.accumulator)
                    for k, component in enumerate(components)
                ]
                results = [
                    stream.scratch(f"result {k}", 1, c.dtype) for k, c in enumerate(returned)
                ]
            if options.kind == "scan":
                calls = [
                    (*bounds, *partials, outputs[0], *values),
                    (*bounds, *partials, *outputs, *results),
                ]
            else:
                calls = [(*bounds, *partials, *values), (*partials, *outputs, *results)]
            stream.before_queueing()
            manager = detailed_events.launching(span, (blocks, 1, 1), (target.BLOCK, 1, 1))
            with timed_on_device(manager, stream.raw):
                for launch, call in zip(self._loaded, calls, strict=False):
                    launch(blocks, stream.raw, *call)
            if not results:
                return None
            copies = [np.empty(options.shape or 1, component.dtype) for component in components]
            with engine.Span(fmt.FENCE, f"{name}: wait for the result", space.dev_id, *site):
                for host, device in zip(copies, results, strict=True):
                    flat = (memory.as_bytes(host), memory.as_bytes(device))
                    driver.device_to_host(*flat, host.nbytes, stream=stream.raw)
                stream.wait()
        return copies[0] if options.shape else self._build_result([host[0] for host in copies])


def _scratch_array(stream: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return a scratch array. Sizes are rounded up, so that many shapes share a few buffers."""
    size = math.prod(shape)
    return stream.scratch(key, 1 << (size - 1).bit_length(), dtype)[:size].reshape(shape)
