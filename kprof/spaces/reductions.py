"""The options of a parallel pattern, and the dtypes and identities of its reductions.

Results have the same values and dtypes as NumPy's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from kprof.spaces.errors import Unsupported

_OP_NAMES = {"sum": "sum", "product": "product", "prod": "product", "min": "min", "max": "max"}
_FORMULAS = {
    "sum": "a + b",
    "product": "a * b",
    "min": "a if a <= b or a != a else b",  # a NaN on either side gives NaN
    "max": "a if a >= b or a != a else b",
}


class PatternOptions(NamedTuple):
    """The options of a launch that determine its kernel, apart from its body and arguments."""

    kind: str  # "for", "reduce" or "scan"
    op: str | tuple[str, ...] = ""
    dtype: Any = None
    outputs: int = 0  # how many of the launch's values are outputs; they come before the arguments
    inclusive: bool = False


class Component(NamedTuple):
    """One value of a reduction. It is accumulated as `accumulator`, and returned as `dtype`."""

    op: str
    dtype: np.dtype[Any]
    accumulator: np.dtype[Any]

    @property
    def identity(self) -> Any:
        """The value that the operation starts from."""
        if self.op in ("sum", "product"):
            return self.accumulator.type(1 if self.op == "product" else 0)
        if self.dtype.kind == "b":
            return self.accumulator.type(1 if self.op == "min" else 0)
        if self.accumulator.kind in "iu":
            limits = np.iinfo(self.accumulator)
            return self.accumulator.type(limits.max if self.op == "min" else limits.min)
        return self.accumulator.type(np.inf if self.op == "min" else -np.inf)

    def converted(self, value: str) -> str:
        """Return source code that converts the expression `value` to the accumulator's dtype."""
        if self.dtype.kind == "b":
            value = f"{value} != 0"
        return f"{self.accumulator}({value})"

    def combiner(self) -> Callable[[Any, Any], Any]:
        """Return a Python function, for numba to compile, that combines two accumulated values."""
        scope: dict[str, Any] = {"cast": self.accumulator.type}
        exec(f"def combine(a, b): return cast({_FORMULAS[self.op]})", scope)
        combine: Callable[[Any, Any], Any] = scope["combine"]
        return combine


def checked_op(op: Any) -> str | tuple[str, ...]:
    """Return `op`, one name or a tuple of names, in the standard spelling."""
    several = isinstance(op, tuple | list) and len(op) > 0
    names = op if several else [op]
    for name in names:
        if not isinstance(name, str) or name not in _OP_NAMES:
            raise ValueError(
                f"op must be 'sum', 'product', 'min' or 'max', or a tuple of them, not {op!r}"
            )
    return tuple(_OP_NAMES[name] for name in op) if several else _OP_NAMES[op]


def plan_components(
    options: PatternOptions, returned: Any, outputs: Sequence[np.dtype[Any]]
) -> list[Component]:
    """Return the values that a pattern reduces, of which `parallel_for` has none.

    `returned` is the numba type that the body returns, and `outputs` are the dtypes of the outputs.
    """
    if options.kind == "for":
        return []
    several = isinstance(returned, types.BaseTuple)
    value_types = list(map(types.unliteral, returned if several else [returned]))
    all_numbers = all(isinstance(t, types.Number | types.Boolean) for t in value_types)
    if not value_types or not all_numbers:
        hint = " on some paths" if isinstance(returned, types.Optional) else ""
        what = "None" if hint or returned == types.none else str(returned)
        raise Unsupported(
            f"the body must return its contribution, a number, but returns {what}{hint}"
        )
    if options.kind == "scan" and several:
        raise Unsupported("the body of a scan must return one number, not a tuple")

    def per_component(option: str, value: Any) -> Sequence[Any]:
        """Return an option's value for each component. It may be one value, or a tuple of them."""
        if not isinstance(value, tuple):
            return [value] * len(value_types)
        if len(value) != len(value_types) or not several:
            got = f"a tuple of {len(value_types)}" if several else "one number"
            raise Unsupported(f"{option} is a tuple of {len(value)}, but the body returns {got}")
        return value

    if options.kind == "scan" and len(set(outputs)) > 1:
        raise Unsupported(f"out holds {outputs[0]}, but total holds {outputs[1]}")
    output_dtypes: Any
    if not outputs:
        output_dtypes = None
    elif len(outputs) == 1 or options.kind == "scan":
        output_dtypes = outputs[0]
    else:
        output_dtypes = tuple(outputs)
    choices = (
        per_component("op", options.op),
        per_component("dtype", options.dtype),
        per_component("out", output_dtypes),
    )
    return [
        _component(as_dtype(value_type), *rest)
        for value_type, *rest in zip(value_types, *choices, strict=True)
    ]


def _component(
    returned: np.dtype[Any], op: str, requested: Any, out: np.dtype[Any] | None
) -> Component:
    """Choose the dtypes of one component.

    `returned` is the dtype of the body's result, `requested` is the `dtype` option, and `out` is
    the output's dtype.
    """
    numpy_dtype = returned
    if op in ("sum", "product") and returned.kind in "biu":
        numpy_dtype = np.dtype(np.uint64 if returned.kind == "u" else np.int64)
    if requested is not None:
        dtype = np.dtype(requested)
        if out is not None and out != dtype:
            raise Unsupported(
                f"dtype is {dtype}, but out holds {out}. Leave out dtype=, or make them the same"
            )
    elif out is None:
        dtype = numpy_dtype
    elif np.can_cast(numpy_dtype, out, "same_kind") or {numpy_dtype.kind, out.kind} <= {"i", "u"}:
        dtype = out
    else:
        raise Unsupported(
            f"the {op} is {numpy_dtype}, but out holds {out}. To convert, pass dtype={str(out)!r}"
        )
    if dtype.kind not in "biufc" or dtype.char in "egG":  # float16 and the long doubles
        raise Unsupported(f"numba cannot compute a {op} in {dtype}; choose another dtype")
    if returned.kind == "c" and dtype.kind != "c":
        raise Unsupported(f"the body returns {returned}, which {dtype} cannot hold")
    if dtype.kind == "c" and op in ("min", "max"):
        raise Unsupported(f"complex numbers have no {op}")
    if dtype.kind == "b":  # a sum of booleans is their "or", and a product is their "and"
        return Component({"sum": "max", "product": "min"}.get(op, op), dtype, np.dtype(np.uint8))
    # NumPy uses pairwise summation. A running sum needs double precision to be as accurate.
    wide = op == "sum" and dtype.kind in "fc"
    return Component(op, dtype, np.promote_types(dtype, np.float64) if wide else dtype)
