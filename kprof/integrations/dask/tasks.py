"""A region round each task, on the thread or the asyncio task that runs it.

A worker plugin is told of tasks on the event loop, and late. So the functions of
`distributed.worker` that call them are wrapped instead.
"""

import functools
from collections.abc import Callable
from typing import Any

from dask.utils import key_split
from distributed import worker

from kprof.core import sinks
from kprof.core.annotations import Annotation
from kprof.core.naming import source_of
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

_Describe = Callable[..., tuple[str, object]]  # a runner's arguments to a name and a function

_users = 0
_patches = Patches()
_source_of_runner = functools.lru_cache(maxsize=8)(source_of)


def attach() -> None:
    """However many recordings and workers ask, a task is one region."""
    global _users
    with sinks.lock:
        _users += 1
        if _users == 1:
            # Not `_run_task_simple`: a process pool pickles that, and fails the tasks in its queue
            # if the name has come to mean another function.
            _patches.wrap(worker, "_run_task", functools.partial(_plain, _task))
            _patches.wrap(worker, "_run_task_async", _awaited)
            _patches.wrap(worker, "_run_actor", functools.partial(_plain, _method))


def detach() -> None:
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            _patches.undo()


@functools.lru_cache(maxsize=4096)
def _region(name: str, file: str, line: int) -> Annotation:
    return Annotation(fmt.REGION, name, 0, file, line)


def _region_of(describe: _Describe, args: tuple[Any, ...], runner: object) -> Annotation:
    """A function with no source, such as a ufunc, is placed where Dask calls it."""
    name, file, line = "Other", "", 0  # Dask's own name for a key that it cannot split
    try:
        name, function = describe(*args)
        file, line = source_of(function)
    except Exception:  # neither a changed Dask nor an odd callable may fail the task
        pass
    return _region(name, file, line) if file else _region(name, *_source_of_runner(runner))


def _task(task: Any, data: Any, state: Any, key: Any, *_: Any) -> tuple[str, object]:
    return key_split(key), getattr(task, "func", None)


def _async_task(task: Any, *_: Any) -> tuple[str, object]:
    return key_split(task.key), getattr(task, "func", None)


def _method(method: Any, args: Any, kwargs: Any, state: Any, name: Any, *_: Any) -> tuple[str, Any]:
    return str(name), method


def _plain(describe: _Describe, run: Any) -> Any:
    @functools.wraps(run)
    def run_in_region(*args: Any, **kwargs: Any) -> Any:
        with _region_of(describe, args, run):
            return run(*args, **kwargs)

    return run_in_region


def _awaited(run: Any) -> Any:
    @functools.wraps(run)
    async def run_in_region(*args: Any, **kwargs: Any) -> Any:
        with _region_of(_async_task, args, run):
            return await run(*args, **kwargs)

    return run_in_region
