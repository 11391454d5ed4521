"""The source that has the engine measure resource usage at the last moments when it still can.

The engine measures by itself as a file grows, as the sampler runs, and as a recording ends. That
misses three things: a thread that ends, a process that calls `os._exit` or execs, and a worker that
its pool terminates after it has sent its last result.
"""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import RecordingOptions
from kprof.integrations.base import BaseSource
from kprof.integrations.imports import when_imported
from kprof.integrations.patches import Patches


class UsageSource(BaseSource):
    """Keeps its patches installed while any recording is running."""

    def __init__(self) -> None:
        self._recordings = 0
        self._patches = Patches()
        self._watches_results = False

    def wanted(self, options: RecordingOptions) -> bool:
        return True

    def start(self, options: RecordingOptions, worker: bool) -> None:
        with sinks.lock:
            self._recordings += 1
            if self._recordings == 1:
                self._watch_exits()
                self._patch_when_imported("threading", "Thread", "_delete", engine.end_thread_usage)
            if worker:
                self._watch_results()

    def stop(self, options: RecordingOptions) -> None:
        with sinks.lock:
            self._recordings -= 1
            if not self._recordings:
                self._watches_results = False
                self._patches.undo()

    def after_fork(self) -> None:
        if self._recordings:
            self._watch_results()

    def _watch_exits(self) -> None:
        measure = functools.partial(engine.update_usage, True)
        measuring_first = functools.partial(_preceded_by, measure)
        original_execve = os.execve
        for name in ("_exit", "execv", "execve"):
            self._patches.wrap_builtin(os, name, measuring_first)
        if (execve := os.execve) is not original_execve and original_execve in os.supports_fd:
            os.supports_fd.add(execve)
            self._patches.on_undo(lambda: os.supports_fd.discard(execve))

    def _watch_results(self) -> None:
        """Every pool of processes in the standard library and in joblib sends results this way."""
        if not self._watches_results:
            self._watches_results = True
            update = functools.partial(engine.update_usage, False)
            module = "multiprocessing.connection"
            self._patch_when_imported(module, "_ConnectionBase", "send_bytes", update)

    def _patch_when_imported(
        self, module_name: str, class_name: str, method: str, action: Callable[[], None]
    ) -> None:
        """Have `action` called before each call of a method."""

        def patch(module: ModuleType) -> None:
            make = functools.partial(_preceded_by, action)
            self._patches.wrap(getattr(module, class_name), method, make)

        when_imported(module_name, patch, owner=self)
        self._patches.on_undo(lambda: when_imported(module_name, None, owner=self))


def _preceded_by(action: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to call `action` first. It still runs if an interrupt ends `action`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            action()
        finally:
            result = function(*args, **kwargs)
        return result

    return wrapper


SOURCE = UsageSource()
