"""The source for numba on the CPU: calls of compiled functions, compilations and parallel loops."""

from types import ModuleType

from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations import write_library_versions
from kprof.integrations.base import BaseSource, ImportHooks, LibraryHooks
from kprof.integrations.mismatch import tolerating_mismatch


class NumbaSource(LibraryHooks):
    """Patches numba while a recording with `auto` runs."""

    def wanted(self, options: RecordingOptions) -> bool:
        return options.auto

    def import_hooks(self) -> ImportHooks:
        return {"numba": self._hook}

    def _hook(self, numba: ModuleType) -> None:
        from kprof.integrations.numba import calls, compilation, loops

        with sinks.lock:
            if self.users and not self.patches:
                try:
                    # First, since `calls` wraps methods inherited from the classes that it patches.
                    compilation.install(self.patches)
                    calls.install(self.patches)
                    loops.install(self.patches)
                except Exception:  # the remaining patches could need the name that is missing
                    self.patches.undo()
                    raise
        write_library_versions()


class ExistingSignaturesSource(BaseSource):
    """Writes the signatures that numba compiled before a recording, once its file is open."""

    needs_open_file = True

    def wanted(self, options: RecordingOptions) -> bool:
        return options.auto

    def start(self, options: RecordingOptions, worker: bool) -> None:
        if SOURCE.patches:
            from kprof.integrations.numba import signatures

            with tolerating_mismatch("numba", "signatures compiled earlier are not recorded"):
                signatures.write_existing()

    def stop(self, options: RecordingOptions) -> None:
        pass


SOURCE = NumbaSource()
EXISTING_SIGNATURES = ExistingSignaturesSource()
