"""Makes kprof's annotations work inside compiled code.

numba calls `init`, through its `numba_extensions` entry point, before it first compiles or loads
cached code. Unlike a recording's hooks, these are never removed, because compiled code outlives any
recording. They change nothing in a function that does not use kprof.

An annotation passes through these modules in turn:

- `frontend` hooks the step in which numba turns bytecode into IR.
- `decorators` finds the bare function, if numba was given the wrapper of a kprof decorator.
- `with_blocks` replaces kprof's `with` blocks in the bytecode by plain calls.
- `rewrite` replaces each use of kprof in the IR by a call of a `sites.Site`.
- `lowering` generates the machine code for that call.
- `symbols` binds the names in that code to libkprof.

Beside these, `loop_lifting` keeps loops in object mode as fast as they are without annotations,
`cfuncs` annotates a cfunc, and `without_kprof` lets cached code load once kprof is uninstalled.
"""

import os
from contextlib import AbstractContextManager

from kprof.integrations.mismatch import tolerating_mismatch

#: The symbols of libkprof that compiled code refers to. _native/lib/compiled.h declares them.
SYMBOLS = tuple(
    f"kprof_v1_{name}"
    for name in ("enabled", "watchers", "begin", "end", "push", "unwind", "pop", "mark")
)


def is_enabled() -> bool:
    """Whether annotations are compiled in. KPROF_JIT=0 removes them from compiled code."""
    return os.environ.get("KPROF_JIT") != "0"


def tolerating_numba_mismatch() -> AbstractContextManager[None]:
    """Guard a step that every function goes through, so that unannotated ones still compile."""
    return tolerating_mismatch("numba", "annotations inside compiled code may not compile")


def init() -> None:
    """Install the extension. Cached code refers to this function by name, so it must not move."""
    # numba would report an exception as a warning, which the program's filters can make an error.
    enabled = is_enabled()
    with tolerating_mismatch("numba", "parallel loops and numba's arrays may not be recorded"):
        from kprof.integrations.numba.jit import symbols

        symbols.register(enabled)  # first: cached code would crash without them
    with tolerating_numba_mismatch():
        from kprof.integrations.numba.jit import frontend

        frontend.install(enabled)
