"""Reductions: their operations, dtypes and identities. The answers are NumPy's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from kprof.spaces.errors import Unsupported

_NAMES = {"sum": "sum", "product": "product", "prod": "product", "min": "min", "max": "max"}
_FORMULAS = {
    "sum": "a + b",
    "product": "a * b",
    "min": "a if a <= b or a != a else b",  # NaN wins, on either side
    "max": "a if a >= b or a != a else b",
}


class Job(NamedTuple):
    """What a launch asks for, apart from its body and its arguments."""

    kind: str
    op: str | tuple[str, ...] = ""
    dtype: Any = None
    outputs: int = 0  # how many of the launch's values are results, ahead of the body's
    inclusive: bool = False


class Component(NamedTuple):
    """One reduced value. It is accumulated in `work`, and delivered as `dtype`."""

    op: str
    dtype: np.dtype[Any]
    work: np.dtype[Any]

    @property
    def identity(self) -> Any:
        if self.op in ("sum", "product"):
            return self.work.type(self.op == "product")
        if self.dtype.kind == "b":
            return self.work.type(self.op == "min")
        limits = np.iinfo(self.work) if self.work.kind in "iu" else None
        low, high = (limits.min, limits.max) if limits else (-np.inf, np.inf)
        return self.work.type(high if self.op == "min" else low)

    def converted(self, value: str) -> str:
        """Return source that makes a contribution into a `work` value."""
        if self.dtype.kind == "b":
            value = f"{value} != 0"
        return f"{self.work}({value})"

    def combiner(self) -> Callable[[Any, Any], Any]:
        scope: dict[str, Any] = {"work": self.work.type}
        exec(f"def combine(a, b): return work({_FORMULAS[self.op]})", scope)
        combine: Callable[[Any, Any], Any] = scope["combine"]
        return combine


def checked_op(op: Any) -> str | tuple[str, ...]:
    several = isinstance(op, tuple | list) and len(op) > 0
    for each in op if several else [op]:
        if not isinstance(each, str) or each not in _NAMES:
            raise ValueError(
                f"op must be 'sum', 'product', 'min' or 'max', or a tuple of them, not {op!r}"
            )
    return tuple(_NAMES[each] for each in op) if several else _NAMES[op]


def components(job: Job, returned: Any, outputs: Sequence[np.dtype[Any]]) -> list[Component]:
    """Plan a reduction or a scan, given the type that its body returns and its outputs' dtypes."""
    if job.kind == "for":
        return []
    several = isinstance(returned, types.BaseTuple)
    parts = [types.unliteral(part) for part in (returned if several else [returned])]
    if not parts or not all(isinstance(part, types.Number | types.Boolean) for part in parts):
        hint = " on some paths" if isinstance(returned, types.Optional) else ""
        what = "None" if hint or returned == types.none else str(returned)
        raise Unsupported(
            f"the body must return its contribution, a number, but returns {what}{hint}"
        )
    if job.kind == "scan" and several:
        raise Unsupported("the body of a scan must return one number, not a tuple")

    def for_each(what: str, given: Any) -> Sequence[Any]:
        if not isinstance(given, tuple):
            return [given] * len(parts)
        if len(given) != len(parts) or not several:
            got = f"a tuple of {len(parts)}" if several else "one number"
            raise Unsupported(f"{what} is a tuple of {len(given)}, but the body returns {got}")
        return given

    if job.kind == "scan" and len(set(outputs)) > 1:
        raise Unsupported(f"out holds {outputs[0]}, but total holds {outputs[1]}")
    targets = outputs[0] if len(outputs) == 1 or job.kind == "scan" else tuple(outputs) or None
    choices = (for_each("op", job.op), for_each("dtype", job.dtype), for_each("out", targets))
    return [_component(as_dtype(part), *rest) for part, *rest in zip(parts, *choices, strict=True)]


def _component(given: np.dtype[Any], op: str, asked: Any, out: np.dtype[Any] | None) -> Component:
    natural = given
    if op in ("sum", "product") and given.kind in "biu":
        natural = np.dtype(np.uint64 if given.kind == "u" else np.int64)
    if asked is not None:
        dtype = np.dtype(asked)
        if out is not None and out != dtype:
            raise Unsupported(
                f"dtype is {dtype}, but out holds {out}. Give only one, or match them"
            )
    elif out is None:
        dtype = natural
    elif np.can_cast(natural, dtype := out, "same_kind") or {natural.kind, out.kind} <= {"i", "u"}:
        pass
    else:
        raise Unsupported(
            f"the {op} is {natural}, but out holds {out}. To convert, pass dtype={str(out)!r}"
        )
    if dtype.kind not in "biufc" or dtype.char in "egG":
        raise Unsupported(f"numba cannot compute a {op} in {dtype}; choose another dtype")
    if given.kind == "c" != dtype.kind:
        raise Unsupported(f"the body returns {given}, which {dtype} cannot hold")
    if dtype.kind == "c" and op in ("min", "max"):
        raise Unsupported(f"complex numbers have no {op}")
    if dtype.kind == "b":
        return Component({"sum": "max", "product": "min"}.get(op, op), dtype, np.dtype(np.uint8))
    # NumPy sums in pairs. A running sum needs double precision to be as accurate.
    wide = op == "sum" and dtype.kind in "fc"
    return Component(op, dtype, np.promote_types(dtype, np.float64) if wide else dtype)
