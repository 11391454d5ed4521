"""Timing the calls of decorated functions and hooked methods.

The C engine replaces some Python functions with faster equivalents. Here, `traced`,
`annotation_shortcut` and `pattern_shortcut` return the Python function unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

from kprof.core.pyengine import state, tracks
from kprof.core.pyengine.spans import Span, close_span, open_hooked_call, owners
from kprof.tracefile import layout as fmt


def traced(target: Callable[..., Any], span: Span, wrapper: Any, /) -> Any:
    """Return the fastest equivalent of `wrapper`, which calls `target` inside `span`."""
    return wrapper


def set_result_check(check: Callable[[Any, Any], None], /) -> None:
    """Have `traced` functions pass their span and their result to `check`, before the span ends.

    Only the first call has an effect. Python wrappers call `Annotation._check_result` themselves.
    """


def annotation_shortcut(function: Callable[..., Span], model: Span, /) -> Any:
    """Return the fastest equivalent of `function`, which is `region` or `kernel`.

    Called with only a name, `function` must return a span like `model` with that name.
    """
    return function


def pattern_shortcut(function: Any, cache: dict[int, Any], options: object, miss: object, /) -> Any:
    """Return the fastest equivalent of `function`, which is `parallel_for` or `parallel_reduce`.

    `cache` maps the id of a body's code to its shortcuts. They are called in turn, with `options`
    and the launch's arguments, until one returns something other than the sentinel `miss`.
    """
    return function


def have_forms(forms: tuple[tuple[Any, ...], ...] | None, /, *values: Any) -> bool:
    """Whether each value matches its form: (type,), or for an array (type, dtype, ndim, flags)."""
    return forms is not None and all(
        type(value) is value_type
        and (
            not array_form
            or (value.dtype is array_form[0] and [value.ndim, value.flags.num] == array_form[1:])
        )
        for value, (value_type, *array_form) in zip(values, forms, strict=True)
    )


def hook(
    method: Callable[..., Any],
    spans: dict[int, Span | None],
    find_span: Callable[..., Span | None],
    /,
) -> Any:
    """Return a wrapper for `method` that times each call.

    The span is `spans[id(self)]` or, for an instance that is not in `spans`, the result of
    `find_span(self, *args)`. If it is None, the call is not timed.
    """

    @functools.wraps(method)
    def hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        span = None
        if state.recording or state.listening:
            # Another thread may add or remove the entry at any moment, so it is read only once.
            known = spans.get(id(self), False)
            span = find_span(self, *args) if isinstance(known, bool) else known
        if span is None or _needs_no_span(span):
            return method(self, *args, **kwargs)
        owner = next(owners)
        open_hooked_call(span, owner)
        try:
            return method(self, *args, **kwargs)
        finally:
            close_span(owner, 0)

    return hooked


def _needs_no_span(span: Span) -> bool:
    """Whether an annotation is timing the span's callable, or numba's compiler is calling it."""
    frames = tracks.current().frames
    if not frames:
        return False
    return frames[-1].callable_id == span._subject != 0 or frames[-1].category == fmt.COMPILE


def numbered_entry_point(entry_point: Any, dispatcher_id: int, number: int, /) -> Any:
    """Return a stand-in for the entry point of one signature of a numba function, or None.

    The stand-in has `number` written into the end of the span that times the call. numba accepts
    only a C function here, so only the C engine can make one.
    """


def intercept(function: object, span: Span, /) -> None:
    """Time a NumPy ufunc's calls, without replacing the ufunc. Only the C engine can do this."""


def end_intercepts() -> None:
    """Undo every `intercept`."""
