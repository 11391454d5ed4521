"""Sources of events in an unmodified program. Each is hooked only once the program imports it."""

import sys
from types import ModuleType

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches

_users = 0  # recordings that want the hooks
_patches = Patches()


def attach() -> None:
    global _users
    with sinks.lock:
        _users += 1
        first = _users == 1
    if first:
        when_imported("numba", _hook_numba)


def detach() -> None:
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            when_imported("numba", None)
            _patches.undo()


def note_versions() -> None:
    """Write the versions of the libraries that are loaded into the trace."""
    for name in ("numpy", "numba"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            engine.write_meta(f"version:{name}", str(version))


def _hook_numba(numba: ModuleType) -> None:
    from kprof.integrations.numba import calls, compilation, loops

    with sinks.lock:
        if _users and not _patches:
            calls.install(_patches)
            compilation.install(_patches)
            loops.install(_patches)
    note_versions()
