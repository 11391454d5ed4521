"""kprof's scheduler plugin and worker plugin.

The collector sends this file's source text to the cluster, so it must run where kprof is not
installed. Workers and collectors of other versions use these plugins too, so the verbs, the kinds
of message and the keys of replies must not change.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

QUEUE_BYTES = 16 << 20  # the scheduler holds at most this much, plus one upload
_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 60  # to wait for a collector to open the relay, or for the workers to stop
_CLOSING_SECONDS = 3  # for which a closing scheduler waits for the last records
_REPORT_ABSENT_SECONDS = 5
# Workers upload less often on a large cluster, aiming at this rate over all of them.
_UPLOADS_PER_SECOND = 100
_MIN_UPLOAD_INTERVAL_SECONDS = 1
_MAX_UPLOAD_INTERVAL_SECONDS = 5
_UNFINISHED_STATES = ("waiting", "queued", "processing")


class Relay(SchedulerPlugin):  # type: ignore[misc]
    """Queues messages for the collector, and removes both plugins when the collector disconnects.

    `starter` is the pickled worker plugin. A message is a list of its kind, a worker's id and data:

        joined     a worker is in the cluster; the data is its address
        left       a worker has left the cluster
        absent     a worker cannot record; the data is the reason
        parcel     the data is an upload from a worker
        client     the data is the id of a client that has submitted tasks
        closing    the scheduler is shutting down
    """

    def __init__(self, name: str, starter: bytes) -> None:
        self.name = name
        self._starter = starter
        self._collector_comm: Any = None
        self._messages: list[list[Any]] = []
        self._queued_bytes = 0
        self._worker_ids: dict[str, str] = {}  # by address, which a restarted worker may reuse
        self._reported_clients: set[str] = set()
        self._is_finishing = False
        self._is_removed = False
        self._broadcasts: list[asyncio.Future[Any]] = []

    # Dask calls the methods that have no underscore.

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_messages = asyncio.Event()
        scheduler.handlers[self.name] = self._handle
        self._removal = asyncio.ensure_future(self._remove_when_collector_leaves())

    def add_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if self._collector_comm and not self._is_finishing and worker in scheduler.workers:
            self._worker_ids[worker] = scheduler.workers[worker].server_id
            self._enqueue("joined", self._worker_ids[worker], worker)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        if worker in self._worker_ids:
            self._enqueue("left", self._worker_ids.pop(worker), None)

    def update_graph(self, scheduler: Any, *, client: str = "", **_: Any) -> None:
        """Report each client that submits tasks, except those that act for another client."""
        is_internal = client == "fire-and-forget" or str(client).startswith("Client-worker-")
        if self._collector_comm and not (is_internal or client in self._reported_clients):
            self._reported_clients.add(client)
            self._enqueue("client", "", client)

    async def before_close(self) -> None:
        self._enqueue("closing", "", None)
        await asyncio.wait([self._removal], timeout=_CLOSING_SECONDS)

    async def close(self) -> None:
        for task in (self._removal, *self._broadcasts):
            task.cancel()

    async def _handle(self, comm: Any, verb: str, worker: str = "", data: Any = None) -> Any:
        """Answer a request. Once the relay has been removed, every answer is None.

        time      return the scheduler's clock, in nanoseconds
        open      a collector asks to own the relay; return whether it does
        wait      wait until the owner leaves; return whether another collector should take over
        take      return the queued messages; if `data` is true, also tell the workers to finish
        absent    a worker reports why it cannot record
        put       a worker sends an upload, which is accepted only if the reply has "room"
        room      a worker asks only for the reply
        """
        if self._is_removed:
            return None
        if verb == "time":
            return time.monotonic_ns()
        if verb == "open":
            return self._open(comm)
        if verb == "wait":
            await asyncio.wait([self._removal])
            return self._scheduler.status.name == "running"
        if verb == "take":
            return await self._take(finish=data)
        if verb == "absent":
            self._enqueue(verb, worker, data)
        has_room = self._queued_bytes < QUEUE_BYTES
        if verb == "put" and has_room:
            self._queued_bytes += len(data)
            self._enqueue("parcel", worker, data)
        return {"room": has_room, "finishing": self._is_finishing, "pause": self._upload_interval()}

    def _upload_interval(self) -> float:
        seconds = len(self._worker_ids) / _UPLOADS_PER_SECOND
        return min(max(seconds, _MIN_UPLOAD_INTERVAL_SECONDS), _MAX_UPLOAD_INTERVAL_SECONDS)

    def _open(self, comm: Any) -> bool:
        """Make `comm` the owner, unless there is one, and start recording on the workers."""
        if self._collector_comm is not None:
            return False
        self._collector_comm = comm
        for address in list(self._scheduler.workers):
            self.add_worker(self._scheduler, address)
        for client_id, client in self._scheduler.clients.items():
            if any(task.state in _UNFINISHED_STATES for task in client.wants_what or ()):
                self.update_graph(self._scheduler, client=client_id)
        register = self._scheduler.register_worker_plugin
        self._run_in_background(register(None, self._starter, self.name, idempotent=False))
        return True

    async def _take(self, finish: bool) -> list[list[Any]]:
        """Empty the queue, after waiting briefly if it is empty already."""
        if finish:
            self._stop_workers()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._has_messages.wait(), _POLL_SECONDS)
        self._has_messages.clear()
        messages = self._messages
        self._messages = []
        self._queued_bytes = 0
        return messages

    def _enqueue(self, kind: str, worker_id: str, data: Any) -> None:
        self._messages.append([kind, worker_id, data])
        self._has_messages.set()

    def _stop_workers(self) -> None:
        """Remove the worker plugin, which makes each worker send its last records."""
        if self._collector_comm and not self._is_finishing:
            self._run_in_background(self._scheduler.unregister_worker_plugin(None, self.name))
        self._is_finishing = True

    def _run_in_background(self, broadcast: Any) -> None:
        """Run `broadcast`, ignoring errors. The collector detects a hung or dead worker itself."""
        ignoring_errors = asyncio.gather(broadcast, return_exceptions=True)
        self._broadcasts.append(asyncio.ensure_future(ignoring_errors))

    async def _remove_when_collector_leaves(self) -> None:
        """Remove both plugins when the owner disconnects, or if no collector opens the relay."""
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        while self._collector_comm is None and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        while self._collector_comm is not None and not self._collector_comm.closed():
            await asyncio.sleep(_POLL_SECONDS)
        self._stop_workers()
        self._is_removed = True
        self._messages = []
        self._scheduler.plugins.pop(self.name, None)
        # Keep the handler until the workers have stopped: Dask logs each call to a missing one.
        if self._broadcasts:
            await asyncio.wait(self._broadcasts, timeout=_CLEAN_UP_SECONDS)
        if self._scheduler.handlers.get(self.name) == self._handle:
            del self._scheduler.handlers[self.name]


class Starter(WorkerPlugin):  # type: ignore[misc]
    """Starts recording on a worker, or reports why it cannot. It never makes the worker fail."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self.name = name
        self._settings = settings
        self._courier: Any = None  # the `Uploader`; workers of every version read it by this name

    async def setup(self, worker: Any) -> None:
        try:
            from kprof._dask_worker import join

            self._courier = join(worker, self.name, self._settings)
            return
        except Exception as error:
            reason = f"kprof cannot start there ({error})"
            if isinstance(error, ModuleNotFoundError) and error.name == "kprof":
                reason = "kprof is not installed there; install it in the workers' environment"
            elif isinstance(error, ModuleNotFoundError) and error.name == "kprof._dask_worker":
                reason = "its kprof is too old; install the client's version there"
        logging.getLogger("distributed.worker").warning("This worker is not recorded: %s", reason)
        with contextlib.suppress(Exception):
            call_relay = getattr(worker.scheduler, self.name)
            report = call_relay(verb="absent", worker=worker.id, data=reason)
            await asyncio.wait_for(report, _REPORT_ABSENT_SECONDS)

    async def teardown(self, worker: Any) -> None:
        if self._courier is not None:
            await self._courier.finish()
