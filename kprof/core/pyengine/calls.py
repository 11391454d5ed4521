"""Timing calls: decorated functions and hooked methods."""

import functools
from collections.abc import Callable
from typing import Any

from kprof.core.pyengine import state, tracks
from kprof.core.pyengine.spans import Span, close_span, open_call, owners
from kprof.tracefile import layout as fmt


def traced(target: Callable[..., Any], span: Span, wrapper: Any, /) -> Any:
    """Return the fastest stand-in for `wrapper`, which calls `target` inside `span`."""
    return wrapper


def shortcut(function: Callable[..., Span], model: Span, /) -> Any:
    """Return the fastest stand-in for `function`, which given only a name copies `model`."""
    return function


def pattern(function: Any, known: dict[int, Any], job: object, miss: object, /) -> Any:
    """Return the fastest stand-in for `function`, which first tries the shortcuts for its body."""
    return function


def have_forms(forms: tuple[tuple[Any, ...], ...] | None, /, *values: Any) -> bool:
    """Whether each value has its form: a type, and for an array its dtype, ndim and flags."""
    return forms is not None and all(
        type(value) is kind
        and (not rest or (value.dtype is rest[0] and [value.ndim, value.flags.num] == rest[1:]))
        for value, (kind, *rest) in zip(values, forms, strict=True)
    )


def hook(
    method: Callable[..., Any], spans: dict[int, Span | None], find: Callable[..., Span | None], /
) -> Any:
    """Return a method that times each call with `spans[id(self)]`, or else `find(self, *args)`."""

    @functools.wraps(method)
    def hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        span = None
        if state.recording or state.listening:
            span = spans[id(self)] if id(self) in spans else find(self, *args)
        if span is None or _is_covered(self):
            return method(self, *args, **kwargs)
        owner = next(owners)
        open_call(span, owner)
        try:
            return method(self, *args, **kwargs)
        finally:
            close_span(owner, 0)

    return hooked


def _is_covered(subject: object) -> bool:
    """Whether an annotation already times this call, or the compiler made it."""
    frames = tracks.current().frames
    return bool(frames) and (
        frames[-1].subject == id(subject) or frames[-1].category == fmt.COMPILE
    )


def intercept(function: object, span: Span, /) -> None:
    """Time a NumPy ufunc in place. Only C can, so on this engine its calls go unseen."""


def end_intercepts() -> None:
    """Undo every `intercept`."""
