"""The source for numba on the CPU: calls of compiled functions, compilations and parallel loops."""

from types import ModuleType

from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations import write_library_versions
from kprof.integrations.base import ImportHooks, LibraryHooks
from kprof.integrations.patches import Patches


class NumbaSource(LibraryHooks):
    """Patches numba while a recording with `auto` runs."""

    def __init__(self) -> None:
        super().__init__()
        self._patches = Patches()

    def wanted(self, options: RecordingOptions) -> bool:
        return options.auto

    def import_hooks(self) -> ImportHooks:
        return {"numba": self._hook}

    def start(self, options: RecordingOptions, worker: bool) -> None:
        was_patched = bool(self._patches)
        super().start(options, worker)
        if was_patched:  # for another recording, so this one's file lacks the signatures so far
            from kprof.integrations.numba import signatures

            signatures.write_existing()

    def unhook(self) -> None:
        self._patches.undo()

    def _hook(self, numba: ModuleType) -> None:
        from kprof.integrations.numba import calls, compilation, loops, signatures

        with sinks.lock:
            if self.users and not self._patches:
                # First, since `calls` wraps methods that are inherited from the classes it patches.
                compilation.install(self._patches)
                calls.install(self._patches)
                loops.install(self._patches)
        write_library_versions()
        signatures.write_existing()


SOURCE = NumbaSource()
