"""Letting a pool's idle workers finalize their tools, just before the pool kills them.

A worker cannot do that in a SIGTERM handler, which would not run during compiled code. Nor may it
exit in the ordinary way, which would wait for the program's threads and queues.
"""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core.notices import notify

_ANSWER_SECONDS = 1.0  # for the workers to take up the task; one in its initializer does not
_FINALIZE_SECONDS = 5.0
_POLL_SECONDS = 0.001
# Source, and not a reference: the worker's Python may lack kprof.
_LAST_TASK = """
import os, signal, sys
try:
    sys.modules["kprof.listeners._hosting"].finish()
finally:
    os.kill(os.getpid(), signal.SIGTERM)
    sys.exit()  # if the program handles that signal, this is what follows
"""
_given_up = False


def watch(pool_module: ModuleType, wanted: Callable[[], bool]) -> None:
    """Wrap what `terminate()`, the end of `with`, and the collection of a pool all call."""
    terminate = pool_module.Pool._terminate_pool.__func__
    signature = inspect.signature(terminate)

    @functools.wraps(terminate)
    def finish_and_terminate(cls: type, *args: Any, **kwargs: Any) -> Any:
        try:
            with contextlib.suppress(Exception):  # all of this is private to multiprocessing
                if wanted() and not (_given_up or issubclass(cls, pool_module.ThreadPool)):
                    _finish(signature.bind(cls, *args, **kwargs).arguments, pool_module)
        finally:
            terminate(cls, *args, **kwargs)

    pool_module.Pool._terminate_pool = classmethod(finish_and_terminate)


def _finish(parts: dict[str, Any], pool_module: ModuleType) -> None:
    global _given_up
    threads = [parts[f"{job}_handler"] for job in ("worker", "task", "result")]
    keeper, inqueue = threads[0], parts["inqueue"]
    if parts["cache"] or threading.current_thread() in threads:
        return
    closed = keeper._state != pool_module.RUN  # if so, its workers are on their way out
    done = threading.Event()
    try:
        if not closed:
            # No worker may be replaced, nor yet be told to exit: this task list holds that up.
            parts["taskqueue"].put((iter(done.wait, True), None))
            keeper._state = pool_module.TERMINATE
            parts["change_notifier"].put(None)
            keeper.join(_FINALIZE_SECONDS)
        workers = [worker for worker in parts["pool"] if worker.exitcode is None]
        asked = len(workers) if closed else _ask(inqueue, workers)
        deadline = time.monotonic() + _FINALIZE_SECONDS
        if not _wait(lambda: sum(w.exitcode is not None for w in workers) >= asked, deadline):
            _given_up = True
            notify(
                f"a pool's worker did not end within {_FINALIZE_SECONDS:g} s, so its tools' "
                "results may be missing. Later pools get no such time; replay the trace instead."
            )
    finally:
        done.set()


def _ask(inqueue: Any, workers: list[Any]) -> int:
    """Hand out the last task, one at a time, and return how many workers took it."""
    start = time.monotonic()

    def is_taken() -> bool:  # or not needed: a worker exits by itself after `maxtasksperchild`
        return not inqueue._reader.poll() or all(w.exitcode is not None for w in workers)

    for taken in range(len(workers)):
        inqueue.put((-1, 0, exec, (_LAST_TASK, {}), {}))
        if not _wait(is_taken, start + _ANSWER_SECONDS):
            reading = inqueue._rlock._semlock._is_zero()  # one is idle, but short of a core
            if not _wait(is_taken, start + _FINALIZE_SECONDS * reading):
                return taken
    return len(workers)


def _wait(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
