"""Compiling a kernel or a device function, as a row like those of numba's CPU target."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kprof.integrations.numba.compilation import _noting_hits, _noting_overloads, _timed
from kprof.integrations.numba.identity import Identity, identify
from kprof.tracefile import layout as fmt


def _if_new(dispatcher: Any, types: Any = None, *rest: Any) -> Identity | None:
    """Type inference asks for every callee, compiled or not."""
    known = isinstance(types, tuple) and types in dispatcher.overloads
    return None if known or dispatcher.specialized else identify(dispatcher)


MAKERS: dict[str, Callable[[Any], Any]] = {
    # A kernel counts as compiled only if it adds an overload, and not if it waits for a thread.
    "kernel": partial(_timed, identify_job=_if_new, flags=fmt.END_CONTINUED),
    "callee": partial(_timed, identify_job=_if_new, flags=0),
    "overload": _noting_overloads,
    "cache": _noting_hits,
}
