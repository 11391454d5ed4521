"""Records numba's start-up as a span of its own.

Before numba first compiles a function or loads one from its cache, it imports its implementations
of Python and NumPy, loads its extensions and compiles its runtime. That takes far longer than
loading the function. kprof runs the same steps just before it begins that function's spans.
"""

import contextlib

from numba.core import entrypoints
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from kprof.common.compiled_code import NUMBA_STARTUP
from kprof.core.backend import engine
from kprof.tracefile import layout as fmt

_is_starting = False  # on some thread, and under kprof's span


def start_numba() -> None:
    """Start numba's CPU compiler inside a span, unless it has started already.

    Call this only when numba is about to compile or load a function. A second thread waits for the
    first, inside a span of its own.
    """
    global _is_starting
    if getattr(rtsys, "_init", True) and not _is_starting:
        return
    span = engine.Span(fmt.COMPILE, NUMBA_STARTUP, 0, "", 0)
    span.__enter__()
    try:
        # If a step fails, numba is about to repeat it, and reports the error itself.
        with global_compiler_lock, contextlib.suppress(Exception):
            # An extension may compile a function while it loads, which brings this thread back.
            if not _is_starting:
                try:
                    _is_starting = True
                    entrypoints.init_all()
                    cpu_target.typing_context.refresh()
                    cpu_target.target_context.refresh()
                finally:
                    _is_starting = False
    finally:
        span._exit_with_flags(fmt.END_CONTINUED)  # it is not counted as a compilation
