"""Records the compilation of kernels and device functions, as is done for numba's CPU target."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from kprof.integrations.numba.compilation import (
    counting_overloads,
    marking_cache_hits,
    with_compile_span,
)
from kprof.integrations.numba.explanations import note_overload
from kprof.integrations.numba.identity import Identity, identify
from kprof.tracefile import layout as fmt


def _identify_if_new_signature(dispatcher: Any, types: Any = None, *rest: Any) -> Identity | None:
    """Return None if the signature is compiled already: type inference asks in either case."""
    is_compiled = isinstance(types, tuple) and types in dispatcher.overloads
    return None if is_compiled or dispatcher.specialized else identify(dispatcher)


def _noting_signatures(add_overload: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(add_overload)
    def note_and_add(dispatcher: Any, kernel: Any, types: Any) -> Any:
        note_overload(dispatcher, types)
        return add_overload(dispatcher, kernel, types)

    return counting_overloads(note_and_add)


#: For each role in `adapter.compile_points()`, a function that wraps the original method.
COMPILE_WRAPPERS: dict[str, Callable[[Any], Any]] = {
    # A kernel counts as compiled only if it adds an overload, and not if it only waits while
    # another thread compiles it.
    "kernel": partial(
        with_compile_span, get_identity=_identify_if_new_signature, flags=fmt.END_CONTINUED
    ),
    "callee": partial(with_compile_span, get_identity=_identify_if_new_signature, flags=0),
    "overload": _noting_signatures,
    "cache": marking_cache_hits,
}
