"""Wrappers for annotated callables that are not functions, such as numba dispatchers.

numba's caches hold pickles that name these classes and their attributes, so do not rename them.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from kprof.core.annotations import Annotation


def is_dispatcher(wrapped: object) -> bool:
    """Whether an object is a numba dispatcher, as `@njit` returns. It does not import numba."""
    return hasattr(type(wrapped), "__numba__")


class Proxy:
    """Calls the wrapped object inside a span, and forwards everything else to that object."""

    def __init__(self, span: "Annotation", wrapped: Any) -> None:
        module = getattr(wrapped, "__module__", None) or __name__
        own = {
            "_kprof_span": span,
            "__wrapped__": wrapped,
            "__doc__": wrapped.__doc__,
            "__module__": module,
        }
        for name, value in own.items():
            object.__setattr__(self, name, value)  # not assignment, which would be forwarded

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if prepare := getattr(type(self.__wrapped__), "_kprof_before_span", None):
            prepare()  # set-up that the span must leave out, such as numba's start-up
        with self._kprof_span:
            return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        wrapped = self.__wrapped__
        if not hasattr(type(wrapped), "__get__"):
            return self
        bound = type(wrapped).__get__(wrapped, instance, owner)
        if bound is wrapped:
            return self
        return Proxy(self._kprof_span, bound) if callable(bound) else bound

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> str | tuple[Any, ...]:
        return self.__reduce__()

    def __reduce__(self) -> str | tuple[Any, ...]:
        reduced = self.__wrapped__.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced  # it is pickled by name, and that name now refers to this proxy
        return self._kprof_span, (self.__wrapped__,)  # unpickling applies the decorator again


class DispatcherProxy(Proxy):
    """A proxy for a numba dispatcher, which numba itself accepts as a dispatcher.

    kprof adds the span when compiled code calls the proxy by name. If compiled code instead holds
    the proxy as a value, such as an argument, it gets `_kprof_caller`.
    """

    def __init__(self, span: "Annotation", wrapped: Any) -> None:
        super().__init__(span, wrapped)
        object.__setattr__(self, "_kprof_cached_caller", None)

    def __copy__(self) -> Self:
        return self  # a dispatcher is its own copy too

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return vars(self.__wrapped__)

    @property
    def _numba_type_(self) -> Any:
        return self._kprof_caller._numba_type_

    def get_compile_result(self, signature: Any) -> Any:
        return self._kprof_caller.get_compile_result(signature)

    @property
    def _kprof_caller(self) -> Any:
        """A compiled function with the dispatcher's parameters, which calls this proxy by name."""
        if self._kprof_cached_caller is None:
            object.__setattr__(self, "_kprof_cached_caller", self._kprof_make_caller())
        return self._kprof_cached_caller

    def _kprof_make_caller(self) -> Any:
        wrapped = self.__wrapped__
        parameters = inspect.signature(wrapped.py_func).parameters.values()
        names = ", ".join(
            f"*{p.name}" if p.kind == p.VAR_POSITIONAL else p.name for p in parameters
        )
        # Claim to be in numba's module, so that this compilation is not reported as the user's.
        scope = {"__name__": "numba", "kprof_annotated": self}
        exec(f"def call({names}): return kprof_annotated({names})", scope)
        call: Any = scope["call"]
        call.__defaults__ = wrapped.py_func.__defaults__
        # If the dispatcher is limited to declared signatures, limit this function to the same.
        declared = [] if wrapped._can_compile else [wrapped.nopython_signatures]
        return sys.modules["numba"].njit(*declared)(call)


class GeneratorProxy(DispatcherProxy):
    """A proxy for a compiled generator function. Called from Python, it times each resumption."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return _timed_resumptions(self._kprof_span, self.__wrapped__(*args, **kwargs))


def _timed_resumptions(span: "Annotation", generator: Iterator[Any]) -> Iterator[Any]:
    while True:
        try:
            with span:
                items = [next(generator)]
        except StopIteration:
            return
        yield items.pop()  # so that this frame does not keep the item alive
