"""The fast path for a repeated launch on the host.

A shortcut is a generated function for one form of launch: one body, set of options, kind of extent,
space and set of argument types. It tests that a launch has that form, and calls the kernel. For
anything new or wrong it returns MISS, and the launch goes to `plans.LaunchRequest`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba._dispatcher import compute_fingerprint

from kprof.core.backend import engine
from kprof.spaces.bodies.reader import ReaderSource
from kprof.spaces.codegen import comma_list, define, indented
from kprof.spaces.options import INDEX_LIMIT
from kprof.spaces.view import View
from kprof.spaces.work import DeclaredWork

MISS = object()
_ONE_DIGIT = (1 << 30) - 1  # CPython stores ints up to this in one digit, and compares them faster
MAX_SHORTCUTS = 16  # for one body
MAX_NAMES = 256  # for one shortcut; the name or the declared work can be new at each launch

#: The shortcuts of each body, newest first, by the id of its code object. Each is called with the
#: options, name, extent, body, arguments and space.
shortcuts_by_body: dict[int, tuple[Callable[..., Any], ...]] = {}


class _CallsByName(dict[str | DeclaredWork, Callable[..., Any]]):
    """For each name, a function that calls one kernel inside a span of that name."""

    def __init__(self, bind: Callable[[str | DeclaredWork], Callable[..., Any]]) -> None:
        self._bind = bind

    def __missing__(self, name: str | DeclaredWork) -> Callable[..., Any]:
        if len(self) >= MAX_NAMES:
            self.clear()
        return self.setdefault(name, self._bind(name))


def add_shortcut(
    code: Any,
    options: Any,
    extent: Any,
    values: Sequence[Any],
    space: Any,
    reader: ReaderSource,
    bind: Callable[[str | DeclaredWork], Callable[..., Any]],
    scalar: type | None,
) -> None:
    """Add a shortcut for launches like this one, unless its extent or values are too unusual.

    `code` is the body's code object. `values` are the outputs, the arguments and then the captured
    data, which `reader` reads. `bind(name)` returns a function that runs the kernel. The kernel's
    result is converted to the type `scalar`, if there is one.
    """
    arrays = tuple(value._on_host if isinstance(value, View) else value for value in values)
    extent_source = _extent_source(extent)
    fingerprint = _fingerprint(arrays)
    if not extent_source or not fingerprint:
        return
    unpack_extent, extent_tests, bounds = extent_source

    given = [f"given{k}" for k in range(len(values) - len(reader.variables))]
    names = given + reader.variables
    tests = ["(type(name) is str or type(name) is Work)", _options_test(options)]
    tests.append("space is None" if space is None else f"space.dev_id == {space.dev_id}")
    # A view in place of an array, or the reverse, would miss anyway, but through a slow exception.
    first_array_type = None
    for name, value in zip(names, values, strict=True):
        if isinstance(value, View | np.ndarray):
            first_array_type = type(value)
            tests.append(f"type({name}) is FIRST_ARRAY_TYPE")
            break

    passed, unwrap_views = [], []
    for name, value in zip(names, values, strict=True):
        if isinstance(value, View):
            if space is None:  # then the views choose the space
                tests.append(f"{name}._chosen_dev_id == {value._chosen_dev_id}")
            unwrap_views.append(f"{name}_array = {name}._on_host")
            passed.append(f"{name}_array")
        else:
            passed.append(name)

    # The shortcut is looked up by the body's code, so it need not test that again.
    read_captures = [line for line in reader.lines if "(body.__code__ is " not in line]
    lines = [
        "def shortcut(options, name, extent, body, given, space):",
        "    try:",
        f"        ({comma_list(given)}) = given",
        *indented(read_captures + unpack_extent, 2),
        f"        if not ({' and '.join(tests + extent_tests)}): return MISS",
        *indented(unwrap_views, 2),
        f"        if not have_forms(FORMS, {comma_list(passed)}):",
        f"            if fingerprint(({comma_list(passed)})) != {fingerprint!r}: return MISS",
        "    except Exception:",
        "        return MISS",
        f"    return {'scalar' if scalar else ''}(calls[name]({comma_list([*bounds, *passed])}))",
    ]
    scope = reader.scope | {
        "MISS": MISS,
        "CHANGED": MISS,
        "OPTIONS": options,
        "DTYPE_TYPES": _dtype_types(options[2]) if len(options) > 2 else None,
        "FIRST_ARRAY_TYPE": first_array_type,
        "FORMS": _forms(arrays),
        "Work": DeclaredWork,
        "calls": _CallsByName(bind),
        "dtype_types": _dtype_types,
        "fingerprint": compute_fingerprint,
        "have_forms": engine.have_forms,
        "scalar": scalar,
        "code": code,  # keeps the code object alive, so that its id is not reused
    }
    older = shortcuts_by_body.get(id(code), ())
    shortcuts_by_body[id(code)] = (define(lines, "shortcut", scope), *older)[:MAX_SHORTCUTS]


def _options_test(options: tuple[Any, ...]) -> str:
    """Return the source of a test that a launch has these options."""
    if len(options) == 1:  # the default options of parallel_for
        return "options is OPTIONS"
    # `==` is not enough, because NumPy says that the dtype float64 equals None.
    if type(options[2]) is tuple:
        same_types = "dtype_types(options[2]) == DTYPE_TYPES"
    else:
        same_types = "type(options[2]) is DTYPE_TYPES"
    return f"(options is OPTIONS or options == OPTIONS and {same_types})"


def _dtype_types(dtype: Any) -> Any:
    """Return the Python type of the `dtype` option, or of each item if it is a tuple."""
    return tuple(map(type, dtype)) if type(dtype) is tuple else type(dtype)


def _extent_source(extent: Any) -> tuple[list[str], list[str], list[str]] | None:
    """Return source code that handles extents of the same kind as this one, or None.

    The three lists are the statements that unpack the extent, the tests that it must pass, and the
    expressions for each dimension's start, count and step.
    """
    several = type(extent) in (tuple, list)
    if several:
        dimensions = extent
        names = [f"e{d}" for d in range(len(extent))]
        unpack = [f"({comma_list(names)}) = extent"]
        tests = ["type(extent) in (tuple, list)"]
    else:
        dimensions = [extent]
        names = ["extent"]
        unpack = []
        tests = []
    bounds = []
    for name, dimension in zip(names, dimensions, strict=True):
        if type(dimension) is range:
            tests.append(f"type({name}) is range")
            tests += [
                f"-{INDEX_LIMIT} < {name}.{end} < {INDEX_LIMIT}"
                for end in ("start", "stop", "step")
            ]
            bounds += [f"{name}.start", f"len({name})", f"{name}.step"]
        elif type(dimension) is int or type(dimension).__name__ == "int64":
            tests += [f"type({name}) is {type(dimension).__name__}", f"{name} >= 0"]
            tests.append(f"({name} < {_ONE_DIGIT} or {name} < {INDEX_LIMIT})")
            bounds += ["0", name if type(dimension) is int else f"int({name})", "1"]
        else:
            return None
    if several:
        tests.append(f"{' * '.join(bounds[1::3])} < {INDEX_LIMIT}")
    return unpack, tests, bounds


def _forms(values: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...] | None:
    """Describe the values' types for `engine.have_forms`, which is faster than a fingerprint.

    Return None unless all are plain arrays and numbers.
    """
    forms: list[tuple[Any, ...]] = []
    for value in values:
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            forms.append((np.ndarray, value.dtype, value.ndim, value.flags.num))
        elif isinstance(value, int | float | complex | np.inexact | np.bool_) or (
            isinstance(value, np.integer) and not isinstance(value, np.timedelta64)
        ):
            forms.append((type(value),))
        else:
            return None
    return tuple(forms)


def _fingerprint(values: tuple[Any, ...]) -> bytes | None:
    """Return numba's fingerprint of the values' types, or None if it has no reliable one."""
    try:
        return None if _has_huge_int(values) else bytes(compute_fingerprint(values))
    except (NotImplementedError, TypeError, ValueError):  # as for a typed list
        return None


def _has_huge_int(value: Any) -> bool:
    """Whether `value` has an int beyond int64, whose type differs but fingerprint does not."""
    if isinstance(value, tuple):
        return any(map(_has_huge_int, value))
    return isinstance(value, int) and value.bit_length() > 63
