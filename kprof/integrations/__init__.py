"""Sources of events in an unmodified program. kprof/runtime/sources.py lists them.

A library is hooked only once the program has imported it.
"""

import sys
from typing import Any

from kprof.core import annotations
from kprof.core.backend import engine


def write_library_versions() -> None:
    """Write the versions of the numerical libraries that are loaded into the trace's metadata."""
    for name in ("numpy", "numba", "numba_cuda"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            engine.write_meta(f"version:{name}", str(version))


def _fence_cuda(name: str, file: str, line: int) -> None:
    """Wait for the CUDA devices on behalf of `kprof.fence`, if the program uses numba.cuda."""
    if "numba.cuda" in sys.modules:
        from kprof.integrations.cuda import waits

        waits.fence(name, file, line)


def _wrap_cuda(span: annotations.Annotation, function: Any) -> Any:
    """Return `function` annotated with `span` if it is a numba.cuda kernel, and otherwise None."""
    if "numba.cuda" not in sys.modules:
        return None
    from kprof.integrations.cuda import annotated

    return annotated.wrap(span, function)


annotations.device_fences.append(_fence_cuda)
annotations.device_wrappers.append(_wrap_cuda)
