"""`atomic_add`, as users see it. Each target compiles its own in its place."""

from typing import Any

DTYPES = ("int32", "int64", "uint32", "uint64", "float32", "float64")  # those that CUDA has


def atomic_add(array: Any, index: int | tuple[int, ...], value: Any) -> Any:
    """Inside a body, add `value` to `array[index]` with no race, and return the old element.

    The array holds integers or floats of 32 or 64 bits.
    """
    raise TypeError("kprof.atomic_add works only inside the body of a parallel pattern")
