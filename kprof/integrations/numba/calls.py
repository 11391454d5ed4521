"""Records each call from Python into a numba function as a kernel span."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import numpy.ma  # numba would import it inside the first call that takes an array
from numba.core.registry import CPUDispatcher
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.np.ufunc.parallel import ParallelGUFuncBuilder, ParallelUFuncBuilder
from numba.stencils.stencil import StencilFunc

from kprof.common.devices import SERIAL, THREADS
from kprof.core.backend import engine
from kprof.core.naming import qualified_name
from kprof.integrations.numba.identity import identify
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

_UFUNC_METHODS = {
    "reduce": fmt.REDUCE,
    "reduceat": fmt.REDUCE,
    "accumulate": fmt.SCAN,
    "outer": fmt.FOR,
    "at": fmt.FOR,
}


def install(patches: Patches) -> None:
    """Patch every kind of numba callable. `patches.undo()` restores them."""
    for owner in (CPUDispatcher, DUFunc, GUFunc, StencilFunc):
        _hook(patches, owner, "__call__", fmt.FOR, "")
    for method, category in _UFUNC_METHODS.items():
        _hook(patches, DUFunc, method, category, f".{method}")
    # target="parallel" gives a plain NumPy ufunc, which has no class of numba's to hook.
    for builder in (ParallelUFuncBuilder, ParallelGUFuncBuilder):
        patches.wrap(builder, "build_ufunc", _intercepting)
    _intercept_existing_ufuncs()
    patches.on_undo(engine.end_intercepts)


def _hook(patches: Patches, owner: type, method: str, category: int, suffix: str) -> None:
    """Patch a method so that each call is a span, named for the function plus `suffix`."""
    spans = _SpanCache(category, suffix)
    patches.wrap(owner, method, lambda original: engine.hook(original, spans.by_id, spans.create))
    patches.on_undo(spans.close)


class _SpanCache:
    """One reusable span for each numba function that has been called, until it is freed.

    The engine's hook looks in `by_id`, which is keyed by `id(function)`, and calls `create` if
    there is no entry.
    """

    def __init__(self, category: int, suffix: str) -> None:
        self.by_id: dict[int, engine.Span | None] = {}
        self._weak_references: dict[int, weakref.ref[Any]] = {}
        self._category, self._suffix = category, suffix
        self._closed = False

    def create(self, function: Any, *args: Any) -> engine.Span | None:
        """Create and store the span for `function`. Return None to leave the call unrecorded."""
        if self._closed:
            return None
        key = id(function)
        try:
            self._weak_references[key] = weakref.ref(function, functools.partial(self._forget, key))
            name, file, line, _ = identify(function, args)
            dev_id = THREADS if _is_parallel(function) else SERIAL
        except (AttributeError, LookupError, TypeError):  # an unusual subclass: just run it
            return None
        span = engine.Span(self._category, name + self._suffix, dev_id, file, line, -1, -1, key)
        self.by_id[key] = span
        return span

    def close(self) -> None:
        """Stop recording calls, even if another tool's wrapper keeps the hook installed."""
        self._closed = True
        self.by_id.clear()
        self._weak_references.clear()

    def _forget(self, key: int, _: object) -> None:
        self.by_id.pop(key, None)
        self._weak_references.pop(key, None)


def _is_parallel(function: Any) -> bool:
    option = getattr(function, "targetoptions", {}).get("parallel", False)
    return isinstance(option, dict) or bool(getattr(option, "enabled", option))


def _intercepting(build_ufunc: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a builder's `build_ufunc`, so that calls of each new ufunc are recorded."""

    @functools.wraps(build_ufunc)
    def build_and_intercept(builder: Any) -> Any:
        ufunc = build_ufunc(builder)
        _intercept(ufunc, *identify(builder)[:3])
        return ufunc

    return build_and_intercept


def _intercept(ufunc: np.ufunc, name: str, file: str, line: int) -> None:
    engine.intercept(ufunc, engine.Span(fmt.FOR, name, THREADS, file, line, -1, -1, id(ufunc)))


def _intercept_existing_ufuncs() -> None:
    """Search modules' globals for parallel ufuncs that were built before recording began."""
    if not sys.modules["numba.np.ufunc.parallel"]._is_initialized:
        return  # building a parallel ufunc starts numba's threads, so there are none
    # sys.modules is in the order in which imports finished, apart from __main__. So the module that
    # defines a ufunc comes before those that import it, and gives it its name.
    for module_name, module in sorted(sys.modules.copy().items(), key=lambda m: m[0] == "__main__"):
        if type(module) is not ModuleType:
            continue
        members = vars(module)
        for value in [value for value in list(members.values()) if type(value) is np.ufunc]:
            # Only ufuncs that numba built refer to one of its _UFuncCleaner objects.
            if any(
                type(referent).__name__ == "_UFuncCleaner" for referent in gc.get_referents(value)
            ):
                file = str(members.get("__file__") or "")
                _intercept(value, qualified_name(module_name, value.__name__), file, 0)
