"""The values that a pattern reduces, with their dtypes and identities.

Results have the same values and dtypes as NumPy's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from kprof.spaces.errors import Unsupported
from kprof.spaces.options import LOCATING_OPS, PatternOptions

_FORMULAS = {
    "sum": "a + b",
    "product": "a * b",
    "min": "a if a <= b or a != a else b",  # a NaN on either side gives NaN
    "max": "a if a >= b or a != a else b",
}


class Component(NamedTuple):
    """One value of a reduction. It is accumulated as `accumulator`, and returned as `dtype`.

    A `minloc` or a `maxloc` is followed by a component whose op is "index" for each dimension.
    """

    op: str
    dtype: np.dtype[Any]
    accumulator: np.dtype[Any]

    @property
    def identity(self) -> Any:
        """The value that the operation starts from."""
        if self.op in ("sum", "product"):
            return self.accumulator.type(1 if self.op == "product" else 0)
        # An index starts above every real one, so that it loses a tie with the identity.
        is_minimum = self.op in ("min", "minloc", "index")
        if self.dtype.kind == "b":
            return self.accumulator.type(1 if is_minimum else 0)
        if self.accumulator.kind in "iu":
            limits = np.iinfo(self.accumulator)
            return self.accumulator.type(limits.max if is_minimum else limits.min)
        return self.accumulator.type(np.inf if is_minimum else -np.inf)

    @property
    def has_combiner(self) -> bool:
        """Whether it is combined on its own. A value and its index are combined together."""
        return self.op in _FORMULAS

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


_INDEX = Component("index", np.dtype(np.int64), np.dtype(np.int64))


def grouped(components: Sequence[Component]) -> list[list[int]]:
    """Return the numbers of the components that come from each value that the body returns."""
    groups: list[list[int]] = []
    for number, component in enumerate(components):
        if component != _INDEX:
            groups.append([])
        groups[-1].append(number)
    return groups


def result_builder(components: Sequence[Component], several: bool) -> Callable[[Any], Any]:
    """Return a function that turns a number for each component into the caller's result.

    `several` says that the body returns a tuple.
    """
    items = []
    for group in grouped(components):
        value, *indices = (f"type{k}(numbers[{k}])" for k in group)
        items.append(f"({value}, ({', '.join(indices)}))" if indices else value)
    scope = {f"type{k}": component.dtype.type for k, component in enumerate(components)}
    source = f"lambda numbers: ({', '.join(items)}{',' if several else ''})"
    build: Callable[[Any], Any] = eval(source, scope)
    return build


def array_component(options: PatternOptions, outputs: Sequence[np.dtype[Any]]) -> Component:
    """Return how to reduce each element of an array. `outputs` has the dtype of `out`, if any."""
    out = outputs[0] if outputs else None
    dtype = np.dtype(out if options.dtype is None else options.dtype)  # None means float64
    if dtype.kind == "b":
        raise Unsupported("a reduction to an array needs a dtype of numbers, such as uint8")
    return _component(dtype, str(options.op), dtype, out)


def plan_components(
    options: PatternOptions, rank: int, returned: Any, outputs: Sequence[np.dtype[Any]]
) -> list[Component]:
    """Return the values that a pattern reduces, of which `parallel_for` has none.

    `rank` is the extent's number of dimensions, `returned` is the numba type that the body returns,
    and `outputs` are the dtypes of the outputs.
    """
    if options.kind == "for":
        return []
    if options.shape:
        if returned != types.none:
            raise Unsupported(
                "with shape, the body must update the array that follows its indices, as in "
                f"`bins[k] += 1`, and return nothing, but it returns {types.unliteral(returned)}"
            )
        return [array_component(options, outputs)]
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
    ops = per_component("op", options.op)
    output_dtypes: Any
    if not outputs:
        output_dtypes = None
    elif LOCATING_OPS.keys() & ops:
        output_dtypes = _outputs_of_values(ops, rank, outputs)
        output_dtypes = output_dtypes if several else output_dtypes[0]
    elif len(outputs) == 1 or options.kind == "scan":
        output_dtypes = outputs[0]
    else:
        output_dtypes = tuple(outputs)
    choices = (
        ops,
        per_component("dtype", options.dtype),
        per_component("out", output_dtypes),
    )
    components = []
    for value_type, op, requested, out in zip(value_types, *choices, strict=True):
        component = _component(as_dtype(value_type), LOCATING_OPS.get(op, op), requested, out)
        if op in LOCATING_OPS:
            components += [component._replace(op=op), *[_INDEX] * rank]
        else:
            components.append(component)
    return components


def _outputs_of_values(
    ops: Sequence[str], rank: int, outputs: Sequence[np.dtype[Any]]
) -> tuple[np.dtype[Any], ...]:
    """Check the outputs that take indices, and return the dtypes of the others."""
    roles = []
    for op in ops:
        roles += ["value", *["index"] * (rank if op in LOCATING_OPS else 0)]
    if len(outputs) != len(roles):
        raise Unsupported(f"out must be a tuple of {len(roles)} arrays: ({', '.join(roles)})")
    for role, dtype in zip(roles, outputs, strict=True):
        if role == "index" and dtype != np.int64:
            raise Unsupported(f"an index is an int64, but its array in out holds {dtype}")
    return tuple(dtype for role, dtype in zip(roles, outputs, strict=True) if role == "value")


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
