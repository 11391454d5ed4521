"""Substitutes for functions that a body may call on the host, but that differ on a device.

There, NumPy's ufuncs accept only arrays, and `math.floor` returns a float. Each substitute has the
result type that numba gives the original on the host.
"""

import cmath
import functools
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype, ufunc_find_matching_loop

from kprof.spaces.atomics import atomic_add
from kprof.spaces.codegen import comma_list, define
from kprof.spaces.gpu import package
from kprof.spaces.gpu.package import cuda

_ELEMENTARY = ("sqrt", "exp", "log", "log10", "cos", "cosh", "sin", "sinh", "tan", "tanh")
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tanh")
_ROUNDING = ("ceil", "floor", "trunc")
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}

# For each ufunc's name, an expression of `a` and `b` for each kind of number that they can be
# converted to. The kinds are NumPy's: boolean, signed, unsigned, float and complex.
_FORMULAS: dict[str, dict[str, str]] = {
    **{name: {"f": f"math.{name}(a)", "c": f"cmath.{name}(a)"} for name in _ELEMENTARY},
    **{f"arc{name}": {"f": f"math.a{name}(a)", "c": f"cmath.a{name}(a)"} for name in _INVERSES},
    **{name: {"f": f"libdevice.{name}(float64(a))", "biu": "a"} for name in (*_ROUNDING, "rint")},
    **{name: {"f": f"math.{name}(a)", "c": f"cmath.{name}(a)"} for name in ("isnan", "isinf")},
    **{name: {"iufc": f"a {operator} b"} for name, operator in _OPERATORS.items()},
    "isfinite": {"f": "math.isfinite(a)", "c": "cmath.isfinite(a)"},
    "expm1": {"f": "math.expm1(a)", "c": "cmath.exp(a) - 1"},
    "log1p": {"f": "math.log1p(a)", "c": "cmath.log(a + 1)"},
    "log2": {"f": "math.log2(a)", "c": f"cmath.log(a) * {1 / math.log(2)!r}"},
    "exp2": {"f": "libdevice.exp2(float64(a))", "c": f"cmath.exp(a * {math.log(2)!r})"},
    "cbrt": {"f": "libdevice.cbrt(float64(a))"},
    "fabs": {"f": "math.fabs(a)"},
    "arctan2": {"f": "math.atan2(a, b)"},
    "hypot": {"f": "math.hypot(a, b)"},
    "copysign": {"f": "math.copysign(a, b)"},
    "absolute": {"ifc": "abs(a)", "bu": "a"},
    "negative": {"iufc": "-a"},
    "square": {"iufc": "a * a"},
    "conjugate": {"c": "a.conjugate()", "iuf": "a"},
    "sign": {"iuf": "1 if a > 0 else -1 if a < 0 else a", "c": "a / abs(a) if abs(a) != 0 else a"},
    # A NaN on either side gives NaN.
    "minimum": {"biuf": "a if a <= b or a != a else b"},
    "maximum": {"biuf": "a if a >= b or a != a else b"},
}
_FORMULAS["isnan"]["biu"] = _FORMULAS["isinf"]["biu"] = "False"
_FORMULAS["isfinite"]["biu"] = "True"


def substitute(value: Any, argument_count: int | None) -> Any:
    """Return what to call on a device instead of `value`, given its number of arguments."""
    if value is atomic_add and package.IS_MLIR:
        return _overloaded(value, 3, _atomic_add_lines)
    if value is atomic_add:
        return _device_function(
            "atomic_add(array, index, value)", "return cuda.atomic.add(array, index, value)"
        )
    # A user's ufunc can have the same name as one of NumPy's.
    is_numpys = isinstance(value, np.ufunc) and value is vars(np).get(value.__name__)
    if is_numpys and argument_count == value.nin and value.__name__ in _FORMULAS:
        return _overloaded(value, value.nin, _ufunc_lines)
    if any(value is getattr(math, name) for name in _ROUNDING):
        return _overloaded(value, 1, _rounding_lines)
    # numba's built-in CUDA target lacks these.
    if (value is min or value is max) and argument_count and argument_count > 1:
        names = [f"a{k}" for k in range(argument_count)]
        comparison = "<" if value is min else ">"
        steps = [f"a0 = {name} if {name} {comparison} a0 else a0" for name in names[1:]]
        return _device_function(f"{value.__name__}({comma_list(names)})", *steps, "return a0")
    return value


def _is_short_float(value_type: Any) -> bool:
    return str(value_type) in ("float16", "bfloat16")


def _ufunc_lines(ufunc: np.ufunc, argument_types: list[Any]) -> list[str] | None:
    """Return the code of a ufunc for scalars of these types, or None if it takes no such types."""
    formulas = _FORMULAS[ufunc.__name__]
    if any(map(_is_short_float, argument_types)):
        # The host lacks these, so there is no result type to match.
        formula = next(text for kinds, text in formulas.items() if "f" in kinds)
        return ["a, b = x, y" if ufunc.nin == 2 else "a = x", f"return {formula}"]
    if not all(isinstance(each, types.Number | types.Boolean) for each in argument_types):
        return None
    loop = ufunc_find_matching_loop(ufunc, argument_types)
    kind = as_dtype(loop.inputs[0]).kind if loop else "?"
    for kinds, formula in formulas.items():
        if kind in kinds:
            casts = (f"{cast}({name})" for cast, name in zip(loop.inputs, "xy", strict=False))
            assignments = [f"{name} = {cast}" for name, cast in zip("ab", casts, strict=False)]
            return [*assignments, f"return {loop.outputs[0]}({formula})"]
    return None


def _rounding_lines(function: Any, argument_types: list[Any]) -> list[str] | None:
    """Return the code of `math.floor`, `math.ceil` or `math.trunc`, whose result is an integer."""
    (argument_type,) = argument_types
    is_number = isinstance(argument_type, types.Number | types.Boolean)
    if not (is_number or _is_short_float(argument_type)) or argument_type in types.complex_domain:
        return None
    # On the host too, an integer is converted to a float on the way.
    result = "uint64" if argument_type in types.unsigned_domain else "int64"
    return [f"return {result}(libdevice.{function.__name__}(float64(x)))"]


def _atomic_add_lines(function: Any, argument_types: list[Any]) -> list[str]:
    """Return the code of `atomic_add`. numba-cuda-mlir's atomics take no negative index."""
    index_type = argument_types[1]
    is_tuple = isinstance(index_type, types.BaseTuple)
    indices = [f"y[{axis}]" for axis in range(len(index_type))] if is_tuple else ["y"]
    lines = []
    for axis, index in enumerate(indices):
        lines += [f"i{axis} = int64({index})", f"if i{axis} < 0: i{axis} += x.shape[{axis}]"]
    wrapped = ", ".join(f"i{axis}" for axis in range(len(indices)))
    return [*lines, f"return cuda.atomic.add(x, ({wrapped}), z)"]


@functools.cache
def _overloaded(
    original: Any, argument_count: int, lines_for: Callable[[Any, list[Any]], list[str] | None]
) -> Any:
    """Return a function for kernels to call, whose code is `lines_for(original, its types)`.

    Its parameters are the first of `x`, `y` and `z`.
    """
    name, parameters = original.__name__, comma_list("xyz"[:argument_count])
    head = f"{name}({parameters})"
    libdevice = import_module(f"{cuda.__name__}.libdevice")
    scope = {"cuda": cuda, "math": math, "cmath": cmath, "libdevice": libdevice, "bool": np.bool_}

    def implementation(*argument_types: Any) -> Any:
        plain_types = [types.unliteral(package.numba_type(each)) for each in argument_types]
        lines = lines_for(original, plain_types)
        return lines and _function(head, lines, scope)

    placeholder = _function(head, ["raise NotImplementedError"], {})
    # numba requires the same parameters of this function as of those that it returns.
    choose = _function(
        head, [f"return implementation({parameters})"], {"implementation": implementation}
    )
    package.overload(placeholder, choose)
    return placeholder


def _device_function(head: str, *lines: str) -> Any:
    return cuda.jit(device=True)(_function(head, list(lines), {"cuda": cuda}))


def _function(head: str, lines: list[str], scope: dict[str, Any]) -> Any:
    """Return a Python function. `head` is its name and parameters, and `lines` are its body."""
    source = [f"def {head}:", *(f"    {line}" for line in lines)]
    return define(source, head.partition("(")[0], scope)
