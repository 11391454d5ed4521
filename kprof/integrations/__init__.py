"""Sources of events in an unmodified program. Each is hooked only once the program imports it."""

import sys
from types import ModuleType
from typing import Any

from kprof.core import annotations, sinks
from kprof.core.backend import engine
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches

_users = 0  # recordings that want the hooks
_patches = Patches()
_dask_patches = Patches()


def attach() -> None:
    global _users
    with sinks.lock:
        _users += 1
        first = _users == 1
    if first:
        when_imported("numba", _hook_numba)
        when_imported("numba.cuda", _hook_cuda)
        when_imported("distributed", _hook_dask)


def detach() -> None:
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            when_imported("numba", None)
            when_imported("numba.cuda", None)
            when_imported("distributed", None)
            if hooks := sys.modules.get("kprof.integrations.cuda.hooks"):
                hooks.detach()
            _patches.undo()
            _dask_patches.undo()


def note_versions() -> None:
    """Write the versions of the libraries that are loaded into the trace."""
    for name in ("numpy", "numba", "numba_cuda"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            engine.write_meta(f"version:{name}", str(version))


def _hook_numba(numba: ModuleType) -> None:
    from kprof.integrations.numba import calls, compilation, loops

    with sinks.lock:
        if _users and not _patches:
            compilation.install(_patches)  # first: the calls' hooks wrap inherited methods
            calls.install(_patches)
            loops.install(_patches)
    note_versions()


def _hook_cuda(cuda: ModuleType) -> None:
    from kprof.integrations.cuda import compiling, hooks

    with sinks.lock:
        if _users:
            hooks.attach(compiling.MAKERS)
    note_versions()


def _hook_dask(distributed: ModuleType) -> None:
    from kprof.integrations.dask import clients

    with sinks.lock:
        if _users and not _dask_patches:
            clients.install(_dask_patches)


def _fence_cuda(name: str, file: str, line: int) -> None:
    if "numba.cuda" in sys.modules:
        from kprof.integrations.cuda import waits

        waits.fence(name, file, line)


def _wrap_cuda(span: annotations.Annotation, target: Any) -> Any:
    if "numba.cuda" not in sys.modules:
        return None
    from kprof.integrations.cuda import annotated

    return annotated.wrap(span, target)


annotations.device_fences.append(_fence_cuda)
annotations.device_wrappers.append(_wrap_cuda)
