"""Running the tools of `kprof run --tool` inside the program: one listener for each process."""

import contextlib
import json
import os
import sys
import threading
from types import ModuleType

from kprof.common.text import visible
from kprof.core import registry
from kprof.core.backend import engine
from kprof.core.eventset import Callbacks, callback_for, callbacks_of
from kprof.core.notices import notify
from kprof.events import Event
from kprof.listeners import _chain, _pools
from kprof.listeners._loading import build, fetch, is_factory
from kprof.listeners._locating import Tool, ToolError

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
        _chain.leave([tool.libraries for tool in tools if tool.libraries])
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
    _pools.watch(pool_module, lambda: any(hosted.may_finalize() for hosted in _hosted))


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
