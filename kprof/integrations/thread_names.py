"""The source that records the names which the program gave to its threads.

A thread's name is written as the thread ends, or else as the recording does, so it is the last name
that the thread had. Nothing is written for a name that Python made up, or for a thread that has
never called the engine.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.base import ImportHooks, LibraryHooks
from kprof.tracefile import layout as fmt

#: For threads that end during a recording. A folded file keeps every name, and has to stay small.
MAX_ENDED_THREADS = 1000


class ThreadNames(LibraryHooks):
    """Patches the last method that a `threading.Thread` runs."""

    def __init__(self) -> None:
        super().__init__()
        self._ended_threads = 0

    def wanted(self, options: RecordingOptions) -> bool:
        return True

    def import_hooks(self) -> ImportHooks:
        return {"threading": self._hook}

    def unhook(self) -> None:
        super().unhook()
        self._ended_threads = 0

    def flush(self) -> None:
        if self.users and (threading := sys.modules.get("threading")):
            # Not `threading.enumerate`, whose lock another thread may hold while this one exits.
            for thread in list(threading._active.values()):
                _write_name(thread)

    def after_fork(self) -> None:
        self._ended_threads = 0

    def _hook(self, threading: ModuleType) -> None:
        with sinks.lock:
            if self.users and not self.patches:
                self.patches.wrap(threading.Thread, "_delete", self._writing_name_first)

    def _writing_name_first(self, delete: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(delete)
        def wrapper(thread: Any) -> None:
            try:
                if self.users and self._ended_threads < MAX_ENDED_THREADS and _write_name(thread):
                    self._ended_threads += 1
            finally:
                delete(thread)

        return wrapper


def _write_name(thread: Any) -> bool:
    """Write a thread's name if it is worth recording, and return whether it was."""
    # These are behind the properties `name` and `native_id`, which a subclass may have replaced.
    name, native_id = getattr(thread, "_name", None), getattr(thread, "_native_id", None)
    if not (isinstance(name, str) and isinstance(native_id, int)) or name == "MainThread":
        return False
    if _is_made_up(name) or not (number := engine.thread_number(native_id)):
        return False
    engine.write_meta(f"{fmt.THREAD_NAME_KEY_PREFIX}{number}", name)
    return True


def _is_made_up(name: str) -> bool:
    """Whether a name is one that Python makes up, such as "Thread-3 (work)"."""
    prefix, _, number = name.partition(" (")[0].partition("-")
    return prefix in ("Thread", "Dummy") and number.isdigit()


SOURCE = ThreadNames()
