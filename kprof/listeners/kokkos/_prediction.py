"""Predicting whether a call of a numba function will compile it, or load it from the cache.

A false yes would cost the tool the time of that call, so in any doubt the answer is no.
"""

import sys
from collections.abc import Callable
from typing import Any

from kprof.common.bounded import BoundedDict
from kprof.core.backend import engine


class CompilationPredictor:
    """Looks at the call whose begin event is being delivered."""

    def __init__(self) -> None:
        # The kinds of call that have been made: the dispatcher's id, and numba's fingerprint of
        # the arguments' types. Only a new kind needs the full check, which is slow.
        self._seen: BoundedDict[tuple[int, bytes, tuple[str, ...]], None] = BoundedDict()

    def predict(self) -> Callable[[], bool] | None:
        """Return None if the call will not compile.

        Otherwise return a function to call after each compilation, which says whether more follow.
        """
        registry = sys.modules.get("numba.core.registry")
        if registry is None or (call := engine.current_call()) is None:
            return None
        # Compilations are events only while a recording has hooked numba.
        if not hasattr(registry.CPUDispatcher._compile_for_args, "__wrapped__"):
            return None
        function, args, kwargs = call
        try:
            if not isinstance(function, registry.CPUDispatcher):
                return _predict_for_ufunc_or_stencil(function)
            if not self._needs_overload(function, args, kwargs):
                return None
        except Exception:  # arguments that numba cannot type, which it is about to report itself
            return None
        count = len(function.overloads)
        return lambda: len(function.overloads) == count

    def _needs_overload(
        self, dispatcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        if not dispatcher._can_compile:  # it has been declared with all of its signatures
            return False
        if not dispatcher.overloads:
            return True
        numba = sys.modules["numba"]
        fingerprint = numba._dispatcher.compute_fingerprint((*args, *kwargs.values()))
        key = (id(dispatcher), fingerprint, tuple(kwargs))
        if key in self._seen:
            return False
        self._seen.put(key, None)

        keyword_types = {name: numba.typeof(value) for name, value in kwargs.items()}
        _, types = dispatcher.fold_argument_types(list(map(numba.typeof, args)), keyword_types)
        star_types = (numba.types.StarArgTuple, numba.types.StarArgUniTuple)
        # In these cases, the keys of `overloads` are not simply the types of the arguments.
        is_unusual = (
            any(result.objectmode for result in dispatcher.overloads.values())
            or any(isinstance(one, star_types) for one in types)
            or any(
                isinstance(one, numba.types.Literal) for key in dispatcher.overloads for one in key
            )
        )
        return not is_unusual and tuple(types) not in dispatcher.overloads


def _predict_for_ufunc_or_stencil(function: Any) -> Callable[[], bool] | None:
    """Do the work of `predict` for numba's other callables. A ufunc counts at its first call."""
    numba = sys.modules["numba"]
    if isinstance(function, numba.np.ufunc.dufunc.DUFunc) and not function.types:
        return lambda: not function.types
    if isinstance(function, numba.np.ufunc.gufunc.GUFunc):
        signatures = function.gufunc_builder._sigs
        # One compilation adds the signature, and one more builds the ufunc.
        after_adding = iter([True])
        return None if signatures else lambda: not signatures or next(after_adding, False)
    if isinstance(function, numba.stencils.stencil.StencilFunc):  # it compiles at every call
        return lambda: False
    return None
