"""Substitutes for functions that a body may call on the host, but that numba.cuda lacks."""

import math
from typing import Any

import numpy as np
from numba import cuda

from kprof.spaces.atomics import atomic_add
from kprof.spaces.codegen import comma_list, define

_SAME_NAME = (
    *("ceil", "copysign", "fabs", "floor", "hypot", "isfinite", "isinf", "isnan", "sqrt"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
)
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")
# On a device, NumPy's functions accept only arrays. These are their equivalents for scalars.
_SCALAR_VERSIONS: dict[Any, Any] = {
    np.absolute: abs,
    **{getattr(np, name): getattr(math, name) for name in _SAME_NAME},
    **{getattr(np, f"arc{name}"): getattr(math, f"a{name}") for name in _INVERSES},
}
# The condition under which each function returns `a`. A NaN on either side gives NaN.
_CHOICES = {np.minimum: "a <= b or a != a", np.maximum: "a >= b or a != a"}


def substitute(value: Any, argument_count: int | None) -> Any:
    """Return what to call on a device instead of `value`, given its number of arguments."""
    if value is atomic_add:
        return _device_function(
            "atomic_add(array, index, value)", "return cuda.atomic.add(array, index, value)"
        )
    if isinstance(value, np.ufunc) and argument_count == value.nin:
        if value in _CHOICES:
            return _device_function(
                f"{value.__name__}(a, b)", f"return a if {_CHOICES[value]} else b"
            )
        return _SCALAR_VERSIONS.get(value, value)
    # numba's built-in CUDA target lacks these.
    if (value is min or value is max) and argument_count and argument_count > 1:
        names = [f"a{k}" for k in range(argument_count)]
        comparison = "<" if value is min else ">"
        steps = [f"a0 = {name} if {name} {comparison} a0 else a0" for name in names[1:]]
        return _device_function(f"{value.__name__}({comma_list(names)})", *steps, "return a0")
    return value


def _device_function(head: str, *lines: str) -> Any:
    """Return a device function. `head` is its name and parameters, and `lines` are its body."""
    source = [f"def {head}:", *(f"    {line}" for line in lines)]
    return cuda.jit(device=True)(define(source, head.partition("(")[0], {"cuda": cuda}))
