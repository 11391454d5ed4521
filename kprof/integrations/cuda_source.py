"""The source for numba.cuda: launches, copies, allocations and waits.

The hooks are in cuda/. This module is outside that package because importing the package loads
most of it, and every recorded process imports this module.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations import write_library_versions
from kprof.integrations.base import ImportHooks, LibraryHooks


class CudaSource(LibraryHooks):
    """Patches numba.cuda and numba-cuda-mlir while a recording with `auto` runs."""

    def __init__(self) -> None:
        super().__init__()
        self._is_hooked = False

    def wanted(self, options: RecordingOptions) -> bool:
        return options.auto

    def import_hooks(self) -> ImportHooks:
        return {"numba.cuda": self._hook_numba_cuda, "numba_cuda_mlir.cuda": self._hook_mlir}

    def unhook(self) -> None:
        if self._is_hooked:
            from kprof.integrations.cuda import hooks

            hooks.detach()
            self._is_hooked = False

    def flush(self) -> None:
        """Wait briefly for the device times of queued work. Annotated kernels have them too."""
        if "kprof.integrations.cuda" in sys.modules:
            from kprof.integrations.cuda import timing

            timing.finish()

    def _hook_numba_cuda(self, cuda: ModuleType) -> None:
        from kprof.integrations.cuda import compilation

        self._attach(compilation.COMPILE_WRAPPERS)

    def _hook_mlir(self, cuda: ModuleType) -> None:
        self._attach(None)

    def _attach(self, compile_hooks: dict[str, Callable[[Any], Any]] | None) -> None:
        from kprof.integrations.cuda import hooks

        with sinks.lock:
            if self.users:
                self._is_hooked = True
                hooks.attach(compile_hooks)
        write_library_versions()


SOURCE = CudaSource()
