"""The options of a parallel pattern, and the checks of what a caller passes for them."""

import operator
from typing import Any, NamedTuple

import numpy as np

# Indices and iteration counts must be below this, so that adding a step cannot overflow an int64.
INDEX_LIMIT = 1 << 62
#: LLVM's fast-math flags. `fastmath=True` means all of them.
FASTMATH_FLAGS = frozenset({"afn", "arcp", "contract", "ninf", "nnan", "nsz", "reassoc"})
#: The operations that give an index with their value, and the plain operation of each.
LOCATING_OPS = {"minloc": "min", "maxloc": "max"}

_OP_NAMES = {name: name for name in ("sum", "product", "min", "max", *LOCATING_OPS)}
_OP_NAMES["prod"] = "product"


class PatternOptions(NamedTuple):
    """The options of a launch, apart from its name, extent, body, arguments and space."""

    kind: str  # "for", "reduce" or "scan"
    op: str | tuple[str, ...] = ""
    dtype: Any = None
    outputs: int = 0  # how many of the launch's values are outputs; they come before the arguments
    inclusive: bool = False
    schedule: str = "static"
    chunk: int = 0  # in iterations; 0 if the caller gave none
    fastmath: bool | frozenset[str] = False
    cache: bool = False
    shape: tuple[int, ...] = ()  # of the result, if that is an array

    @property
    def is_chunked(self) -> bool:
        """Whether a thread can get several ranges of iterations."""
        return self.schedule == "dynamic" or self.chunk > 0

    def without_sizes(self) -> "PatternOptions":
        """Return the options that determine the kernel. One kernel serves all sizes."""
        chunk = int(self.is_chunked)
        return self._replace(chunk=chunk, shape=(1,) * len(self.shape))


def checked_extras(
    schedule: Any, chunk: Any, fastmath: Any, cache: Any, shape: Any = None
) -> tuple[Any, ...]:
    """Check these options, and return them as the last five fields of `PatternOptions`."""
    if not isinstance(schedule, str) or schedule not in ("static", "dynamic"):
        raise ValueError(f"schedule must be 'static' or 'dynamic', not {schedule!r}")
    if chunk is not None:
        if not hasattr(chunk, "__index__"):
            raise TypeError(f"chunk must be a whole number of iterations, not {chunk!r}")
        if chunk < 1:
            raise ValueError(f"chunk must be at least 1, or None for the default, not {chunk}")
        chunk = min(operator.index(chunk), INDEX_LIMIT)
    if not isinstance(cache, bool | np.bool_):
        raise TypeError(f"cache must be True or False, not {cache!r}")
    shape = () if shape is None else _checked_shape(shape)
    return schedule, chunk or 0, _checked_fastmath(fastmath), bool(cache), shape


def _checked_fastmath(fastmath: Any) -> bool | frozenset[str]:
    if isinstance(fastmath, bool | np.bool_):
        return bool(fastmath)
    if not isinstance(fastmath, set | frozenset) or not fastmath <= FASTMATH_FLAGS | {"fast"}:
        raise ValueError(
            "fastmath must be True, False, or a set of some of "
            f"{', '.join(map(repr, sorted(FASTMATH_FLAGS)))}, not {fastmath!r}"
        )
    return "fast" in fastmath or frozenset(fastmath) or False


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be a count or a tuple of counts, not {shape!r}") from None
    if not sizes or min(sizes) < 1:
        raise ValueError(f"shape must have one axis or more, and none empty, not {shape!r}")
    return sizes


def checked(options: PatternOptions) -> PatternOptions:
    """Check `op` and `dtype`, and return the options in a standard, hashable form."""
    if options.kind == "for":
        return options
    dtype: Any
    if isinstance(options.dtype, tuple | list):
        dtype = tuple(map(_dtype_string, options.dtype))
    else:
        dtype = _dtype_string(options.dtype)
    op = _checked_op(options.op)
    if options.kind == "scan" and op in LOCATING_OPS:
        plain_op = LOCATING_OPS[op]
        raise ValueError(f"a scan cannot compute {op}; use op={plain_op!r}, or parallel_reduce")
    if options.shape:
        if op in LOCATING_OPS or isinstance(op, tuple):
            raise ValueError(f"with shape, op must be 'sum', 'product', 'min' or 'max', not {op!r}")
        if isinstance(dtype, tuple) or options.outputs > 1:
            raise ValueError("with shape, the result is one array: dtype and out cannot be tuples")
    return options._replace(op=op, dtype=dtype, inclusive=bool(options.inclusive))


def _checked_op(op: Any) -> str | tuple[str, ...]:
    """Return `op`, one name or a tuple of names, in the standard spelling."""
    several = isinstance(op, tuple | list) and len(op) > 0
    names = op if several else [op]
    for name in names:
        if not isinstance(name, str) or name not in _OP_NAMES:
            raise ValueError(
                "op must be 'sum', 'product', 'min', 'max', 'minloc' or 'maxloc', or a tuple of "
                f"them, not {op!r}"
            )
    return tuple(_OP_NAMES[name] for name in op) if several else _OP_NAMES[op]


def _dtype_string(dtype: Any) -> str | None:
    return None if dtype is None else np.dtype(dtype).str
