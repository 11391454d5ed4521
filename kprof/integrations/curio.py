"""Telling the C engine when curio switches tasks.

The engine notices any other scheduler's switch by the change of `contextvars` context. curio runs
all of its tasks in one context.
"""

import functools
from types import ModuleType
from typing import Any

from kprof.core.backend import engine
from kprof.core.tasks import current_task_track, track_of


def install(task_module: ModuleType) -> None:
    """Wrap `Task.send`, which runs each step of a task. `task_module` is `curio.task`.

    The wrapper stays for the life of the process, since a span may outlast its recording.
    """
    send = task_module.Task.send
    if hasattr(send, "_kprof_hook"):
        return

    @functools.wraps(send)
    def send_on_own_track(task: Any, value: Any) -> Any:
        engine.switch_track(track_of(task))
        try:
            return send(task, value)
        except BaseException as error:
            if error.__traceback__ is not None:  # keep this frame out of the program's tracebacks
                error.__traceback__ = error.__traceback__.tb_next
            raise
        finally:
            engine.switch_track(None)

    vars(send_on_own_track)["_kprof_hook"] = True
    task_module.Task.send = send_on_own_track
    engine.switch_track(current_task_track())  # the caller may be in the middle of a task's step
