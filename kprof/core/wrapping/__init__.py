"""Applying an annotation as a decorator, without changing how the decorated object behaves.

`wrap` picks the stand-in that changes the least, and the modules of this package build it. The
proxies for numba's dispatchers are in kprof/core/proxy.py, since numba's caches name that module.
"""

import copyreg
import functools
import inspect
import sys
import types
from typing import Any

from kprof.core.annotations import Annotation, library_wrappers
from kprof.core.backend import engine
from kprof.core.proxy import DispatcherProxy, GeneratorProxy, Proxy, is_dispatcher
from kprof.core.wrapping import deferred, descriptors, function_wrappers
from kprof.core.wrapping.object_proxy import ObjectProxy, is_importable, proxy_for, reduce_annotated

# Python turns these into class or static methods automatically, but only if they are real
# functions, so they must not get the C engine's wrapper.
_IMPLICIT_METHODS = ("__new__", "__init_subclass__", "__class_getitem__")
_first_step = function_wrappers.first_step  # wrappers that earlier releases pickled use this name


def wrap(annotation: Annotation, target: Any) -> Any:
    """Return a stand-in for `target` that does its work inside spans copied from `annotation`.

    `target` is a function of any kind, a descriptor such as a property, or any other callable.
    """
    if not (callable(target) or _is_descriptor(target)):
        raise TypeError(f"kprof can annotate a function or a property, not {target!r}")
    if isinstance(target, descriptors.BUILT_IN) or not callable(target):
        copy = descriptors.copy_with_timed_functions(target, functools.partial(wrap, annotation))
        if copy is not None:
            return copy
    span = annotation._for_function(target, _is_parallel(target))
    if inspect.isfunction(target):
        return wrap_function(span, target)
    for wrap_for_library in library_wrappers:
        if (wrapped := wrap_for_library(span, target)) is not None:
            return wrapped
    if isinstance(target, type):
        return _wrap_class(annotation, target)
    if is_dispatcher(target):
        if inspect.isgeneratorfunction(target.py_func):
            return GeneratorProxy(span, target)
        return engine.traced(target, span, DispatcherProxy(span, target))
    return wrap_object(span, target)


def wrap_object(span: Annotation, target: Any) -> Any:
    """Return a proxy that times a callable object, or a descriptor, with `span`."""
    return proxy_for(span, target, _timed_call(span, target) if callable(target) else None)


def annotated_parts(value: Any) -> tuple[Annotation, Any] | None:
    """Return the span and the wrapped callable if `value` is an annotated function or proxy.

    Return None for anything else, including annotated generators and coroutines.
    """
    cls = type(value)
    if not (issubclass(cls, ObjectProxy) or cls in _WRAPPER_TYPES):
        return None
    if not inspect.isfunction(value):
        return value._kprof_span, value.__wrapped__
    code = value.__code__
    is_plain = function_wrappers.template_for(code) is function_wrappers.FUNCTION
    if is_plain and function_wrappers.is_wrapper_code(code):
        return function_wrappers.span_and_function(value)
    return None


_WRAPPER_TYPES = (Proxy, DispatcherProxy, GeneratorProxy, types.FunctionType, engine.traced)


def _is_descriptor(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in ("__get__", "__set__", "__delete__"))


def _is_parallel(target: Any) -> bool:
    """Whether `target` is a numba function with `parallel=True`."""
    return is_dispatcher(target) and bool(target.targetoptions.get("parallel"))


def wrap_function(span: Annotation, target: types.FunctionType) -> Any:
    """Return a wrapper that times a Python function of any kind with `span`."""
    template = function_wrappers.template_for(target.__code__)
    if template is not function_wrappers.FUNCTION:
        wrapper = function_wrappers.wrap_function(template, span, target)
    elif deferred.may_defer(target):
        template = function_wrappers.DELEGATING
        wrapper = function_wrappers.wrap_function(template, span, target, deferred.call)
    else:
        wrapper = function_wrappers.wrap_function(template, span, target)
        if target.__name__ not in _IMPLICIT_METHODS:
            wrapper = engine.traced(target, span, wrapper)
    # Pickle saves a real function by its name. After `timed = region(module.function)`, that name
    # still leads to the bare function, so the wrapper needs a proxy that pickles in another way.
    if type(wrapper) is types.FunctionType and is_importable(target):
        is_implicit = target.__name__ in _IMPLICIT_METHODS
        return wrapper if is_implicit else proxy_for(span, target, wrapper, shown=wrapper)
    return wrapper


def _timed_call(span: Annotation, target: Any) -> Any:
    """Return a function that calls `target`, which is not a function itself, inside `span`."""
    function = target
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    code = function.__code__ if inspect.isfunction(function) else None
    if code and function_wrappers.template_for(code) is not function_wrappers.FUNCTION:
        return functools.partial(deferred.create, span, target)
    if deferred.may_defer(target):
        return functools.partial(deferred.call, span, target)
    wrapper = function_wrappers.wrap_callable(function_wrappers.FUNCTION, span, target)
    return engine.traced(target, span, wrapper)


def _wrap_class(annotation: Annotation, cls: type) -> type:
    """Time the construction of a class's instances.

    No other object can stand in for a class, so this changes the class itself. That would reach
    every other user of a library's class, so those are refused.
    """
    module = sys.modules.get(cls.__module__)
    folders = (getattr(module, "__file__", None) or "").split("/")
    is_library = cls.__module__.partition(".")[0] in sys.stdlib_module_names or any(
        name in folders for name in ("site-packages", "dist-packages")
    )
    for name in () if is_library else ("__init__", "__new__"):
        if isinstance(constructor := vars(cls).get(name), types.FunctionType | staticmethod):
            setattr(cls, name, wrap(annotation, constructor))
            return cls
    reason = "belongs to a library" if is_library else "defines no __init__ to time"
    raise TypeError(
        f"kprof cannot annotate the class {cls.__name__}, which {reason}; annotate its methods, "
        'or call it inside `with kprof.region("name"):`'
    )


def _reduce_traced(function: Any) -> str | tuple[Any, ...]:
    """Tell pickle how to save one of the C engine's wrappers."""
    if inspect.isfunction(function) and (parts := annotated_parts(function)):
        return reduce_annotated(function, *parts)
    reduced: str | tuple[Any, ...] = function.__reduce__()
    return reduced


if isinstance(engine.traced, type):  # the Python engine has no such class
    copyreg.pickle(engine.traced, _reduce_traced)
