"""A region round each task, on the thread or the asyncio task that runs it.

A worker plugin is told of tasks on the event loop, and late. So the functions of
`distributed.worker` that call them are wrapped instead.
"""

import functools
from typing import Any

from dask.utils import key_split
from distributed import worker
from distributed.utils import thread_state

from kprof.core import sinks
from kprof.core.annotations import Annotation
from kprof.core.naming import source_of
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

_users = 0
_patches = Patches()
_source_of_runner = functools.lru_cache(maxsize=8)(source_of)


def attach() -> None:
    """However many recordings and workers ask, a task is one region."""
    global _users
    with sinks.lock:
        _users += 1
        if _users == 1:
            _patches.wrap(worker, "_run_task_simple", _plain)
            _patches.wrap(worker, "_run_task_async", _awaited)
            _patches.wrap(worker, "_run_actor", _actor)


def detach() -> None:
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            _patches.undo()


@functools.lru_cache(maxsize=4096)
def _region(name: str, file: str, line: int) -> Annotation:
    return Annotation(fmt.REGION, name, 0, file, line)


def _region_of(name: str, function: object, runner: object) -> Annotation:
    """A function with no source, such as a ufunc, is placed where Dask calls it."""
    try:
        file, line = source_of(function)
    except Exception:  # a callable may answer for its attributes in any way
        file, line = "", 0
    return _region(name, file, line) if file else _region(name, *_source_of_runner(runner))


def _plain(run: Any) -> Any:
    @functools.wraps(run)  # a process pool pickles it by this name
    def run_task(task: Any, *args: Any, **kwargs: Any) -> Any:
        key = getattr(thread_state, "key", None) or getattr(task, "key", None)
        with _region_of(key_split(key), getattr(task, "func", None), run):
            return run(task, *args, **kwargs)

    return run_task


def _awaited(run: Any) -> Any:
    @functools.wraps(run)
    async def run_task(task: Any, *args: Any, **kwargs: Any) -> Any:
        with _region_of(key_split(getattr(task, "key", None)), getattr(task, "func", None), run):
            return await run(task, *args, **kwargs)

    return run_task


def _actor(run: Any) -> Any:
    @functools.wraps(run)
    def run_method(method: Any, args: Any, kwargs: Any, state: Any, name: Any, *rest: Any) -> Any:
        with _region_of(str(name), method, run):
            return run(method, args, kwargs, state, name, *rest)

    return run_method
