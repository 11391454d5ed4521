"""The parallel patterns. Each tries its shortcuts itself, since one more call would show."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.spaces.arguments import bounds_of
from kprof.spaces.base import Space
from kprof.spaces.cpu import teams
from kprof.spaces.errors import CompileError
from kprof.spaces.operations import Job, checked_op
from kprof.spaces.plans import Request
from kprof.spaces.shortcuts import MISS, add, known
from kprof.spaces.work import Amount, Work, declared

Extent = SupportsIndex | range | Sequence[SupportsIndex | range]
Op = Literal["sum", "product", "prod", "min", "max"]

_FOR = ("for",)
_SUM = ("reduce", "sum", None, 0)


def parallel_for(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    space: Space | None = None,
    bytes: Amount = None,
    flops: Amount = None,
) -> None:
    """Run `body(i, *args)` for each index, in any order.

    `extent` is a count, a range, or a tuple of up to three of those, for `body(i, j, k, *args)`.
    The default `space` is that of the views, else `Threads()`. `bytes` and `flops` declare the
    work of this launch, for the report's rates.
    """
    if bytes is not None or flops is not None:
        name = declared("for", name, bytes, flops)
    for shortcut in known.get(id(getattr(body, "__code__", None)), ()):
        if shortcut(_FOR, name, extent, body, args, space) is not MISS:
            return
    _launch_anew(_FOR, name, extent, body, args, space)


def parallel_reduce(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    op: Op | tuple[Op, ...] = "sum",
    dtype: DTypeLike | tuple[DTypeLike | None, ...] | None = None,
    out: Any = None,
    space: Space | None = None,
    bytes: Amount = None,
    flops: Amount = None,
) -> Any:
    """Combine what `body(i, *args)` returns, which may be a tuple, and return NumPy scalars.

    With `out`, store the result there instead, and do not wait for a device.
    """
    if bytes is not None or flops is not None:
        name = declared("reduce", name, bytes, flops)
    job: Any = _SUM if op is _SUM[1] and dtype is None else ("reduce", op, dtype, 0)
    if out is not None:
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        job, args = ("reduce", op, dtype, len(outputs)), outputs + args
    for shortcut in known.get(id(getattr(body, "__code__", None)), ()):
        if (result := shortcut(job, name, extent, body, args, space)) is not MISS:
            return result
    return _launch_anew(job, name, extent, body, args, space)


def parallel_scan(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    out: Any,
    inclusive: bool = False,
    op: Op = "sum",
    dtype: DTypeLike | None = None,
    total: Any = None,
    space: Space | None = None,
    bytes: Amount = None,
    flops: Amount = None,
) -> Any:
    """Store in `out[i]` the sum of what `body` returns before `i`, or up to it if `inclusive`.

    Return the total. With `total`, store it there instead, and do not wait for a device.
    """
    if bytes is not None or flops is not None:
        name = declared("scan", name, bytes, flops)
    args = (out, *args) if total is None else (out, total, *args)
    job = ("scan", op, dtype, 1 if total is None else 2, inclusive)
    for shortcut in known.get(id(getattr(body, "__code__", None)), ()):
        if (result := shortcut(job, name, extent, body, args, space)) is not MISS:
            return result
    return _launch_anew(job, name, extent, body, args, space)


def _launch_anew(
    job: Any, work: str | Work, extent: Any, body: Any, given: tuple[Any, ...], space: Any
) -> Any:
    name = work.name if isinstance(work, Work) else checked_name(f"parallel_{job[0]}", work)
    bounds = bounds_of(name, extent)
    request = Request(_checked(Job(*job)), name, bounds, body, given, space)
    try:
        ready = request.prepare()
    except CompileError as error:
        raise error.with_traceback(None)  # noqa: B904  (kprof's own frames would only hide it)
    bind = functools.partial(ready.kernel.bound, ready.space, request.site)
    scalar = ready.kernel.scalar
    steady = not any(isinstance(option, list) for option in job)
    if steady and ready.space._device is None and getattr(body, "__code__", None) is request.code:
        add(request.code, job, extent, ready.raw, space, ready.plan.captures.inlined, bind, scalar)
    result = bind(work)(*bounds, *ready.values)
    return scalar(result) if scalar else result


def _checked(job: Job) -> Job:
    if job.kind == "for":
        return job
    several = isinstance(job.dtype, tuple | list)
    dtypes = [
        each if each is None else np.dtype(each).str
        for each in (job.dtype if several else [job.dtype])
    ]
    dtype = tuple(dtypes) if several else dtypes[0]
    return job._replace(op=checked_op(job.op), dtype=dtype, inclusive=bool(job.inclusive))


teams.after_fork(known.clear)
if not TYPE_CHECKING:
    parallel_for = engine.pattern(parallel_for, known, _FOR, MISS)
    parallel_reduce = engine.pattern(parallel_reduce, known, _SUM, MISS)
