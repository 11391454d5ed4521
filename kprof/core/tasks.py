"""Giving each concurrent task its own track, so that different tasks' spans do not nest together.

A task is one of asyncio, trio or curio, or a greenlet. That also covers anyio, which runs on the
first two, and gevent and eventlet, which run on greenlets. None of them is ever imported here.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from kprof.core.backend import engine

#: Each is called with the arguments of `set_wanted`. `kprof.integrations` adds the one for curio.
scheduler_hooks: list[Callable[[str, bool], None]] = []

_tracks: WeakKeyDictionary[Any, engine.Track] = WeakKeyDictionary()
# What a scheduler raises while it is half imported, or is being torn down.
_NOT_READY = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def set_wanted(user: str, wanted: bool) -> None:
    """Say whether `user`, the recordings or the listeners, needs to know when tasks switch."""
    for hook in scheduler_hooks:
        hook(user, wanted)


def current_task_track(modules: dict[str, Any] = sys.modules) -> engine.Track | None:
    """Return the running task's track, or None outside a task.

    `modules` is bound as a default so that this still works while the interpreter shuts down.
    """
    try:
        task = None
        if "asyncio" in modules and (loop := modules["asyncio"]._get_running_loop()) is not None:
            task = modules["asyncio"].current_task(loop)
        if "greenlet" in modules or "trio" in modules or "curio" in modules:
            task = _innermost_task(modules, task)
        return None if task is None else track_of(task)
    except _NOT_READY:
        return None


def track_of(task: object) -> engine.Track:
    """Return a task's track, which lives as long as the task."""
    return _tracks.get(task) or _tracks.setdefault(task, engine.Track())


def _trio_task(module: Any) -> Any:
    # `trio.lowlevel.current_task` reads this too, but raises outside a task, which is slow.
    return getattr(module.GLOBAL_RUN_CONTEXT, "task", None)


def _curio_task(module: Any) -> Any:
    if (kernel := getattr(module._locals, "kernel", None)) is None:
        return None
    # curio has this only in a variable of the function that runs its kernel.
    run = kernel._runner
    return run.__closure__[run.__code__.co_freevars.index("current")].cell_contents


def _child_greenlet(module: Any) -> Any:
    """Return the running greenlet, unless it is the main one, which stands for its thread."""
    greenlet = module.getcurrent()
    return None if greenlet.parent is None else greenlet


def _running(find: Callable[[Any], Any], module: Any) -> Any:
    """Return `find(module)`, or None if the module is None or is not ready."""
    try:
        return None if module is None else find(module)
    except _NOT_READY:
        return None


def _innermost_task(modules: dict[str, Any], asyncio_task: Any) -> Any:
    """Return the task that is running the calling code, or None.

    One scheduler can run inside another's task, as trio and gevent do in a notebook's cell. Each
    then says that it has a running task.
    """
    greenlet = _running(_child_greenlet, modules.get("greenlet._greenlet"))
    trio_task = _running(_trio_task, modules.get("trio._core._run"))
    curio_task = _running(_curio_task, modules.get("curio.meta"))
    tasks = [task for task in (asyncio_task, trio_task, curio_task) if task is not None]
    if not tasks:
        return greenlet
    if len(tasks) == 1 and greenlet is None:
        return tasks[0]

    coroutines = [task.get_coro() if task is asyncio_task else task.coro for task in tasks]
    task_frames = [getattr(coroutine, "cr_frame", None) for coroutine in coroutines]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:  # this walks only the running greenlet's stack
        if frame in task_frames:
            return tasks[task_frames.index(frame)]
        frame = frame.f_back
    # A greenlet that shares its parent's context variables runs a part of the parent's task, and
    # not a task of its own. SQLAlchemy uses those to call synchronous code from a coroutine.
    if greenlet is None or (
        greenlet.gr_context is not None and greenlet.gr_context is greenlet.parent.gr_context
    ):
        return tasks[0]
    return greenlet
