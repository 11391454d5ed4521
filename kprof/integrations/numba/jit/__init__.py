"""Annotations inside compiled code.

numba calls `init`, through its `numba_extensions` entry point, before it first compiles or loads
cached code. Unlike a recording's hooks, these stay: compiled code outlives any recording. They
change nothing in a function that does not use kprof.
"""

import os


def is_enabled() -> bool:
    return os.environ.get("KPROF_JIT") != "0"


def init() -> None:
    from kprof.integrations.numba.jit import frontend, symbols

    enabled = is_enabled()
    symbols.register(enabled)  # first: cached code would crash without them
    frontend.install(enabled)
