"""Classifies the values that a body captures as data, helpers or constants."""

import functools
import inspect
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from kprof.core.proxy import is_dispatcher
from kprof.core.wrapping import annotated_parts
from kprof.spaces.view import View, is_device_array

_LIBRARIES = frozenset(
    {"builtins", "cmath", "kprof", "math", "numba", "numba_cuda_mlir", "numpy", "operator"}
)

#: Types whose values are always data. A launch tests for these first, since that is fast.
DATA_TYPES = frozenset({bool, int, float, complex, np.ndarray, View, *np.sctypeDict.values()}) - {
    np.str_,
    np.bytes_,
    np.object_,
}


def is_data(value: Any) -> bool:
    """Whether a value is passed to the kernel at each launch, rather than compiled into it."""
    if type(value) in DATA_TYPES or isinstance(value, np.ndarray | View):
        return True
    if isinstance(value, tuple):
        return bool(value) and all(map(is_data, value))
    if isinstance(value, type | ModuleType) or is_dispatcher(value):
        return False
    # numba's typed containers and jitclass instances have `_numba_type_`.
    return is_device_array(value) or hasattr(type(value), "_numba_type_")


def is_scalar(value: Any) -> bool:
    """Whether a value is a number or a tuple of numbers, and so cannot change in place."""
    if isinstance(value, tuple):
        return all(map(is_scalar, value))
    return isinstance(value, int | float | complex | np.number | np.bool_)


def holds_integers(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(holds_integers, value))
    return isinstance(value, int | np.integer)


def is_same(value: Any, other: Any) -> bool:
    """Whether `value` is still the same as `other`, the constant that was compiled in."""
    if value is other:
        return True
    if type(value) is not type(other):
        return False
    if isinstance(value, tuple):
        return len(value) == len(other) and all(map(is_same, value, other))
    # == would take -0.0 for 0.0, and never match a NaN.
    if is_scalar(value):
        return bool(np.array(value).tobytes() == np.array(other).tobytes())
    return isinstance(value, str | bytes | range | slice | np.dtype) and bool(value == other)


def is_library(value: Any) -> bool:
    """Whether a value is a module whose members are assumed never to change."""
    path = value.__name__.split(".") if isinstance(value, ModuleType) else [""]
    # The workloads are treated like a user's own code.
    return path[0] in _LIBRARIES and path[:2] != ["kprof", "workloads"]


def is_helper(value: Any) -> bool:
    """Whether a value is a function of the user's, to be compiled along with the body."""
    if span_and_target := annotated_parts(value):
        return is_helper(span_and_target[1])
    if isinstance(value, functools.partial):
        return is_helper(value.func)
    if isinstance(value, MethodType):
        return not is_implemented(value) and is_helper(value.__func__)
    if is_jitted(value):
        if getattr(value, "targetoptions", {}).get("parallel"):
            return True  # recompile it as serial: a nested parallel loop aborts the workqueue layer
        # Declared signatures and object mode would be lost by recompiling, so call such a function
        # as it is.
        declared = not getattr(value, "_can_compile", True)
        return not (declared or "objmode" in value.py_func.__code__.co_names)
    function = (
        value if type(value) is FunctionType else inspect.getattr_static(type(value), "__call__", 0)
    )
    if type(function) is not FunctionType or is_library(sys.modules.get(function.__module__)):
        return False
    if isinstance(value, type):
        return False  # such as an enum, whose metaclass is callable
    return not is_implemented(function)


def is_implemented(function: Any) -> bool:
    """Whether numba has code of its own for a function, such as an `@overload`."""
    numba_type = cpu_target.typing_context._lookup_global(function)
    overloads = [
        getattr(template, "_overload_func", None)
        for template in getattr(numba_type, "templates", ())
    ]
    # A function under `register_jitable` has an overload, but that is only the function itself.
    jitable = [getattr(overload, "__name__", "") for overload in overloads] == ["ov_wrap"]
    return numba_type is not None and not jitable


def is_jitted(value: Any) -> bool:
    """Whether a value is a function under `njit` or `cuda.jit`."""
    compiles = is_dispatcher(value) or type(value).__name__ == "FakeCUDAKernel"
    return compiles and hasattr(value, "py_func")


def why_not_constant(value: Any, text: str) -> str | None:
    """Return why a value cannot be compiled in, or None. `text` is the user's name for it."""
    if getattr(value, "__module__", None) == "kprof.spaces.patterns":
        return "a body cannot launch a kernel. Write a loop, or launch over more dimensions"
    if text.rpartition(".")[2] == "objmode":
        return "object mode must be inside an @njit function, which the body may call"
    if is_data(value) and not is_scalar(value):
        return (
            f"the array {text} is captured by an inner function, a comprehension, or a helper that "
            "is not called by name, and would be frozen there. Pass it in as an argument"
        )
    if isinstance(value, tuple) and not is_scalar(value):
        return next(filter(None, (why_not_constant(item, text) for item in value)), None)
    if isinstance(value, list | dict | set | bytearray | memoryview):
        return f"{text} is a {type(value).__name__}. Make it a tuple or an array"
    owner = getattr(value, "__self__", None) if callable(value) else None
    if not (owner is None or isinstance(owner, ModuleType) or is_implemented(value)):
        return f"{text} is a method of a {type(owner).__name__}, which compiled code cannot call"
    return None
