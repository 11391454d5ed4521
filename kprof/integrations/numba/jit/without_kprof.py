"""Lets code that numba cached with annotations load where kprof is not installed.

numba recompiles a cached function only when its own file changes. So a caller keeps the annotations
of a function in another file, even after they and kprof have been removed.

What kprof leaves in a cache must therefore not need kprof to unpickle. It is pickled as a short
program instead, which does nothing if kprof is missing. The unpickled object keeps that program,
since numba may put it in another function's cache.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from numba.core.serialize import NumbaPickler

from kprof.core.proxy import is_dispatcher
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.jit import SYMBOLS
from kprof.integrations.numba.jit.sites import Site
from kprof.integrations.patches import Patches

# Defines `result`, which stands in for a site or a decorator: it returns its first argument. It is
# pickled as the program that created it.
_PLACEHOLDER = """
class Placeholder:
    def __call__(self, first=None, *rest):
        return first
    def __reduce__(self):
        return eval, (expression, dict(expression=expression, program=program, data=data))
result = Placeholder()
"""
# numba has loaded kprof's extension by now, if there is one. Otherwise the symbols are bound to a
# zero that is never freed. Each call of libkprof is guarded by a flag, and the flags then read 0.
_BIND_MISSING_SYMBOLS = """
import ctypes
from llvmlite import binding
if not binding.address_of_symbol(data[0]):
    zero = ctypes.c_uint32(0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(zero))
    for symbol in data:
        binding.add_symbol(symbol, ctypes.addressof(zero))
"""
_UNPICKLE_IF_INSTALLED = """
import pickle
try:
    result = pickle.loads(data)
except ImportError:
    pass
"""
_EXPRESSION = "exec(program, globals()) or result"


def _as_program(program: str, data: object) -> tuple[Any, ...]:
    """Return a value for `__reduce__` that runs `program`, with `data` as a global variable."""
    variables = {"expression": _EXPRESSION, "program": _PLACEHOLDER + program, "data": data}
    return eval, (_EXPRESSION, variables)


class _SymbolBinder:
    """A constant for compiled code. Unpickling it binds kprof's symbols, unless they are bound."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_program(_BIND_MISSING_SYMBOLS, SYMBOLS)


SYMBOL_BINDER = _SymbolBinder()


class _OptionalDecorator:
    """Stands for an annotation in a pickle. Without kprof, it leaves its function bare."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def __call__(self, function: Any) -> Any:
        return self._annotation(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_program(_UNPICKLE_IF_INSTALLED, pickle.dumps(self._annotation))


def install() -> None:
    """Hook numba's pickler, which saves the sites and global variables of code in object mode."""
    Patches().wrap(NumbaPickler, "reducer_override", _making_kprof_optional)


def _making_kprof_optional(reducer: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(reducer)
    def reduce(pickler: Any, value: Any) -> Any:
        if type(value) is Site:
            return _as_program(_UNPICKLE_IF_INSTALLED, pickle.dumps(value))
        if (parts := annotated_parts(value)) and is_dispatcher(parts[1]):
            return _OptionalDecorator(parts[0]), (parts[1],)
        return reducer(pickler, value)

    return reduce
