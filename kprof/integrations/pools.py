"""Recording in process pool executors whose workers outlive a recording, as joblib's do.

Each task carries an invitation: an object that, when it is unpickled, makes the worker join the
recordings that are running in the parent, and leave those that have stopped.

Some workers cannot join: those of a pool that is no executor and is running already, and
subinterpreters. This module detects them, so that the report can say so.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core.backend import IN_SUBINTERPRETER, engine
from kprof.integrations.imports import when_imported
from kprof.tracefile import layout as fmt

_EXECUTOR_MODULES = (
    "concurrent.futures.process",
    "joblib.externals.loky.process_executor",
    "loky.process_executor",
)
_INTERPRETERS_MODULE = "_interpreters"  # InterpreterPoolExecutor and concurrent.interpreters use it


def send_with_tasks(make_invitation: Callable[[], object]) -> None:
    """Patch each executor module, once it is imported, to send an invitation with every task."""
    for name in _EXECUTOR_MODULES:
        when_imported(name, functools.partial(_patch, make_invitation))


def cancel_pending_patches() -> None:
    """Do not patch the executor modules that have not been imported yet.

    Those already patched stay so, since an invitation also tells a worker to stop recording.
    """
    for name in (*_EXECUTOR_MODULES, _INTERPRETERS_MODULE):
        when_imported(name, None)


def _patch(make_invitation: Callable[[], object], module: ModuleType) -> None:
    task_class: Any = module._CallItem  # its instances are pickled with all of their attributes
    original = task_class.__init__
    if hasattr(original, "_kprof"):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._kprof = make_invitation()  # first, so that unpickling the task is recorded too
        original(self, *args, **kwargs)

    __init__._kprof = True  # type: ignore[attr-defined]
    task_class.__init__ = __init__


def count_workers() -> int:
    """Count the running multiprocessing children, without reaping those that have ended."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return sum(child._popen is not None and child._popen.returncode is None for child in children)


def count_unreachable_workers() -> int:
    """Count the running multiprocessing children that belong to no executor, and so cannot join."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return 0
    executor_pids: set[int] = set()
    for module in map(sys.modules.get, _EXECUTOR_MODULES):
        for manager_thread in list(getattr(module, "_threads_wakeups", ())):
            executor_pids.update(list(getattr(manager_thread, "processes", None) or ()))
    return sum(child.pid not in executor_pids for child in multiprocessing.active_children())


def note_unrecorded_workers(token: str, count: int) -> None:
    """Note in the trace how many workers cannot join the recording that has this token.

    The summary turns this into the finding `unrecorded-workers`.
    """
    if count > 0:
        engine.write_meta(fmt.EARLIER_WORKERS_KEY_PREFIX + token, str(count))


def note_subinterpreters() -> None:
    """Note in the open traces that the process has a subinterpreter, now or once it makes one."""
    if not IN_SUBINTERPRETER:
        when_imported(_INTERPRETERS_MODULE, _watch_interpreters)


def _watch_interpreters(module: Any) -> None:
    if len(module.list_all()) > 1:
        engine.write_meta(fmt.SUBINTERPRETERS, "1")
    original = module.create
    if hasattr(original, "_kprof"):
        return

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        engine.write_meta(fmt.SUBINTERPRETERS, "1")
        return original(*args, **kwargs)

    create._kprof = True  # type: ignore[attr-defined]
    module.create = create
