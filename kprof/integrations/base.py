"""Base classes for sources of events. The methods are described in kprof/runtime/sources.py."""

from collections.abc import Callable
from types import ModuleType

from kprof.core import sinks
from kprof.core.options import RecordingOptions
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches

ImportHooks = dict[str, Callable[[ModuleType], None]]


class BaseSource:
    """Defaults for everything but `wanted`, `start` and `stop`."""

    needs_open_file = False

    def prepare(self) -> None:
        pass

    def flush(self) -> None:
        pass

    def after_fork(self) -> None:
        pass


class LibraryHooks(BaseSource):
    """A source that hooks libraries as the program imports them.

    Overlapping recordings share one set of hooks, which is removed when the last of them stops. A
    subclass implements `wanted` and `import_hooks`, and `unhook` if `patches` is not enough.
    """

    def __init__(self) -> None:
        #: How many recordings and test captures need the hooks. An import hook can run on another
        #: thread just after the last has stopped, so it must check this while holding `sinks.lock`.
        self.users = 0
        self.patches = Patches()

    def import_hooks(self) -> ImportHooks:
        """Return, for each module's name, the function to call once that module is imported."""
        raise NotImplementedError

    def unhook(self) -> None:
        """Undo whatever the import hooks have done. The caller holds `sinks.lock`."""
        self.patches.undo()

    def start(self, options: RecordingOptions, worker: bool) -> None:
        self.attach()

    def stop(self, options: RecordingOptions) -> None:
        self.detach()

    def attach(self) -> None:
        """Add a user, and install the hooks if it is the first."""
        with sinks.lock:
            self.users += 1
            is_first = self.users == 1
        if is_first:  # outside the lock: hooks import modules, which takes Python's import locks
            for name, hook in self.import_hooks().items():
                when_imported(name, hook, owner=self)

    def detach(self) -> None:
        """Remove a user, and remove the hooks if it was the last."""
        with sinks.lock:
            self.users -= 1
            if self.users == 0:
                for name in self.import_hooks():
                    when_imported(name, None, owner=self)
                self.unhook()
