"""Annotating a descriptor, such as a property, by copying it with its functions replaced.

The copy has the same class and state. So it binds, caches and answers `isinstance` as the original
does, and the original is left as it was.
"""

import functools
import gc
import types
from collections.abc import Callable
from typing import Any

Wrap = Callable[[Any], Any]
BUILT_IN = (classmethod, staticmethod, property)


def copy_with_timed_functions(descriptor: Any, wrap: Wrap) -> Any:
    """Return a copy of `descriptor` in which `wrap` has replaced each function.

    Return None if it holds no function, or cannot be copied.
    """
    cls = type(descriptor)
    attributes, slots = _state_of(descriptor)
    functions = {
        name: value
        for name, value in (attributes | slots).items()
        if name != "__wrapped__"
        and (isinstance(value, (types.FunctionType, *BUILT_IN)) or (name == "func" and value))
    }
    copy: Any
    if isinstance(descriptor, property):
        copy = property.__new__(cls)
        accessors = (descriptor.fget, descriptor.fset, descriptor.fdel)
        getter, setter, deleter = (None if f is None else wrap(f) for f in accessors)
        has_own_doc = descriptor.__doc__ is not getattr(descriptor.fget, "__doc__", None)
        property.__init__(
            copy, getter, setter, deleter, descriptor.__doc__ if has_own_doc else None
        )
    elif isinstance(descriptor, classmethod | staticmethod):
        base: Any = classmethod if isinstance(descriptor, classmethod) else staticmethod
        timed = wrap(descriptor.__func__)
        copy = base.__new__(cls, timed)  # from Python 3.15, this is what takes the function
        base.__init__(copy, timed)
    elif functions and not _refers_to(descriptor, [*attributes.values(), *slots.values()]):
        try:
            copy = object.__new__(cls)
        except TypeError:  # it has a base class in C
            return None
    else:
        return None

    replaced = {name: wrap(function) for name, function in functions.items()}
    if isinstance(descriptor, functools.singledispatchmethod):
        replaced["dispatcher"] = _TimedDispatcher(descriptor.dispatcher, wrap)
        attributes.pop("_method_cache", None)  # some Pythons cache bound methods; make a new cache
        functools.singledispatchmethod.__init__(copy, descriptor.func)
    for name, value in attributes.items():
        vars(copy)[name] = replaced.get(name, value)
    for name, value in slots.items():
        object.__setattr__(copy, name, replaced.get(name, value))
    return copy


def _state_of(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return copies of an object's `__dict__` and of its slots."""
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return dict(attributes or {}), dict(slots or {})


def _refers_to(descriptor: Any, values: list[Any]) -> bool:
    """Whether any of a descriptor's `values` leads back to it, as a bound method or closure can.

    A copy would then share its work with the original, but not its state.
    """
    cells = [cell for value in values for cell in getattr(value, "__closure__", None) or ()]
    return any(referent is descriptor for referent in gc.get_referents(values, *values, *cells))


class _TimedDispatcher:
    """Stands in for a `singledispatchmethod`'s dispatcher, and times the chosen method."""

    def __init__(self, dispatcher: Any, wrap: Wrap) -> None:
        self.__wrapped__, self._wrap = dispatcher, wrap
        self._timed: dict[int, tuple[Any, Any]] = {}  # by the method's id: it, and its wrapper

    def dispatch(self, cls: type) -> Any:
        method = self.__wrapped__.dispatch(cls)
        if id(method) not in self._timed:
            self._timed[id(method)] = (method, self._wrap(method))
        return self._timed[id(method)][1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _TimedDispatcher, (self.__wrapped__, self._wrap)
