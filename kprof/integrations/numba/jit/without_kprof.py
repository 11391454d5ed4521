"""Lets code that numba cached with annotations load where kprof is not installed.

numba recompiles a cached function only when its own file changes. So a caller keeps the annotations
of a function in another file, even after they and kprof have been removed. What kprof leaves in a
cache must therefore not need kprof to unpickle.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.core.serialize import NumbaPickler

from kprof.core.proxy import is_dispatcher
from kprof.core.wrapping import annotated_parts
from kprof.integrations.numba.jit import SYMBOLS
from kprof.integrations.numba.jit.sites import Site
from kprof.integrations.optional_pickles import as_program, if_installed
from kprof.integrations.patches import Patches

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


class _SymbolBinder:
    """A constant for compiled code. Unpickling it binds kprof's symbols, unless they are bound."""

    def __reduce__(self) -> tuple[Any, ...]:
        return as_program(_BIND_MISSING_SYMBOLS, SYMBOLS)


SYMBOL_BINDER = _SymbolBinder()


class _OptionalDecorator:
    """Stands for an annotation in a pickle. Without kprof, it leaves its function bare."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    def __call__(self, function: Any) -> Any:
        return self._annotation(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return if_installed(self._annotation)


def install() -> None:
    """Hook numba's pickler, which saves the sites and global variables of code in object mode."""
    Patches().wrap(NumbaPickler, "reducer_override", _making_kprof_optional)


def _making_kprof_optional(reducer: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @functools.wraps(reducer)
    def reduce(pickler: Any, value: Any) -> Any:
        if type(value) is Site:
            return if_installed(value)
        if (parts := annotated_parts(value)) and is_dispatcher(parts[1]):
            return _OptionalDecorator(parts[0]), (parts[1],)
        return reducer(pickler, value)

    return reduce
