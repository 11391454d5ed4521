"""Noticing that a span ends before its work is done, as with JAX's arrays and Dask's collections.

Waiting would change how the program overlaps its work. So kprof only notes the span in the trace,
and the report then calls its time a launch time, and gives it no rate.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from kprof.core.annotations import KERNEL_CATEGORIES, Annotation
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

_MAX_VALUES = 16  # how many of the values in a result are looked at
#: How many spans' names are remembered, since a program may never repeat one. Forgetting a name
#: costs only a repeated note or check.
MAX_NAMES = 10_000

#: Each takes a span and one value that its call returned. If the value's work is still to come, it
#: returns the reason, such as `layout.DASK_GRAPH`.
_checks: list[Callable[[Annotation, Any], str | None]] = []
_noted: set[tuple[int, int, int, str]] = set()  # by pid, epoch, category and name


def add_check(check: Callable[[Annotation, Any], str | None]) -> None:
    """From now on, apply `check` to what annotated functions return."""
    _checks.append(check)
    Annotation._check_result = _check_result
    engine.set_result_check(_check_result)


def note(span: Annotation, reason: str) -> None:
    """Write in the trace that `span` ended before its work. Each recording needs that only once."""
    key = (os.getpid(), engine.live_epoch(), span._category, span._name)
    if key not in _noted:
        if len(_noted) >= MAX_NAMES:
            _noted.clear()
        _noted.add(key)
        kind = fmt.category_name(span._category)
        engine.write_meta(f"{fmt.LAUNCH_ONLY_KEY_PREFIX}{kind}:{span._name}", reason)


def watch_dask(dask: ModuleType) -> None:
    """Notice kernels that return a Dask collection. A region may well be meant to build one."""

    def check(span: Annotation, value: Any) -> str | None:
        is_lazy = (
            span._category in KERNEL_CATEGORIES.values()
            and hasattr(type(value), "__dask_graph__")
            and dask.is_dask_collection(value)  # an xarray has that method even without Dask
        )
        return fmt.DASK_GRAPH if is_lazy else None

    add_check(check)


def _check_result(span: Annotation, result: Any) -> None:
    """Look at the first values in what a timed call returned. Its span is still open."""
    if not (isinstance(span, Annotation) and engine.live_epoch()):
        return
    values = [result]
    for value in values:  # breadth first: the list grows as the loop runs
        cls, room = type(value), _MAX_VALUES - len(values)
        if issubclass(cls, dict):
            values += _first(dict.values(value), room)
        elif issubclass(cls, tuple | list):
            values += (tuple if issubclass(cls, tuple) else list).__getitem__(value, slice(room))
        elif dataclasses.is_dataclass(cls):
            values += _first(getattr(value, "__dict__", {}).values(), room)
        else:
            for check in _checks:
                if reason := check(span, value):
                    note(span, reason)
                    return


def _first(values: Iterable[Any], count: int) -> list[Any]:
    """Return the first of a dictionary's values, or none if another thread is resizing it."""
    try:
        return list(itertools.islice(values, count))
    except RuntimeError:
        return []
