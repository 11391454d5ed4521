"""Applying an annotation as a decorator, without changing how the decorated object behaves."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from kprof.core.annotations import Annotation, device_wrappers
from kprof.core.backend import engine
from kprof.core.naming import default_name, source_location
from kprof.core.proxy import DispatcherProxy, Proxy, is_dispatcher

# Python turns these into class or static methods automatically, but only if they are real
# functions, so they must not get the C engine's wrapper.
_IMPLICIT_METHODS = ("__new__", "__init_subclass__", "__class_getitem__")


def wrap(annotation: Annotation, target: Any) -> Any:
    """Return a wrapper for `target` that runs each call inside a span copied from `annotation`.

    `target` is a function of any kind, a descriptor such as a property, or any other callable.
    """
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
        default_name(target), *source_location(target), id(target), _is_parallel(target)
    )
    if inspect.isgeneratorfunction(target):
        return functools.wraps(target)(_wrap_generator(span, target))
    if inspect.iscoroutinefunction(target):
        return functools.wraps(target)(_wrap_coroutine(span, target))
    if inspect.isasyncgenfunction(target):
        return functools.wraps(target)(_wrap_async_generator(span, target))
    if inspect.isfunction(target):
        wrapper = functools.wraps(target)(_wrap_function(span, target))
        if target.__name__ in _IMPLICIT_METHODS:
            return wrapper
        return engine.traced(target, span, wrapper)
    for wrap_for_device in device_wrappers:
        if (wrapped := wrap_for_device(span, target)) is not None:
            return wrapped
    if is_dispatcher(target):
        return engine.traced(target, span, DispatcherProxy(span, target))
    return Proxy(span, target)


def _is_parallel(target: Any) -> bool:
    """Whether `target` is a numba function with `parallel=True`."""
    return is_dispatcher(target) and bool(target.targetoptions.get("parallel"))


def annotated_parts(value: Any) -> tuple[Annotation, Any] | None:
    """Return the span and the wrapped callable if `value` is an annotated function or proxy.

    Return None for anything else, including annotated generators and coroutines.
    """
    if type(value) not in (Proxy, DispatcherProxy, types.FunctionType, engine.traced):
        return None
    if "_kprof_span" in vars(value):
        return value._kprof_span, value.__wrapped__
    if value.__code__ in _wrap_function.__code__.co_consts:  # it is that function's `annotated`
        cells = inspect.getclosurevars(value).nonlocals
        return cells["span"], cells["function"]
    return None


def _wrap_function(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with span:
            return function(*args, **kwargs)

    return annotated


def _wrap_coroutine(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a coroutine function. The span covers the whole coroutine, including its awaits."""

    async def annotated(*args: Any, **kwargs: Any) -> Any:
        with span:
            return await function(*args, **kwargs)

    return annotated


def _wrap_generator(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a generator function. Each resumption is a span, so the consumer's time is left out."""

    def annotated(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume: Callable[[Any], Any] = generator.send
        inputs: list[Any] = [None]
        while True:
            try:
                with span:
                    items = [resume(inputs.pop())]
            except StopIteration as stop:
                return stop.value
            # Values pass through lists that are emptied at once, so that this frame does not keep
            # a large array alive while it is suspended.
            try:
                inputs = [(yield items.pop())]
                resume = generator.send
            except BaseException as error:  # including the GeneratorExit from `close()`
                inputs = [error]
                resume = generator.throw

    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    return types.coroutine(annotated) if flags & inspect.CO_ITERABLE_COROUTINE else annotated


def _wrap_async_generator(span: engine.Span, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an async generator function. Each step is a span."""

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
            except BaseException as error:  # including the GeneratorExit from `aclose()`
                step = generator.athrow(error)
            else:
                step = generator.asend(sent)

    return annotated


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Return an async generator's first step, without registering it with the event loop.

    The loop must close only the wrapper, which closes this generator in turn. Pickled wrappers
    refer to this function by name.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
