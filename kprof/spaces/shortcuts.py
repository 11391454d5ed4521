"""The path that a repeated launch on the host takes.

A shortcut is straight-line code, written for one form of launch: it tests that the form is the
same, and calls the kernel. Whatever is new or wrong misses, and is left to `Request`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba._dispatcher import compute_fingerprint

from kprof.core.backend import engine
from kprof.spaces.arguments import LIMIT
from kprof.spaces.bodies.reader import Inlined
from kprof.spaces.source import define, indented, listed
from kprof.spaces.view import View
from kprof.spaces.work import Work

MISS = object()
_ONE_DIGIT = (1 << 30) - 1  # Python compares such ints faster
MOST_FORMS = 16  # for one body
MOST_NAMES = (
    256  # for one form: a kernel's name, or the work that it declares, can be new at each launch
)

#: By the id of the body's code. Each takes the job, name, extent, body, arguments and space.
known: dict[int, tuple[Callable[..., Any], ...]] = {}


class _Calls(dict[str | Work, Callable[..., Any]]):
    """A kernel with its span, by name."""

    def __init__(self, bind: Callable[[str | Work], Callable[..., Any]]) -> None:
        self._bind = bind

    def __missing__(self, name: str | Work) -> Callable[..., Any]:
        if len(self) >= MOST_NAMES:
            self.clear()
        return self.setdefault(name, self._bind(name))


def add(
    code: Any,
    job: Any,
    extent: Any,
    values: Sequence[Any],
    space: Any,
    reading: Inlined,
    bind: Callable[[str | Work], Callable[..., Any]],
    scalar: type | None,
) -> None:
    """Add a shortcut for launches like this one. `values` end with the captured data."""
    given = [f"given{k}" for k in range(len(values) - len(reading.variables))]
    names = given + reading.variables
    # To NumPy, None and float64 are equal dtypes.
    kinds = (
        "kinds(job[2]) == KINDS" if job[2:] and type(job[2]) is tuple else "type(job[2]) is KINDS"
    )
    same_job = "job is JOB" if job[0] == "for" else f"(job is JOB or job == JOB and {kinds})"
    tests = ["(type(name) is str or type(name) is Work)", same_job]
    tests.append("space is None" if space is None else f"space.dev_id == {space.dev_id}")
    # A view in place of an array, or the reverse, would miss anyway, but by a costly exception.
    first = next((at for at, v in enumerate(values) if isinstance(v, View | np.ndarray)), None)
    tests += [] if first is None else [f"type({names[first]}) is FIRST"]
    passed, unwrap = [], []
    for name, value in zip(names, values, strict=True):
        if is_view := isinstance(value, View):
            tests += [f"{name}._vote == {value._vote}"] * (space is None)
            unwrap.append(f"{name}_array = {name}._on_host")
        passed.append(f"{name}_array" if is_view else name)
    arrays = tuple(value._on_host if isinstance(value, View) else value for value in values)
    if not (form := _extent_form(extent)) or not (fingerprint := _fingerprint(arrays)):
        return
    unpack, extent_tests, bounds = form
    # It is found by the body's code, so need not test that.
    reads = [line for line in reading.lines if "(body.__code__ is " not in line]
    lines = [
        "def shortcut(job, name, extent, body, given, space):",
        "    try:",
        f"        ({listed(given)}) = given",
        *indented(reads + unpack, 2),
        f"        if not ({' and '.join(tests + extent_tests)}): return MISS",
        *indented(unwrap, 2),
        f"        if not have_forms(FORMS, {listed(passed)}):",
        f"            if fingerprint(({listed(passed)})) != {fingerprint!r}: return MISS",
        "    except Exception:",
        "        return MISS",
        f"    return {'scalar' if scalar else ''}(calls[name]({listed([*bounds, *passed])}))",
    ]
    scope = reading.scope | {"MISS": MISS, "CHANGED": MISS, "fingerprint": compute_fingerprint}
    scope |= {"JOB": job, "calls": _Calls(bind), "keeps_its_id": code, "Work": Work}
    scope |= {"have_forms": engine.have_forms, "FORMS": _forms(arrays)}
    scope["FIRST"] = None if first is None else type(values[first])
    scope |= {"scalar": scalar, "kinds": _kinds, "KINDS": _kinds(job[2]) if job[2:] else None}
    known[id(code)] = (define(lines, "shortcut", scope), *known.get(id(code), ()))[:MOST_FORMS]


def _kinds(dtype: Any) -> Any:
    return tuple(map(type, dtype)) if type(dtype) is tuple else type(dtype)


def _extent_form(extent: Any) -> tuple[list[str], list[str], list[str]] | None:
    """Return the statements and tests for an extent like this one, and the source of its bounds."""
    several = type(extent) in (tuple, list)
    dimensions = extent if several else [extent]
    names = [f"e{d}" for d in range(len(dimensions))] if several else ["extent"]
    unpack = [f"({listed(names)}) = extent"] * several
    tests, bounds = ["type(extent) in (tuple, list)"] * several, []
    for name, each in zip(names, dimensions, strict=True):
        if type(each) is range:
            ends = (f"-{LIMIT} < {name}.{end} < {LIMIT}" for end in ("start", "stop", "step"))
            tests += [f"type({name}) is range", *ends]
            bounds += [f"{name}.start", f"len({name})", f"{name}.step"]
        elif type(each) is int or type(each).__name__ == "int64":
            tests += [f"type({name}) is {type(each).__name__}", f"{name} >= 0"]
            tests += [f"({name} < {_ONE_DIGIT} or {name} < {LIMIT})"]
            bounds += ["0", name if type(each) is int else f"int({name})", "1"]
        else:
            return None
    return unpack, tests + [f"{' * '.join(bounds[1::3])} < {LIMIT}"] * several, bounds


def _forms(values: tuple[Any, ...]) -> tuple[tuple[Any, ...], ...] | None:
    """Return a quicker test than the fingerprint, if the values are plain arrays and numbers."""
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
    """Return what stands for the values' types, if anything does."""
    try:
        return None if _has_huge_int(values) else bytes(compute_fingerprint(values))
    except (NotImplementedError, TypeError, ValueError):  # as for a typed list
        return None


def _has_huge_int(value: Any) -> bool:
    """numba gives such an int another type, but the same fingerprint."""
    if isinstance(value, tuple):
        return any(map(_has_huge_int, value))
    return isinstance(value, int) and value.bit_length() > 63
