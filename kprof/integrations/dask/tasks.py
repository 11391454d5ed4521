"""Recording a region around each Dask task, on the thread or asyncio task that runs it.

A worker plugin cannot do this: Dask notifies it later, and on the event loop. So this wraps the
runners, which are the private functions of `distributed.worker` that call tasks.
"""

import functools
from collections.abc import Callable
from typing import Any

from dask.utils import key_split
from distributed import worker

from kprof.core import sinks
from kprof.core.annotations import Annotation
from kprof.core.naming import source_location
from kprof.integrations.patches import Patches
from kprof.tracefile import layout as fmt

# Takes a runner's arguments, and returns the task's name and its function.
_Describe = Callable[..., tuple[str, object]]

_UNKNOWN_TASK = "Other"  # Dask's own name for a key that it cannot split

_users = 0
_patches = Patches()
_source_of_runner = functools.lru_cache(maxsize=8)(source_location)


def attach() -> None:
    """Wrap the runners, until `detach`. They are wrapped once, however many callers there are."""
    global _users
    with sinks.lock:
        _users += 1
        if _users == 1:
            # `_run_task_simple` is left alone. A process pool pickles it by name, and its queued
            # tasks would fail if the name then referred to another function.
            _patches.wrap(worker, "_run_task", functools.partial(_wrap_runner, _describe_task))
            _patches.wrap(worker, "_run_task_async", _wrap_async_runner)
            _patches.wrap(worker, "_run_actor", functools.partial(_wrap_runner, _describe_method))


def detach() -> None:
    """Undo one call of `attach`."""
    global _users
    with sinks.lock:
        _users -= 1
        if _users == 0:
            _patches.undo()


@functools.lru_cache(maxsize=4096)
def _region(name: str, file: str, line: int) -> Annotation:
    return Annotation(fmt.REGION, name, 0, file, line)


def _region_for(describe: _Describe, args: tuple[Any, ...], runner: object) -> Annotation:
    """Return a task's region. A task with no source, such as a ufunc, gets `runner`'s location."""
    name, file, line = _UNKNOWN_TASK, "", 0
    try:
        name, function = describe(*args)
        file, line = source_location(function)
    except Exception:  # the task must run even if Dask has changed, or the callable is unusual
        pass
    return _region(name, file, line) if file else _region(name, *_source_of_runner(runner))


def _describe_task(task: Any, data: Any, state: Any, key: Any, *_: Any) -> tuple[str, object]:
    return key_split(key), getattr(task, "func", None)


def _describe_async_task(task: Any, *_: Any) -> tuple[str, object]:
    return key_split(task.key), getattr(task, "func", None)


def _describe_method(
    method: Any, args: Any, kwargs: Any, state: Any, name: Any, *_: Any
) -> tuple[str, object]:
    return str(name), method


def _wrap_runner(describe: _Describe, runner: Any) -> Any:
    @functools.wraps(runner)
    def run_in_region(*args: Any, **kwargs: Any) -> Any:
        with _region_for(describe, args, runner):
            return runner(*args, **kwargs)

    return run_in_region


def _wrap_async_runner(runner: Any) -> Any:
    @functools.wraps(runner)
    async def run_in_region(*args: Any, **kwargs: Any) -> Any:
        with _region_for(_describe_async_task, args, runner):
            return await runner(*args, **kwargs)

    return run_in_region
