"""A compiled pattern on a device, and queueing it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.cuda.cudadrv import driver
from numba.np.numpy_support import as_dtype, from_dtype

from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.integrations import cuda as profiling
from kprof.spaces.arguments import check_outputs
from kprof.spaces.bodies.captures import Captures
from kprof.spaces.bodies.rewrite import build, first_raise
from kprof.spaces.cuda import Cuda
from kprof.spaces.errors import Unsupported, refuse_short_floats
from kprof.spaces.gpu import kernels, memory, target
from kprof.spaces.operations import components
from kprof.spaces.source import Shape, contributions, define, listed
from kprof.spaces.work import Work, span_of
from kprof.tracefile import layout as fmt


def type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(part) for part in value], type(value))
    if isinstance(value, int | float | complex | np.number) or hasattr(value, "__cuda_ndarray__"):
        if target.SIMULATED:
            refuse_short_floats(value, "the simulator lacks")
        return numba.typeof(target.plain(value) if target.SIMULATED else value)
    raise Unsupported(
        f"is of type {type(value).__name__}; a device takes views, arrays and numbers"
    )


def place_of(space: Cuda) -> Any:
    """Loaded code belongs to a context."""
    return space._stream.context


def is_fault_of_body(error: Exception) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names & {
        "CudaDriverError",
        "CudaSupportError",
        "CUDAError",
        "MemoryError",
        "OSError",
    }


class Sources:
    """A pattern's kernels, as functions with their argument types. Making them needs no driver."""

    def __init__(self, shape: Shape, captures: Captures, value_types: Sequence[Any]) -> None:
        if place := first_raise(captures):  # the thread would just end, and a sum come out wrong
            problem = "a device cannot raise an exception. Set a flag in a view, and test it later"
            raise Unsupported(problem).at(*place)
        job = shape.job
        outputs, given = list(value_types[: job.outputs]), value_types[job.outputs :]
        body = build(captures, target.BODIES)
        returned = target.returned_type(body, shape.body_types(given))
        self.several = isinstance(returned, types.BaseTuple)
        self.parts = parts = components(job, returned, [as_dtype(each.dtype) for each in outputs])

        source = [
            f"def contribute({shape.indices}, {listed(shape.values)}):",
            f"    c = {shape.call}",
            f"    return {listed(contributions(parts, self.several))}",
        ]
        contribute = define(source, "contribute", {"body": body})
        indices, bounds = [types.int64] * shape.rank, [types.int64] * 3 * shape.rank
        scope = {"contribute": target.device_function(contribute, [*indices, *given])}
        for k, part in enumerate(parts):
            scope[f"combine{k}"] = target.device_function(
                part.combiner(), [from_dtype(part.work)] * 2
            )
            scope[f"identity{k}"] = part.identity

        self.returns = bool(parts) and not shape.cells(len(parts))
        if self.returns:  # through outputs of kprof's own
            outputs += [from_dtype(part.dtype)[::1] for part in parts]
            ranks = tuple(each.ndim for each in outputs)
            shape = shape._replace(job=job._replace(outputs=len(outputs)), output_ranks=ranks)
        partials = [from_dtype(part.work)[::1] for part in parts]
        if job.kind == "for":
            self.kernels = [(kernels.for_each(shape, scope), [*bounds, *given])]
        elif job.kind == "reduce":
            self.kernels = [
                (kernels.reduce_blocks(shape, parts, scope), [*bounds, *partials, *given]),
                (kernels.reduce_partials(shape, parts, scope), [*partials, *outputs]),
            ]
        else:
            self.kernels = [
                (
                    kernels.scan_blocks(shape, parts, scope),
                    [*bounds, *partials, outputs[0], *given],
                ),
                (kernels.scan_partials(shape, parts, scope), [*bounds, *partials, *outputs]),
            ]


class Kernel:
    scalar = None  # its results need no conversion

    def __init__(
        self, shape: Shape, captures: Captures, value_types: Sequence[Any], space: Cuda
    ) -> None:
        self._shape = shape
        with space._stream.current():
            self._sources = Sources(shape, captures, value_types)
            self._loaded = [target.load(*kernel) for kernel in self._sources.kernels]

    def bound(self, space: Cuda, site: tuple[str, int], work: str | Work) -> Callable[..., Any]:
        """Return a function of the bounds and then the values."""
        return functools.partial(self._launch, work, space, site)

    def _launch(self, work: str | Work, space: Cuda, site: tuple[str, int], *args: Any) -> Any:
        job, parts, stream = self._shape.job, self._sources.parts, space._stream
        edge = 3 * self._shape.rank
        bounds, outputs, values = (
            args[:edge],
            args[edge:][: job.outputs],
            args[edge + job.outputs :],
        )
        span = span_of(job.kind, work, space.dev_id, site)
        name = span._name
        check_outputs(name, job, len(parts), bounds, outputs)
        most = target.MOST_PARTIALS if parts else target.MOST_BLOCKS
        blocks = target.blocks_for(math.prod(bounds[1::3]), most)
        with stream.current():
            partials = [stream.scratch(k, most, part.work) for k, part in enumerate(parts)]
            returned = parts if self._sources.returns else []
            results = [stream.scratch(f"result {k}", 1, p.dtype) for k, p in enumerate(returned)]
            if job.kind == "scan":
                calls = [
                    (*bounds, *partials, outputs[0], *values),
                    (*bounds, *partials, *outputs, *results),
                ]
            else:
                calls = [(*bounds, *partials, *values), (*partials, *outputs, *results)]
            stream.make_way()
            shown = detailed_events.launching(span, (blocks, 1, 1), (target.BLOCK, 1, 1))
            with profiling.queued(shown, stream.raw):
                for launch, call in zip(self._loaded, calls, strict=False):
                    launch(blocks, stream.raw, *call)
            if not results:
                return None
            copies = [np.empty(1, part.dtype) for part in parts]
            with engine.Span(fmt.FENCE, f"{name}: wait for the result", space.dev_id, *site):
                for host, device in zip(copies, results, strict=True):
                    flat = (memory.as_bytes(host), memory.as_bytes(device))
                    driver.device_to_host(*flat, host.nbytes, stream=stream.raw)
                stream.wait()
        return tuple(host[0] for host in copies) if self._sources.several else copies[0][0]
