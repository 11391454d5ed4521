"""The public `atomic_add`. In compiled code, each back end substitutes its own implementation."""

from typing import Any

DTYPES = ("int32", "int64", "uint32", "uint64", "float32", "float64")  # those that CUDA supports


def atomic_add(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Inside a body, atomically add `value` to `array[index]`, and return the old element.

    The array must hold integers or floats of 32 or 64 bits.
    """
    raise TypeError("kprof.atomic_add works only inside the body of a parallel pattern")
