"""Putting a span round anything that a decorator can stand above, keeping its behaviour."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from kprof.core.annotations import Annotation, device_wrappers
from kprof.core.backend import engine
from kprof.core.naming import default_name, source_of
from kprof.core.proxy import DispatcherProxy, Proxy, is_dispatcher

# Python makes these class or static methods by itself, but only if they are true functions.
_IMPLICIT = ("__new__", "__init_subclass__", "__class_getitem__")


def wrap(annotation: Annotation, target: Any) -> Any:
    """Return `target` with a span, shaped like `annotation`, round each of its calls."""
    if isinstance(target, classmethod | staticmethod):
        return type(target)(wrap(annotation, target.__func__))
    if isinstance(target, property):
        for accessor, replace in (("fget", "getter"), ("fset", "setter"), ("fdel", "deleter")):
            if (function := getattr(target, accessor)) is not None:
                target = getattr(target, replace)(wrap(annotation, function))
        return target
    if isinstance(target, functools.cached_property | functools.singledispatchmethod):
        return type(target)(wrap(annotation, target.func))
    if isinstance(target, functools.partialmethod):
        return type(target)(wrap(annotation, target.func), *target.args, **target.keywords)
    if isinstance(target, type):
        raise TypeError(f"kprof cannot annotate the class {target.__name__}; annotate its methods")
    if not callable(target):
        raise TypeError(f"kprof can annotate a function or a property, not {target!r}")

    span = annotation._for_function(
        default_name(target), *source_of(target), id(target), _is_parallel(target)
    )
    if inspect.isgeneratorfunction(target):
        return functools.wraps(target)(_generator(span, target))
    if inspect.iscoroutinefunction(target):
        return functools.wraps(target)(_coroutine(span, target))
    if inspect.isasyncgenfunction(target):
        return functools.wraps(target)(_async_generator(span, target))
    if inspect.isfunction(target):
        wrapper = functools.wraps(target)(_function(span, target))
        return wrapper if target.__name__ in _IMPLICIT else engine.traced(target, span, wrapper)
    for wrap_for_device in device_wrappers:
        if (wrapped := wrap_for_device(span, target)) is not None:
            return wrapped
    if is_dispatcher(target):
        return engine.traced(target, span, DispatcherProxy(span, target))
    return Proxy(span, target)


def _is_parallel(target: Any) -> bool:
    return is_dispatcher(target) and bool(target.targetoptions.get("parallel"))


def annotated_parts(value: Any) -> tuple[Annotation, Any] | None:
    """Return the span and what is under it, if `value` puts one span round each call."""
    if type(value) not in (Proxy, DispatcherProxy, types.FunctionType, engine.traced):
        return None
    if "_kprof_span" in vars(value):
        return value._kprof_span, value.__wrapped__
    if value.__code__ in _function.__code__.co_consts:
        cells = inspect.getclosurevars(value).nonlocals
        return cells["span"], cells["function"]
    return None


def _function(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with span:
            return function(*args, **kwargs)

    return annotated


def _coroutine(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    async def annotated(*args: Any, **kwargs: Any) -> Any:
        with span:
            return await function(*args, **kwargs)

    return annotated


def _generator(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    def annotated(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume: Callable[[Any], Any] = generator.send
        given: list[Any] = [None]
        while True:
            try:
                with span:
                    items = [resume(given.pop())]
            except StopIteration as stop:
                return stop.value
            try:  # the lists are emptied as they are used, so that no large array is kept alive
                resume, given = generator.send, [(yield items.pop())]
            except BaseException as error:  # `close()` arrives here too
                resume, given = generator.throw, [error]

    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    return types.coroutine(annotated) if flags & inspect.CO_ITERABLE_COROUTINE else annotated


def _async_generator(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    async def annotated(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        step = _first_step(generator)
        while True:
            try:
                with span:
                    items = [await step]
            except StopAsyncIteration:
                return
            try:
                sent = yield items.pop()
            except BaseException as error:  # `aclose()` arrives here too
                step = generator.athrow(error)
            else:
                step = generator.asend(sent)

    return annotated


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Start a generator unseen by the event loop, which must close only its wrapper."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
