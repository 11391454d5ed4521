"""Executors whose workers outlast a recording, as joblib's do: each task says where to record."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.integrations.imports import when_imported

_FUTURES = "concurrent.futures.process"
_MODULES = (_FUTURES, "joblib.externals.loky.process_executor", "loky.process_executor")


def follow(invitation: Callable[[], object] | None) -> None:
    """Send an `invitation` along with each task. None cancels that for modules not yet imported.

    The others go on, since that is how a worker learns that a recording has stopped.
    """
    for name in _MODULES:
        when_imported(name, invitation and functools.partial(_patch, invitation))


def _patch(invitation: Callable[[], object], module: ModuleType) -> None:
    task: Any = module._CallItem  # it is pickled with all of its attributes
    original = task.__init__
    if hasattr(original, "_kprof"):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._kprof = invitation()  # first, so that unpickling the task is recorded too
        original(self, *args, **kwargs)

    __init__._kprof = True  # type: ignore[attr-defined]
    task.__init__ = __init__


def out_of_reach() -> int:
    """Return how many workers are running that no task will invite."""
    if not (processes := sys.modules.get("multiprocessing")):
        return 0
    invited: set[int] = set()
    for module in map(sys.modules.get, _MODULES):
        for manager in list(getattr(module, "_threads_wakeups", ())):
            invited.update(list(getattr(manager, "processes", None) or ()))
    return sum(child.pid not in invited for child in processes.active_children())
