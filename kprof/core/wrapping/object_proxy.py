"""Proxies for annotated objects that cannot be replaced by a function or by a copy.

These are callable instances, partials, bound methods and built-in functions, and descriptors that
hold no function. A proxy reports the object's class as its own, and has the same special methods.
"""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from kprof.core.annotations import Annotation
from kprof.core.wrapping.function_wrappers import AWAITING, wrap_function

_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and xor or"
_OTHERS = (
    "repr str bytes format hash bool dir eq ne lt le gt ge neg pos abs invert divmod rdivmod "
    "int float complex index round trunc floor ceil fspath len length_hint getitem setitem delitem "
    "contains iter next reversed enter exit await aiter anext aenter aexit set_name "
    "array array_ufunc array_function"
)
# Python and NumPy look these up on an object's class, so `__getattr__` cannot forward them.
_SPECIAL_METHODS = (
    *(f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHERS.split()),
)


class ObjectProxy:
    """Forwards everything to the annotated object. `proxy_for` picks a subclass that times it."""

    __slots__ = ("__wrapped__", "_kprof_call", "_kprof_shown", "_kprof_span")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kprof_shown.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_kprof_shown"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._kprof_shown, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._kprof_shown, name)

    def __reduce_ex__(self, protocol: object) -> str | tuple[Any, ...]:
        return reduce_annotated(self, self._kprof_span, self.__wrapped__)

    def __copy__(self) -> Any:
        return self._kprof_annotate(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = copy.deepcopy(self.__wrapped__, memo)
        # If the object refers to its proxy, then copying it has copied the proxy too.
        return memo[id(self)] if id(self) in memo else self._kprof_annotate(copied)

    def _kprof_annotate(self, value: Any) -> Any:
        """Return `value` with this proxy's annotation."""
        return self if value is self.__wrapped__ else self._kprof_span(value)


def proxy_for(span: Annotation, target: Any, call: Any = None, shown: Any = None) -> Any:
    """Return a proxy for `target`.

    `call` calls it inside `span`, and is None if it is not callable. The proxy's attributes are
    those of `shown`, which by default is `target`.
    """
    shown = target if shown is None else shown
    cls: Any = type(shown)
    proxy = object.__new__(_proxy_class(cls))
    object.__setattr__(proxy, "__wrapped__", target)
    object.__setattr__(proxy, "_kprof_call", call)
    object.__setattr__(proxy, "_kprof_shown", shown)
    object.__setattr__(proxy, "_kprof_span", span)
    return proxy


def is_importable(value: Any) -> bool:
    """Whether `value` is what its own module and qualified name lead to, as pickle requires."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in str(getattr(value, "__qualname__", "")).split("."):
        found = getattr(found, name, None)
    return found is value


def reduce_annotated(annotated: Any, span: Annotation, target: Any) -> str | tuple[Any, ...]:
    """Tell pickle to save an annotated object by its name, or else to annotate `target` again."""
    return annotated.__qualname__ if is_importable(annotated) else (span, (target,))


@functools.lru_cache(maxsize=1024)
def _proxy_class(cls: type) -> type[ObjectProxy]:
    """Return the proxy class for instances of `cls`."""
    defined = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    members: dict[str, Any] = {
        name: _forwarding(name) if defined[name] is not None else None  # as `__hash__` can be
        for name in _SPECIAL_METHODS
        if name in defined
    }
    methods: dict[str, Any]
    if "__call__" in defined:
        methods = {"__call__": _call_method(defined["__call__"]), "__get__": bind}
        methods |= {name: _forwarding(name) for name in ("__set__", "__delete__")}
    else:
        methods = {"__get__": timed_get, "__set__": timed_set, "__delete__": timed_delete}
    members |= {name: method for name, method in methods.items() if name in defined}
    members["__module__"] = _ModuleName(__name__)
    members["__doc__"] = property(lambda self: self._kprof_shown.__doc__)
    members["__slots__"] = ("__weakref__",) if cls.__weakrefoffset__ else ()
    return type(cls.__name__, (ObjectProxy,), members)


class _ModuleName(str):
    """A proxy class's `__module__`, which must be a str. Instances give their objects' modules."""

    def __get__(self, proxy: ObjectProxy | None, owner: type | None = None) -> Any:
        return self if proxy is None else proxy._kprof_shown.__module__


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: ObjectProxy, /, *args: Any, **kwargs: Any) -> Any:
        shown = self._kprof_shown
        operands = (shown if operand is self else operand for operand in args)
        result = getattr(type(shown), name)(shown, *operands, **kwargs)
        return self if result is shown else result

    return method


def _call_method(original: Any) -> Callable[..., Any]:
    """Return a proxy's `__call__`. To `inspect`, it looks like the `original` of the object."""

    def call(self, /, *args, **kwargs):  # type: ignore[no-untyped-def]
        return self._kprof_call(*args, **kwargs)

    if not inspect.isfunction(original):
        return call
    method: Any = call
    if original.__code__.co_flags & inspect.CO_COROUTINE:  # frameworks ask this of `__call__`
        method = wrap_function(AWAITING, None, original, call)
    method.__signature__ = inspect.signature(original)
    return functools.update_wrapper(method, original)


def bind(self: Any, instance: object, owner: type | None = None) -> Any:
    """The `__get__` of a callable: what it returns is timed when that is called."""
    target = self.__wrapped__
    bound = type(target).__get__(target, instance, owner)
    if type(bound) is types.MethodType and bound.__func__ is target:
        return types.MethodType(self, bound.__self__)
    return self._kprof_annotate(bound) if callable(bound) else bound


def timed_get(self: ObjectProxy, instance: object, owner: type | None = None) -> Any:
    """The `__get__` of a descriptor that is not callable: the access itself is timed."""
    target = self.__wrapped__
    if instance is None:
        value = type(target).__get__(target, None, owner)
        return self if value is target else value
    with self._kprof_span:
        return type(target).__get__(target, instance, owner)


def timed_set(self: ObjectProxy, instance: object, value: object) -> None:
    with self._kprof_span:
        type(self.__wrapped__).__set__(self.__wrapped__, instance, value)


def timed_delete(self: ObjectProxy, instance: object) -> None:
    with self._kprof_span:
        type(self.__wrapped__).__delete__(self.__wrapped__, instance)
