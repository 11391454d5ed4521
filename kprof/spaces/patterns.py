"""The parallel patterns, and the path that a repeated launch takes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np
from numba._dispatcher import compute_fingerprint
from numpy.typing import DTypeLike

from kprof.spaces.arguments import LIMIT, bounds_of
from kprof.spaces.base import Space
from kprof.spaces.cpu import teams
from kprof.spaces.host import DEFAULT
from kprof.spaces.operations import Job, checked_op
from kprof.spaces.plans import Request, plans
from kprof.spaces.view import View

Extent = SupportsIndex | range | Sequence[SupportsIndex | range]
Op = Literal["sum", "product", "prod", "min", "max"]

_FOR = Job("for")
_MOST_SHORTCUTS = 256  # for one plan: a kernel's name can be new at each launch


def parallel_for(
    name: str, extent: Extent, body: Callable[..., Any], *args: Any, space: Space | None = None
) -> None:
    """Run `body(i, *args)` for each index, in any order.

    `extent` is a count, a range, or a tuple of up to three of those, for `body(i, j, k, *args)`.
    The default `space` is that of the views, else `Threads()`.
    """
    _launch(_FOR, name, extent, body, args, space)


def parallel_reduce(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    op: Op | tuple[Op, ...] = "sum",
    dtype: DTypeLike | tuple[DTypeLike | None, ...] | None = None,
    out: Any = None,
    space: Space | None = None,
) -> Any:
    """Combine what `body(i, *args)` returns, which may be a tuple, and return NumPy scalars.

    With `out`, store the result there instead, and do not wait for a device.
    """
    outputs = () if out is None else tuple(out) if isinstance(out, tuple | list) else (out,)
    job = ("reduce", op, dtype, len(outputs), False)
    return _launch(job, name, extent, body, outputs + args, space)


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
) -> Any:
    """Store in `out[i]` the sum of what `body` returns before `i`, or up to it if `inclusive`.

    Return the total. With `total`, store it there instead, and do not wait for a device.
    """
    outputs = (out,) if total is None else (out, total)
    job = ("scan", op, dtype, len(outputs), inclusive)
    return _launch(job, name, extent, body, outputs + args, space)


def _launch(
    job: tuple[Any, ...], name: str, extent: Any, body: Any, given: tuple[Any, ...], space: Any
) -> Any:
    """Every line here is paid at each launch. Whatever is unusual or wrong is left to `Request`."""
    bounds = (
        (0, extent, 1) if type(extent) is int and 0 <= extent < LIMIT else bounds_of(name, extent)
    )
    call = None
    try:
        for plan in plans[id(body.__code__)]:
            data = plan.read(body)
            if data is None:
                continue
            values, where = [], space
            for value in given + data:
                if type(value) is View:
                    if space is None and (chosen := value._chosen) is not where and chosen:
                        if where is not None and where.dev_id != chosen.dev_id:
                            raise LookupError
                        where = chosen
                    value = value._on_host
                values.append(value)
            dev_id = (where or DEFAULT).dev_id
            key = (name, job, dev_id, len(bounds), compute_fingerprint(tuple(values)))
            if call := plan.shortcuts.get(key):
                break
    except Exception:
        pass
    if call is None:
        return _launch_slowly(job, name, bounds, body, given, space)
    return call(*bounds, *values)


def _launch_slowly(
    job: tuple[Any, ...], name: str, bounds: Any, body: Any, given: tuple[Any, ...], space: Any
) -> Any:
    request = Request(_checked(Job(*job)), name, len(bounds) // 3, body, given, space)
    plan, space, values, call = request.prepare()
    if space._device is None and all(map(_has_exact_fingerprint, values)):
        try:
            key = (name, job, space.dev_id, len(bounds), compute_fingerprint(tuple(values)))
            if len(plan.shortcuts) >= _MOST_SHORTCUTS:
                plan.shortcuts.clear()
            plan.shortcuts[key] = call
        except (NotImplementedError, TypeError, ValueError):  # as for a typed list, or op=[...]
            pass
    return call(*bounds, *values)


def _has_exact_fingerprint(value: Any) -> bool:
    """numba gives every Python int the same fingerprint, but a very large one another type."""
    if isinstance(value, tuple):
        return all(map(_has_exact_fingerprint, value))
    return not isinstance(value, int) or value.bit_length() < 64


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


def _forget_shortcuts() -> None:
    for each in plans.values():
        for plan in each:
            plan.shortcuts.clear()


teams.after_fork(_forget_shortcuts)
