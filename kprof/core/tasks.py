"""Giving each asyncio task its own track, so that different tasks' spans do not nest together."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from kprof.core.backend import engine

# The C engine also reads this table directly; see `engine.set_task_table`.
task_tracks: WeakKeyDictionary[Any, engine.Track] = WeakKeyDictionary()


def current_task_track(modules: dict[str, Any] = sys.modules) -> engine.Track | None:
    """Return the running task's track, or None outside a task. It never imports asyncio.

    `modules` is bound as a default so that this still works while the interpreter shuts down.
    """
    asyncio = modules.get("asyncio")
    if asyncio is None:
        return None
    try:
        loop = asyncio._get_running_loop()
        task = None if loop is None else asyncio.current_task(loop)
        if task is None:
            return None
        track = task_tracks.get(task)
        if track is None:
            track = task_tracks.setdefault(task, engine.Track())
        return track
    except (AttributeError, TypeError, RuntimeError):  # asyncio is half imported or torn down
        return None
