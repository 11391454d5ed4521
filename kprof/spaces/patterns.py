"""`parallel_for`, `parallel_reduce` and `parallel_scan`.

Each repeats the loop over the shortcuts, because a shared helper would add a measurable function
call to every launch. For the same reason, options travel as plain tuples with the fields of
`PatternOptions`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from numpy.typing import DTypeLike

from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.spaces.arguments import bounds_of
from kprof.spaces.base import Space
from kprof.spaces.cpu import teams
from kprof.spaces.errors import CompileError
from kprof.spaces.options import PatternOptions, checked, checked_extras
from kprof.spaces.plans import LaunchRequest
from kprof.spaces.shortcuts import MISS, add_shortcut, shortcuts_by_body
from kprof.spaces.work import Amount, DeclaredWork, declare_work

Extent = SupportsIndex | range | Sequence[SupportsIndex | range]
Op = Literal["sum", "product", "prod", "min", "max", "minloc", "maxloc"]
Schedule = Literal["static", "dynamic"]
Fastmath = bool | set[str] | frozenset[str]

# The default options. Shortcuts recognise these by identity, which is faster than comparing.
_FOR_OPTIONS = ("for",)
_SUM_OPTIONS = ("reduce", "sum", None, 0)


def parallel_for(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    space: Space | None = None,
    bytes: Amount = None,
    flops: Amount = None,
    schedule: Schedule = "static",
    chunk: SupportsIndex | None = None,
    fastmath: Fastmath = False,
    cache: bool = False,
) -> None:
    """Run `body(i, *args)` for each index, in any order.

    `extent` is a count, a range, or a tuple of up to three of those, for `body(i, j, k, *args)`.
    The default `space` is that of the views, or else `Threads()`. `bytes` and `flops` declare the
    work of this launch, from which the report computes rates.

    With `schedule="dynamic"`, each thread takes the next `chunk` iterations whenever it is free,
    which balances iterations of unequal cost. `fastmath` is numba's option. With `cache`, a host
    kernel is saved on disk, and later runs load it unless something in it has changed.
    """
    if bytes is not None or flops is not None:
        name = declare_work("for", name, bytes, flops)
    options: Any = _FOR_OPTIONS
    if schedule != "static" or chunk is not None or fastmath is not False or cache is not False:
        options = ("for", "", None, 0, False, *checked_extras(schedule, chunk, fastmath, cache))
    for shortcut in shortcuts_by_body.get(id(getattr(body, "__code__", None)), ()):
        if shortcut(options, name, extent, body, args, space) is not MISS:
            return
    _launch_without_shortcut(options, name, extent, body, args, space)


def parallel_reduce(
    name: str,
    extent: Extent,
    body: Callable[..., Any],
    *args: Any,
    op: Op | tuple[Op, ...] = "sum",
    dtype: DTypeLike | tuple[DTypeLike | None, ...] | None = None,
    out: Any = None,
    shape: SupportsIndex | Sequence[SupportsIndex] | None = None,
    space: Space | None = None,
    bytes: Amount = None,
    flops: Amount = None,
    schedule: Schedule = "static",
    chunk: SupportsIndex | None = None,
    fastmath: Fastmath = False,
    cache: bool = False,
) -> Any:
    """Combine the results of `body(i, *args)` with `op`, and return a NumPy scalar.

    If the body returns a tuple, so does this. "minloc" and "maxloc" give `(value, index)`, with the
    lowest index among ties.

    With `shape`, the result is an array, such as a histogram. The body is then called as
    `body(i, result, *args)`, and updates `result`, which is its thread's own copy.

    With `out`, store the result there instead, and do not wait for a device. The other arguments
    are as for `parallel_for`.
    """
    if bytes is not None or flops is not None:
        name = declare_work("reduce", name, bytes, flops)
    options: Any = _SUM_OPTIONS
    if op is not _SUM_OPTIONS[1] or dtype is not None:
        options = ("reduce", op, dtype, 0)
    if out is not None:
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        options = ("reduce", op, dtype, len(outputs))
        args = outputs + args
    is_default = schedule == "static" and chunk is None and fastmath is False and cache is False
    if not is_default or shape is not None:
        options = (*options, False, *checked_extras(schedule, chunk, fastmath, cache, shape))
    for shortcut in shortcuts_by_body.get(id(getattr(body, "__code__", None)), ()):
        if (result := shortcut(options, name, extent, body, args, space)) is not MISS:
            return result
    return _launch_without_shortcut(options, name, extent, body, args, space)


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
    schedule: Schedule = "static",
    chunk: SupportsIndex | None = None,
    fastmath: Fastmath = False,
    cache: bool = False,
) -> Any:
    """Store in `out[i]` the sum, or other `op`, of the body's results for the indices before `i`.

    If `inclusive`, the result for `i` is included too. Return the total. With `total`, store it
    there instead, and do not wait for a device. The other arguments are as for `parallel_for`.
    """
    if bytes is not None or flops is not None:
        name = declare_work("scan", name, bytes, flops)
    args = (out, *args) if total is None else (out, total, *args)
    options: Any = ("scan", op, dtype, 1 if total is None else 2, inclusive)
    if schedule != "static" or chunk is not None or fastmath is not False or cache is not False:
        options += checked_extras(schedule, chunk, fastmath, cache)
    for shortcut in shortcuts_by_body.get(id(getattr(body, "__code__", None)), ()):
        if (result := shortcut(options, name, extent, body, args, space)) is not MISS:
            return result
    return _launch_without_shortcut(options, name, extent, body, args, space)


def _launch_without_shortcut(
    options: Any,
    work: str | DeclaredWork,
    extent: Any,
    body: Any,
    passed: tuple[Any, ...],
    space: Any,
) -> Any:
    """Check a launch, compile its kernel if necessary, add a shortcut for it, and run it.

    `work` is the kernel's name, or its name and declared work. `passed` are the outputs, then the
    body's arguments.
    """
    if isinstance(work, DeclaredWork):
        name = work.name
    else:
        name = checked_name(f"parallel_{options[0]}", work)
    bounds = bounds_of(name, extent)
    request = LaunchRequest(checked(PatternOptions(*options)), name, bounds, body, passed, space)
    try:
        launch = request.prepare()
    except CompileError as error:
        raise error.with_traceback(None)  # noqa: B904  (kprof's frames are of no use)
    bind = functools.partial(launch.kernel.bound, launch.space, request.site, request.options)
    scalar = launch.kernel.scalar
    # A shortcut remembers the options, so they must not be lists, which could change later.
    immutable = not any(isinstance(option, list) for option in options)
    is_plain_function = getattr(body, "__code__", None) is request.code
    if immutable and is_plain_function and launch.space._device is None:
        reader = launch.plan.captures.reader_source
        add_shortcut(request.code, options, extent, launch.unconverted, space, reader, bind, scalar)
    result = bind(work)(*bounds, *launch.values)
    return scalar(result) if scalar else result


teams.reset_after_fork(shortcuts_by_body.clear)
if not TYPE_CHECKING:
    # The C engine tries the shortcuts itself for the simplest calls, which saves a Python frame.
    parallel_for = engine.pattern_shortcut(parallel_for, shortcuts_by_body, _FOR_OPTIONS, MISS)
    parallel_reduce = engine.pattern_shortcut(
        parallel_reduce, shortcuts_by_body, _SUM_OPTIONS, MISS
    )
