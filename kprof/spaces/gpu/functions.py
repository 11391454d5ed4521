"""Stand-ins for functions that a body may call on the host, but that numba.cuda lacks."""

import math
from typing import Any

import numpy as np
from numba import cuda

from kprof.spaces.atomics import atomic_add
from kprof.spaces.source import define, listed

_SAME_NAME = (
    *("ceil", "copysign", "fabs", "floor", "hypot", "isfinite", "isinf", "isnan", "sqrt"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
)
_INVERSES = ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")
# On a device, NumPy's functions take only arrays.
_ON_SCALARS: dict[Any, Any] = {
    np.absolute: abs,
    **{getattr(np, name): getattr(math, name) for name in _SAME_NAME},
    **{getattr(np, f"arc{name}"): getattr(math, f"a{name}") for name in _INVERSES},
}
_CHOICES = {np.minimum: "a <= b or a != a", np.maximum: "a >= b or a != a"}


def stand_in(value: Any, count: int | None) -> Any:
    """Return what to call instead of `value`, where it is called with `count` arguments."""
    if value is atomic_add:
        return _device(
            "atomic_add(array, index, value)", "return cuda.atomic.add(array, index, value)"
        )
    if isinstance(value, np.ufunc) and count == value.nin:
        if value in _CHOICES:
            return _device(f"{value.__name__}(a, b)", f"return a if {_CHOICES[value]} else b")
        return _ON_SCALARS.get(value, value)
    if (value is min or value is max) and count and count > 1:  # numba's own target has lost these
        names, beats = [f"a{k}" for k in range(count)], "<" if value is min else ">"
        steps = [f"a0 = {name} if {name} {beats} a0 else a0" for name in names[1:]]
        return _device(f"{value.__name__}({listed(names)})", *steps, "return a0")
    return value


def _device(head: str, *lines: str) -> Any:
    source = [f"def {head}:", *(f"    {line}" for line in lines)]
    return cuda.jit(device=True)(define(source, head.partition("(")[0], {"cuda": cuda}))
