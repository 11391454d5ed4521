"""A kprof decorator below numba's: numba compiles the bare function, with a span around its body.

numba is given the decorator's wrapper, whose own code cannot be compiled.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from numba.core import errors
from numba.core.bytecode import ByteCode
from numba.core.caching import Cache

from kprof.core import wrapping
from kprof.core.annotations import Annotation
from kprof.core.wrapping.function_wrappers import is_wrapper_code
from kprof.integrations.numba.jit import tolerating_numba_mismatch
from kprof.integrations.patches import Patches

_SPANS = "_kprof_spans"  # an attribute of numba's FunctionIdentity
# The modules of numba that compile a whole function for the CPU. The others compile the code for
# one element of a ufunc or a stencil, where a span would cost more than the work, or for a GPU.
_FUNCTION_COMPILERS = ("numba.core.dispatcher", "numba.core.inline_closurecall", "numba.pycc.")
_OTHER_COMPILERS = ("numba.np.ufunc.", "numba.stencils.", "numba.cuda.")


def install() -> None:
    """Hook the key under which numba caches a function."""
    Patches().wrap(Cache, "_index_key", _keyed_by_bare_function)


def unwrap(bytecode: Any) -> tuple[Any, list[Annotation]]:
    """Return the bytecode to compile, and the spans of the function's decorators, outermost first.

    For a decorated function, this points `bytecode.func_id` at the bare one.
    """
    identity = bytecode.func_id
    function, spans = _without_decorators(identity.func)
    if function is not identity.func and (not spans or _is_compiling_whole_function()):
        identity.func, identity.code = function, function.__code__
        setattr(identity, _SPANS, spans)  # numba may interpret the same bytecode again
    if is_wrapper_code(identity.code):
        raise errors.TypingError(
            f"{identity.func_qualname} has a kprof decorator below numba's, which does not work "
            "for a generator, a ufunc, a stencil or a GPU kernel. Swap them: put @kprof.region or "
            "@kprof.kernel first, above numba's decorator"
        )
    if not hasattr(identity, _SPANS):
        return bytecode, []
    return ByteCode(identity), getattr(identity, _SPANS)


def _without_decorators(function: Any) -> tuple[Any, list[Annotation]]:
    spans = []
    while (parts := wrapping.annotated_parts(function)) and inspect.isfunction(parts[1]):
        if parts[0]._is_compiled:
            spans.append(parts[0])
        function = parts[1]
    return function, spans


def _is_compiling_whole_function() -> bool:
    """Whether the innermost compiler on the stack is one of `_FUNCTION_COMPILERS`.

    numba does not tell its front end what the code is for. Nor can those compilers be hooked, since
    numba loads its extensions only when the first of them is already running.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_FUNCTION_COMPILERS + _OTHER_COMPILERS):
            return module.startswith(_FUNCTION_COMPILERS)
        frame = frame.f_back
    return False


def _keyed_by_bare_function(index_key: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the cache's key function, which hashes a pickle of the function's closure.

    A wrapper's closure has the bare function, whose pickle can differ from run to run.
    """

    @functools.wraps(index_key)
    def key_with_spans(cache: Any, *args: Any, **kwargs: Any) -> Any:
        spans: list[Annotation] = []
        with tolerating_numba_mismatch():
            function, spans = _without_decorators(cache._py_func)
            if function is not cache._py_func:
                cache = copy.copy(cache)
                cache._py_func = function
        key = index_key(cache, *args, **kwargs)
        details = [(span._category, span._name, span._bytes, span._flops) for span in spans]
        return (*key, *details) if details else key

    return key_with_spans
