"""Putting a span round anything that a decorator can stand above, keeping its behaviour."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any

from kprof.core.backend import engine
from kprof.core.naming import default_name, source_of

if TYPE_CHECKING:
    from kprof.core.annotations import Annotation

# Python makes these class or static methods by itself, but only if they are true functions.
_IMPLICIT = ("__new__", "__init_subclass__", "__class_getitem__")


def wrap(annotation: "Annotation", target: Any) -> Any:
    """Return `target` with a span, shaped like `annotation`, round each of its calls."""
    if isinstance(target, classmethod | staticmethod):
        return type(target)(wrap(annotation, target.__func__))
    if isinstance(target, property):
        for accessor, replace in (("fget", "getter"), ("fset", "setter"), ("fdel", "deleter")):
            if (function := getattr(target, accessor)) is not None:
                target = getattr(target, replace)(wrap(annotation, function))
        return target
    if isinstance(target, functools.cached_property):
        return type(target)(wrap(annotation, target.func))
    if isinstance(target, type):
        raise TypeError(f"kprof cannot annotate the class {target.__name__}; annotate its methods")
    if not callable(target):
        raise TypeError(f"kprof can annotate a function or a property, not {target!r}")

    span = annotation._for_function(default_name(target), *source_of(target), id(target))
    if inspect.isgeneratorfunction(target):
        return functools.wraps(target)(_generator(span, target))
    if inspect.iscoroutinefunction(target):
        return functools.wraps(target)(_coroutine(span, target))
    if inspect.isasyncgenfunction(target):
        return functools.wraps(target)(_async_generator(span, target))
    if inspect.isfunction(target):
        wrapper = functools.wraps(target)(_function(span, target))
        return wrapper if target.__name__ in _IMPLICIT else engine.traced(target, span, wrapper)
    proxy = _Proxy(span, target)
    return engine.traced(target, span, proxy) if hasattr(type(target), "__get__") else proxy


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
        return (yield from _Resumptions(span, function(*args, **kwargs)))

    flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
    return types.coroutine(annotated) if flags & inspect.CO_ITERABLE_COROUTINE else annotated


class _Resumptions(Generator[Any, Any, Any]):
    """A generator, with a span round each resumption. `yield from` does the rest."""

    def __init__(self, span: engine.Span, generator: Generator[Any, Any, Any]) -> None:
        self._span, self._generator = span, generator

    def send(self, value: Any) -> Any:
        with self._span:
            return self._generator.send(value)

    def throw(self, *error: Any) -> Any:
        with self._span:
            return self._generator.throw(*error)

    def close(self) -> None:
        with self._span:
            self._generator.close()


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
                sent = yield items.pop()  # keeps no reference to what may be a large array
            except GeneratorExit:
                with span:
                    await generator.aclose()
                raise
            except BaseException as error:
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


class _Proxy:
    """An annotated object that is callable but no function, such as a numba dispatcher."""

    def __init__(self, span: "Annotation", target: Any) -> None:
        self._kprof_span, self.__wrapped__ = span, target
        self.__doc__ = target.__doc__
        self.__module__ = getattr(target, "__module__", None) or __name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._kprof_span:
            return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str | tuple[Any, ...]:
        reduced = self.__wrapped__.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced  # pickled by name, and that name now means this object
        return wrap, (self._kprof_span, self.__wrapped__)
