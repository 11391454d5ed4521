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
    proxy = _Proxy(span, target)
    return engine.traced(target, span, proxy) if hasattr(type(target), "__numba__") else proxy


def _is_parallel(target: Any) -> bool:
    return hasattr(type(target), "__numba__") and bool(target.targetoptions.get("parallel"))


def annotated_parts(value: Any) -> tuple["Annotation", Any] | None:
    """Return the span and the object under it, if `value` is an annotated callable object."""
    return (value._kprof_span, value.__wrapped__) if isinstance(value, _Proxy) else None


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


class _Proxy:
    """An annotated object that is callable but no function, such as a numba dispatcher."""

    def __init__(self, span: "Annotation", target: Any) -> None:
        module = getattr(target, "__module__", None) or __name__
        vars(self).update(
            _kprof_span=span, __wrapped__=target, __doc__=target.__doc__, __module__=module
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._kprof_span:
            return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        target = self.__wrapped__
        if not hasattr(type(target), "__get__"):
            return self
        bound = type(target).__get__(target, instance, owner)
        if bound is target:
            return self
        return _Proxy(self._kprof_span, bound) if callable(bound) else bound

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """What compiled code gets when it is handed this object: a function that calls it."""
        if not hasattr(type(self.__wrapped__), "__numba__"):
            raise AttributeError("_numba_type_")

        def call(*args: Any) -> Any:
            return self(*args)

        call.__module__ = "numba"  # so that its compilation is not taken for the user's
        vars(self)["_kprof_caller"] = caller = sys.modules["numba"].njit(call)
        return caller._numba_type_

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str | tuple[Any, ...]:
        reduced = self.__wrapped__.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced  # pickled by name, and that name now means this object
        return wrap, (self._kprof_span, self.__wrapped__)
