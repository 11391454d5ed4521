"""An annotated object that is callable but no function, such as a numba dispatcher."""

import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kprof.core.annotations import Annotation


def is_dispatcher(target: object) -> bool:
    return hasattr(type(target), "__numba__")


class Proxy:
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
        return Proxy(self._kprof_span, bound) if callable(bound) else bound

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> str | tuple[Any, ...]:
        return self.__reduce__()

    def __reduce__(self) -> str | tuple[Any, ...]:
        reduced = self.__wrapped__.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced  # pickled by name, and that name now means this object
        return self._kprof_span, (self.__wrapped__,)


class DispatcherProxy(Proxy):
    """numba takes it for a dispatcher. Where compiled code holds it as a value, and does not call
    it by name, it gets a function with the same parameters that does."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    @property
    def _numba_type_(self) -> Any:
        return self._kprof_caller._numba_type_

    def get_compile_result(self, signature: Any) -> Any:
        return self._kprof_caller.get_compile_result(signature)

    @functools.cached_property
    def _kprof_caller(self) -> Any:
        target = self.__wrapped__
        parameters = inspect.signature(target.py_func).parameters.values()
        names = ", ".join("*" * (p.kind == p.VAR_POSITIONAL) + p.name for p in parameters)
        # As numba's own module, so that its compilation is not taken for the user's.
        scope = {"__name__": "numba", "kprof_annotated": self}
        exec(f"def call({names}): return kprof_annotated({names})", scope)
        call: Any = scope["call"]
        call.__defaults__ = target.py_func.__defaults__
        declared = [] if target._can_compile else [target.nopython_signatures]
        return sys.modules["numba"].njit(*declared)(call)
