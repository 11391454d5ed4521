"""The two plugins. They travel as this file's text, so they run where kprof is not installed."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

QUEUE_BYTES = 16 << 20  # with one more parcel, the most that the scheduler holds
_POLL_SECONDS = 0.1
_UNCLAIMED_SECONDS = 60
_CLOSING_SECONDS = 3
_BEATS_A_SECOND = 100  # over all workers
_UNFINISHED = ("waiting", "queued", "processing")


class Relay(SchedulerPlugin):  # type: ignore[misc]
    """Passes parcels from the workers to the collector, and clears up once that has gone."""

    def __init__(self, name: str, starter: bytes) -> None:
        self.name, self._starter = name, starter
        self._home: Any = None  # the collector's connection
        self._notes: list[list[Any]] = []
        self._bytes = 0
        self._ids: dict[str, str] = {}  # by address, which a restarted worker may have again
        self._clients: set[str] = set()  # that have given the workers tasks
        self._finishing = self._abandoned = False
        self._tasks: list[asyncio.Future[Any]] = []

    async def start(self, scheduler: Any) -> None:
        self._scheduler, self._news = scheduler, asyncio.Event()
        scheduler.handlers[self.name] = self._handle
        self._watch = asyncio.ensure_future(self._wait_for_home())

    def add_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if self._home and not self._finishing and worker in scheduler.workers:
            self._ids[worker] = scheduler.workers[worker].server_id
            self._note("joined", self._ids[worker], worker)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if worker in self._ids:
            self._note("left", self._ids.pop(worker), None)

    def update_graph(self, scheduler: Any, *, client: str = "", **_: Any) -> None:
        """A task's own client, and the scheduler's, act for whoever sent the task."""
        is_own = client == "fire-and-forget" or str(client).startswith("Client-worker-")
        if self._home and not (is_own or client in self._clients):
            self._clients.add(client)
            self._note("client", "", client)

    async def before_close(self) -> None:
        self._note("closing", "", None)
        await asyncio.wait([self._watch], timeout=_CLOSING_SECONDS)

    async def close(self) -> None:
        for task in (self._watch, *self._tasks):
            task.cancel()

    async def _handle(self, comm: Any, verb: str, worker: str = "", data: Any = None) -> Any:
        if self._abandoned:
            return None
        if verb == "time":
            return time.monotonic_ns()
        if verb == "open":
            return self._open(comm)
        if verb == "wait":  # for the collector to go; then say whether another is wanted
            await asyncio.wait([self._watch])
            return self._scheduler.status.name == "running"
        if verb == "take":
            return await self._take(finish=data)
        if verb == "absent":
            self._note(verb, worker, data)
        room = self._bytes < QUEUE_BYTES
        if verb == "put" and room:
            self._bytes += len(data)
            self._note("parcel", worker, data)
        pause = min(max(len(self._ids) / _BEATS_A_SECOND, 1), 5)
        return {"room": room, "finishing": self._finishing, "pause": pause}

    def _open(self, comm: Any) -> bool:
        if self._home is not None:
            return False
        self._home = comm
        for address in list(self._scheduler.workers):
            self.add_worker(self._scheduler, address)
        for name, client in self._scheduler.clients.items():
            if any(task.state in _UNFINISHED for task in client.wants_what or ()):
                self.update_graph(self._scheduler, client=name)
        register = self._scheduler.register_worker_plugin
        self._spawn(register(None, self._starter, self.name, idempotent=False))
        return True

    async def _take(self, finish: bool) -> list[list[Any]]:
        if finish:
            self._finish()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._news.wait(), _POLL_SECONDS)
        self._news.clear()
        notes, self._notes, self._bytes = self._notes, [], 0
        return notes

    def _note(self, what: str, worker: str, data: Any) -> None:
        self._notes.append([what, worker, data])
        self._news.set()

    def _finish(self) -> None:
        if self._home and not self._finishing:
            self._spawn(self._scheduler.unregister_worker_plugin(None, self.name))
        self._finishing = True

    def _spawn(self, broadcast: Any) -> None:
        """A worker that hangs or dies must hold up no other. The collector notices it."""
        self._tasks.append(asyncio.ensure_future(asyncio.gather(broadcast, return_exceptions=True)))

    async def _wait_for_home(self) -> None:
        deadline = time.monotonic() + _UNCLAIMED_SECONDS
        while not self._home.closed() if self._home else time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self._finish()
        self._abandoned, self._notes = True, []
        self._scheduler.plugins.pop(self.name, None)
        if self._tasks:  # Dask logs an error for each call to a handler that has gone
            await asyncio.wait(self._tasks, timeout=_UNCLAIMED_SECONDS)
        if self._scheduler.handlers.get(self.name) == self._handle:
            del self._scheduler.handlers[self.name]


class Starter(WorkerPlugin):  # type: ignore[misc]
    """Starts kprof on a worker, or says why it cannot. It never fails the worker."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name, self._settings = name, settings
        self._courier: Any = None

    async def setup(self, worker: Any) -> None:
        try:
            from kprof._dask_worker import join

            self._courier = join(worker, self.name, self._settings)
            return
        except Exception as error:
            why = f"kprof cannot start there ({error})"
            if isinstance(error, ModuleNotFoundError) and error.name == "kprof":
                why = "kprof is not installed there; install it in the workers' environment"
            elif isinstance(error, ModuleNotFoundError) and error.name == "kprof._dask_worker":
                why = "its kprof is too old; install the client's version there"
        logging.getLogger("distributed.worker").warning("This worker is not recorded: %s", why)
        with contextlib.suppress(Exception):
            tell = getattr(worker.scheduler, self.name)
            await asyncio.wait_for(tell(verb="absent", worker=worker.id, data=why), 5)

    async def teardown(self, worker: Any) -> None:
        if self._courier is not None:
            await self._courier.finish()
