"""Giving each asyncio task a track of its own, so that its spans nest apart from other tasks'."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from kprof.core.backend import engine

_tracks: WeakKeyDictionary[Any, engine.Track] = WeakKeyDictionary()


def current_task_track(modules: dict[str, Any] = sys.modules) -> engine.Track | None:
    """Return the running task's track. It never imports asyncio."""
    asyncio = modules.get("asyncio")
    if asyncio is None:
        return None
    try:
        loop = asyncio._get_running_loop()
        task = loop and asyncio.current_task(loop)
        if task is None:
            return None
        return _tracks.get(task) or _tracks.setdefault(task, engine.Track())
    except (AttributeError, TypeError, RuntimeError):  # asyncio is half imported or torn down
        return None
