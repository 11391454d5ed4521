"""Running the tools of `kprof run --tool` inside each process of the program.

Each process has its own listener for each tool, and finalizes it before it ends. That takes extra
work for the workers of a `multiprocessing.Pool`, which the pool kills with SIGTERM. A worker cannot
finalize its tools in a signal handler, which would not run during compiled code. Nor may it exit
normally, since that would wait for the program's threads and queues. So just before a pool
terminates, each of its idle workers is sent a last task, which finalizes the tools and then raises
SIGTERM.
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

from kprof.common.console import notify
from kprof.common.forks import after_fork
from kprof.common.text import visible
from kprof.core import registry
from kprof.core.backend import engine
from kprof.core.eventset import (
    SPAN_EDGES,
    Callbacks,
    EventTypes,
    SelfFilteringListener,
    callback_for,
    callbacks_for_function,
    callbacks_of,
)
from kprof.events import Event
from kprof.events._edges import SpanEdge
from kprof.listeners.plugins import chain
from kprof.listeners.plugins.find import Tool, ToolError
from kprof.listeners.plugins.load import build_listener, import_tool, is_factory

# The name by which the last task finds `finish` in a worker. A pool and its workers may run
# different versions of kprof, and in the first release this was the module's real name. So it must
# not change, and `start` adds it to `sys.modules` as an alias.
_MODULE_ALIAS = "kprof.listeners._hosting"
# This is source text, since a worker whose Python lacks kprof could not unpickle a function of it.
_LAST_TASK = f"""
import os, signal, sys
try:
    sys.modules["{_MODULE_ALIAS}"].finish()
finally:
    os.kill(os.getpid(), signal.SIGTERM)
    sys.exit()  # reached only if the program handles SIGTERM
"""
# How long the workers have to accept the last task. One that is stuck in its initializer cannot.
_ACCEPT_TIMEOUT_SECONDS = 1.0
_FINALIZE_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.001

_hosted_tools: list["_HostedTool"] = []
_a_worker_timed_out = False  # once this is set, no later pool waits for its workers


class _HostedTool(SelfFilteringListener):
    """One tool in this process.

    The main process builds the tool's listener at once, and registers it. A worker registers this
    object instead, which builds the listener at the first event. So a helper process that emits no
    events, such as multiprocessing's resource tracker, neither prints an empty report nor
    overwrites the tool's output files.
    """

    _listener: object  # None if this process has none of its own
    _handlers: Callbacks | None  # in a worker, the listener's callbacks after the first event
    _lock: threading.Lock
    _kprof_takes_startup = True  # numba's; the listener's own callbacks decide whether it gets it

    def __init__(self, tool: Tool, worker: bool) -> None:
        self.__qualname__ = visible(tool.name)  # names the tool in reports of its exceptions
        self._tool = tool
        self._listener_or_factory = import_tool(tool, sys.__stderr__)
        # The listeners from before each fork. Freeing one could flush the parent's files again.
        self._inherited_listeners: list[object] = []
        self._clear_listener()
        if not worker:
            self._listener = build_listener(tool, self._listener_or_factory, sys.__stderr__)
        self.registration = registry.register(self if worker else self._listener)

    def reset_after_fork(self) -> None:
        """Stop using the inherited listener, which holds the parent's results."""
        self.registration._stop_without_finalize()
        self._inherited_listeners.append(self._listener)
        self._clear_listener()
        self.registration = registry.register(self)

    def _callbacks(self, types: EventTypes) -> Callbacks:
        return callbacks_for_function(self, types) | {SPAN_EDGES: self}

    def __call__(self, event: Event | SpanEdge) -> None:
        if self._handlers is None:
            with self._lock:
                if self._handlers is None:
                    self._handlers = self._build_in_worker()
                    self.registration._keep_only(self._handlers)
        if callback := callback_for(self._handlers, event):
            callback(event)

    def finalize(self) -> None:
        if callable(finalize := getattr(self._listener, "finalize", None)):
            finalize()

    def may_need_finalizing(self) -> bool:
        """Return whether the listener has a `finalize` method, or has not been built yet."""
        return self._listener is None or hasattr(self._listener, "finalize")

    def _clear_listener(self) -> None:
        self._listener = self._handlers = None
        self._lock = threading.Lock()

    def _build_in_worker(self) -> Callbacks:
        """Build this process's listener, and return its callbacks: none if it cannot be built."""
        source = self._listener_or_factory
        try:
            if self._inherited_listeners and not is_factory(source) and hasattr(source, "finalize"):
                # The tool is an instance that holds the parent's results, so make a new one.
                source = import_tool(self._tool, sys.__stderr__, reload=True)
            listener = build_listener(self._tool, source, sys.__stderr__)
        except ToolError as error:
            _report_failure(error)
            return {}
        # If it is still the parent's object, it gets events here, but only the parent finalizes it.
        if all(listener is not inherited for inherited in self._inherited_listeners):
            self._listener = listener
        # A forked worker ends with `os._exit`, which skips `atexit` handlers. But multiprocessing
        # first runs its own finalizers. It clears them as a worker starts, so add ours again then.
        if util := sys.modules.get("multiprocessing.util"):
            self._add_exit_finalizer(util)
            util.register_after_fork(self, lambda hosted: hosted._add_exit_finalizer(util))
        return callbacks_of(listener)

    def _add_exit_finalizer(self, util: ModuleType) -> None:
        util.Finalize(None, self.registration.unregister, exitpriority=-sys.maxsize)  # runs last


def start(description: str, worker: bool) -> None:
    """Load and register the tools of this process.

    `description` is the value of `_KPROF_TOOLS`: a JSON list with the fields of each `Tool`.
    `worker` says that this process has joined its parent's recording.
    """
    sys.modules[_MODULE_ALIAS] = sys.modules[__name__]
    was_muted = engine.set_muted(True)
    try:
        tools = [Tool(*fields) for fields in json.loads(description)]
        chain.remove_from_chain([tool.libraries for tool in tools if tool.libraries])
        for tool in tools:
            try:
                _hosted_tools.append(_HostedTool(tool, worker))
            except ToolError as error:
                _report_failure(error)
    finally:
        engine.set_muted(was_muted)
    after_fork(_reset_after_fork)


def finish() -> None:
    """Finalize this process's tools and flush its output. `_LAST_TASK` calls this by name."""
    for hosted in _hosted_tools:
        hosted.registration.unregister()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _reset_after_fork() -> None:
    for hosted in _hosted_tools:
        hosted.reset_after_fork()


def _report_failure(error: ToolError) -> None:
    notify(visible(f"process {os.getpid()} keeps running, but {error}"))


def patch_pool_termination(pool_module: ModuleType) -> None:
    """Patch `multiprocessing.pool`, so that idle workers finalize their tools before being killed.

    This wraps `Pool._terminate_pool`, which runs on `terminate()`, at the end of a `with` block,
    and when a pool is garbage-collected.
    """
    terminate = pool_module.Pool._terminate_pool.__func__
    signature = inspect.signature(terminate)

    @functools.wraps(terminate)
    def finalize_and_terminate(cls: type, *args: Any, **kwargs: Any) -> Any:
        try:
            # This relies on multiprocessing's private attributes, which may change.
            with contextlib.suppress(Exception):
                if (
                    any(hosted.may_need_finalizing() for hosted in _hosted_tools)
                    and not _a_worker_timed_out
                    and not issubclass(cls, pool_module.ThreadPool)
                ):
                    _finalize_workers(signature.bind(cls, *args, **kwargs).arguments, pool_module)
        finally:
            terminate(cls, *args, **kwargs)

    pool_module.Pool._terminate_pool = classmethod(finalize_and_terminate)


def _finalize_workers(internals: dict[str, Any], pool_module: ModuleType) -> None:
    """Make a pool's workers finalize their tools and exit, unless the pool has unfinished tasks.

    `internals` holds the arguments of `Pool._terminate_pool`, by name.
    """
    global _a_worker_timed_out
    worker_handler = internals["worker_handler"]  # the thread that replaces workers that exit
    pool_threads = [worker_handler, internals["task_handler"], internals["result_handler"]]
    has_unfinished_tasks = bool(internals["cache"])
    if has_unfinished_tasks or threading.current_thread() in pool_threads:
        return
    is_closed = worker_handler._state != pool_module.RUN  # if so, the workers are already exiting
    unblock_task_handler = threading.Event()
    try:
        if not is_closed:
            # Stop the worker handler, so that it replaces no worker. Stopping it makes the task
            # handler tell the workers to exit, so first block that with an iterator that waits.
            internals["taskqueue"].put((iter(unblock_task_handler.wait, True), None))
            worker_handler._state = pool_module.TERMINATE
            internals["change_notifier"].put(None)
            worker_handler.join(_FINALIZE_TIMEOUT_SECONDS)
        workers = [worker for worker in internals["pool"] if worker.exitcode is None]
        exiting = len(workers) if is_closed else _send_last_tasks(internals["inqueue"], workers)

        def have_exited() -> bool:
            return sum(worker.exitcode is not None for worker in workers) >= exiting

        if not _wait_until(have_exited, time.monotonic() + _FINALIZE_TIMEOUT_SECONDS):
            _a_worker_timed_out = True
            notify(
                f"a pool's worker did not end within {_FINALIZE_TIMEOUT_SECONDS:g} s, so its "
                "tools' results may be missing. kprof will not wait for the workers of later "
                "pools; for complete results, replay the trace with `kprof events --tool`."
            )
    finally:
        unblock_task_handler.set()


def _send_last_tasks(task_queue: Any, workers: list[Any]) -> int:
    """Queue `_LAST_TASK` for each worker, one at a time. Return how many workers accepted it."""
    start_time = time.monotonic()

    def is_accepted() -> bool:
        # No task is needed if all workers have exited, as they do after `maxtasksperchild`.
        return not task_queue._reader.poll() or all(w.exitcode is not None for w in workers)

    for accepted in range(len(workers)):
        task_queue.put((-1, 0, exec, (_LAST_TASK, {}), {}))  # job, index, function, args, kwargs
        if not _wait_until(is_accepted, start_time + _ACCEPT_TIMEOUT_SECONDS):
            # A worker that holds the read lock is idle, and is only waiting for a core.
            has_idle_worker = task_queue._rlock._semlock._is_zero()
            timeout = _FINALIZE_TIMEOUT_SECONDS if has_idle_worker else 0.0
            if not _wait_until(is_accepted, start_time + timeout):
                return accepted
    return len(workers)


def _wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    """Poll until `condition()` is true. Return False if `time.monotonic()` passes `deadline`."""
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
