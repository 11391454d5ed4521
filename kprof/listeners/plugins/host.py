"""Running the tools of `kprof run --tool` inside the program: one listener for each process.

Letting a pool's idle workers finalize their tools, just before the pool kills them.

A worker cannot do that in a SIGTERM handler, which would not run during compiled code. Nor may it
exit in the ordinary way, which would wait for the program's threads and queues.
"""

import contextlib
import functools
import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.common.text import visible
from kprof.core import registry
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, callback_for, callbacks_of
from kprof.core.notices import notify
from kprof.events import Event
from kprof.listeners.plugins import chain
from kprof.listeners.plugins.find import Tool, ToolError
from kprof.listeners.plugins.load import build, fetch, is_factory

_hosted: list["_Hosted"] = []


class _Hosted:
    """One tool. In a worker it stands in for the listener, which it builds at the first event.

    So the helper processes that emit nothing, like multiprocessing's, neither print nor overwrite.
    """

    _listener: object
    _callbacks: Callbacks | None
    _lock: threading.Lock

    def __init__(self, tool: Tool, worker: bool) -> None:
        self.__qualname__ = visible(tool.name)  # for reports of its faults
        self._tool = tool
        self._source = fetch(tool, sys.__stderr__)
        self._inherited: list[object] = []
        self._stand_by()
        if not worker:
            self._listener = build(tool, self._source, sys.__stderr__)
        self._registration = registry.register(self if worker else self._listener)

    def after_fork(self) -> None:
        """The parent's listener holds the parent's results, so this process needs its own."""
        self._registration._withdraw()
        self._inherited.append(self._listener)  # freeing it could flush the parent's files again
        self._stand_by()
        self._registration = registry.register(self)

    def __call__(self, event: Event) -> None:
        if self._callbacks is None:
            with self._lock:
                if self._callbacks is None:
                    self._callbacks = self._start()
                    self._registration._narrow(self._callbacks)
        if callback := callback_for(self._callbacks, event):
            callback(event)

    def finalize(self) -> None:
        if callable(finalize := getattr(self._listener, "finalize", None)):
            finalize()

    def may_finalize(self) -> bool:
        return self._listener is None or hasattr(self._listener, "finalize")

    def _stand_by(self) -> None:
        self._listener = self._callbacks = None
        self._lock = threading.Lock()

    def _start(self) -> Callbacks:
        source = self._source
        try:
            if self._inherited and not is_factory(source) and hasattr(source, "finalize"):
                source = fetch(self._tool, sys.__stderr__, afresh=True)
            listener = build(self._tool, source, sys.__stderr__)
        except ToolError as error:
            _complain(error)
            return {}
        if all(listener is not other for other in self._inherited):
            self._listener = listener
        # A forked worker leaves by os._exit, which skips atexit but follows these.
        if util := sys.modules.get("multiprocessing.util"):
            self._finalize_with_worker(util)
            util.register_after_fork(self, lambda hosted: hosted._finalize_with_worker(util))
        return callbacks_of(listener)

    def _finalize_with_worker(self, util: ModuleType) -> None:
        util.Finalize(None, self._registration.unregister, exitpriority=-sys.maxsize)


def start(description: str, worker: bool) -> None:
    """Register the tools that `kprof run` has checked and described."""
    was_muted = engine.set_muted(True)
    try:
        tools = [Tool(*fields) for fields in json.loads(description)]
        chain.leave([tool.libraries for tool in tools if tool.libraries])
        for tool in tools:
            try:
                _hosted.append(_Hosted(tool, worker))
            except ToolError as error:
                _complain(error)
    finally:
        engine.set_muted(was_muted)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def let_idle_workers_finish(pool_module: ModuleType) -> None:
    watch(pool_module, lambda: any(hosted.may_finalize() for hosted in _hosted))


def finish() -> None:
    """Finalize the tools of a process that is about to be killed."""
    for hosted in _hosted:
        hosted._registration.unregister()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _after_fork() -> None:
    for hosted in _hosted:
        hosted.after_fork()


def _complain(error: ToolError) -> None:
    notify(visible(f"process {os.getpid()} runs on, but {error}"))


_ANSWER_SECONDS = 1.0  # for the workers to take up the task; one in its initializer does not
_FINALIZE_SECONDS = 5.0
_POLL_SECONDS = 0.001
# Source, and not a reference: the worker's Python may lack kprof.
_LAST_TASK = """
import os, signal, sys
try:
    sys.modules["kprof.listeners.plugins.host"].finish()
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
