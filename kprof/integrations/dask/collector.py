"""The client's end: installing kprof's plugins on a cluster, and fetching the workers' records."""

import asyncio
import contextlib
import hashlib
import inspect
import os
import pickle
import threading
import time
from typing import Any

from distributed.comm import connect
from distributed.core import send_recv

from kprof.common import clock
from kprof.common.console import notify
from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.options import DASK_WORKERS, RecordingOptions, inherited_values
from kprof.integrations.dask import clocks, remote
from kprof.integrations.dask.uploader import PROTOCOL
from kprof.integrations.dask.workers import WorkerTable
from kprof.tracefile.directory import folder, host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import read_header

#: How long to wait for the workers to start and, when finishing, for their next message.
TIMEOUT_SECONDS = 10.0
_TIMEOUT_STEPS = 10
_STANDBY_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 1
_MAX_OFFSET_AGE_SECONDS = 1


class Collector:
    """Copies one cluster's records into one recording's trace.

    It has its own thread and its own connection to the scheduler, so it never delays a client, and
    continues if the client is closed.
    """

    def __init__(self, options: RecordingOptions, client: Any) -> None:
        self._options = options
        self._address = client.scheduler.address
        self._connection_args = client.connection_args
        self._relay_name = _relay_name(options)
        self._workers = WorkerTable(options, _unix_origin_ns(options))
        #: The ids of this recording's clients. Tasks from any other client cause a notice.
        self.client_ids: set[str] = {client.id}
        # The ranks of a job each have a client, so for them other clients are no surprise.
        self._knows_cluster_is_shared = _is_rank()
        self._owns_relay = False
        self._workers_started = False
        self._start_deadline = time.monotonic() + TIMEOUT_SECONDS
        self._last_message_at = time.monotonic()
        self._finish_requested_at: float | None = None
        self._thread = threading.Thread(target=self._run, name="kprof-dask", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def has_started(self) -> bool:
        """Whether to stop waiting: every worker is recording, or starting failed or timed out."""
        return self._workers_started or not self.is_alive or time.monotonic() > self._start_deadline

    def finish(self) -> None:
        """Ask the workers to stop recording and to send their last records. This does not wait."""
        if self._finish_requested_at is None:
            self._finish_requested_at = time.monotonic()

    def wait(self) -> None:
        """Wait until the collector has finished."""
        self._thread.join()

    def _run(self) -> None:
        try:
            asyncio.run(self._collect())
        except Exception as error:
            # A lost connection is harmless once every worker has sent its last records.
            if not self._owns_relay or self._workers.pending or not isinstance(error, OSError):
                detail = str(error) or type(error).__name__
                reason = f"its scheduler disconnected, or refused a request ({detail})"
                notify(f"the Dask cluster at {self._address} is no longer recorded: {reason}")
                if not self._workers.pending:  # otherwise `close` reports those workers
                    self._workers.write_missing(f"the Dask cluster at {self._address}", reason)
        finally:
            self._workers.close()

    async def _collect(self) -> None:
        self._comm = await connect(self._address, timeout=TIMEOUT_SECONDS, **self._connection_args)
        try:
            name = self._relay_name
            starter = _pickle_plugin("Starter", name, worker_settings(self._options))
            relay = _pickle_plugin("Relay", name, starter)
            while not self._owns_relay:
                await self._call_scheduler(
                    op="register_scheduler_plugin", plugin=relay, name=name, idempotent=True
                )
                self._owns_relay = bool(await self._call_relay("open"))
                if not (self._owns_relay or await self._stand_by()):
                    return
            await self._receive_until_finished()
        finally:
            # Closing makes the relay remove both plugins. It would not notice an abort alone while
            # a forked child holds the socket open.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._comm.close(), _CLOSE_SECONDS)
            self._comm.abort()

    async def _stand_by(self) -> bool:
        """Wait while another process of this recording collects. Return whether to take over."""
        self._workers_started = True
        owner_left = asyncio.ensure_future(send_recv(self._comm, op=self._relay_name, verb="wait"))
        while not (owner_left.done() or self._finish_requested_at):
            await asyncio.wait([owner_left], timeout=_STANDBY_POLL_SECONDS)
        if not owner_left.done():
            owner_left.cancel()
            return False
        if owner_left.exception():  # the scheduler is lost, which the other process reports
            return False
        return owner_left.result() is not False and not self._finish_requested_at

    async def _receive_until_finished(self) -> None:
        """Fetch the relay's messages until, after `finish`, every worker is done or timed out."""
        workers = self._workers
        offset_measured_at = -TIMEOUT_SECONDS
        while True:
            finish_requested_at = self._finish_requested_at
            messages = await self._call_relay("take", finish_requested_at is not None)
            # Clocks drift, so measure this one at about the time when a new worker does.
            has_new_worker = not workers.all_started or any(
                kind == "joined" for kind, _, _ in messages
            )
            if has_new_worker and time.monotonic() - offset_measured_at > _MAX_OFFSET_AGE_SECONDS:
                workers.scheduler_offset = await clocks.measure(
                    engine.now, lambda: self._call_relay("time")
                )
                offset_measured_at = time.monotonic()
            for kind, worker_id, data in messages:
                if kind == "closing":
                    self.finish()
                elif kind == "client":
                    self._notify_if_foreign(data)
                else:
                    workers.handle(kind, worker_id, data)
            workers.expire_departed()
            now = time.monotonic()
            if messages:
                self._last_message_at = now
            self._workers_started |= workers.all_started
            if finish_requested_at:
                idle_seconds = now - max(finish_requested_at, self._last_message_at)
                if not workers.pending or idle_seconds > TIMEOUT_SECONDS:
                    return

    def _notify_if_foreign(self, client_id: str) -> None:
        """Print a notice, once, if a client outside this recording has submitted tasks."""
        if client_id not in self.client_ids and not self._knows_cluster_is_shared:
            self._knows_cluster_is_shared = True
            notify(
                f"another client uses the Dask cluster at {self._address}, "
                "and its tasks are in this trace too"
            )

    async def _call_relay(self, verb: str, data: object = None) -> Any:
        return await self._call_scheduler(op=self._relay_name, verb=verb, data=data)

    async def _call_scheduler(self, **request: Any) -> Any:
        """Send a request, and return the reply.

        A large graph can keep a scheduler busy for long, so there is a timeout only after `finish`.
        """
        call = asyncio.ensure_future(send_recv(self._comm, **request))
        # Count steps and not elapsed time: a kernel that holds the GIL can stall this thread.
        steps = 0
        while True:
            done, _ = await asyncio.wait([call], timeout=TIMEOUT_SECONDS / _TIMEOUT_STEPS)
            if done:
                return call.result()
            if self._finish_requested_at is not None:
                steps += 1
            if steps > _TIMEOUT_STEPS:
                call.cancel()
                raise TimeoutError("no answer")


def worker_settings(options: RecordingOptions) -> dict[str, Any]:
    """Return what `kprof._dask_worker.join` needs. Other versions read it, so only add keys."""
    return {
        **inherited_values(options, DASK_WORKERS),
        "folder": options.folder,
        "claim": options.claim,
        "token": options.token,
        "protocol": PROTOCOL,
        "takes_folded_files": True,
        "paused": sinks.is_paused(),
        "machine": [host.host_name(), host.clock_domain()],
    }


def _is_rank() -> bool:
    rank, _ = host.rank_and_size()
    return rank is not None


def _relay_name(options: RecordingOptions) -> str:
    """Return the name of the recording's plugins. Collectors with one name share one relay."""
    if _is_rank():  # each rank has its own token, but only one of them may copy the cluster
        return f"kprof-{hashlib.sha256(os.fsencode(options.folder)).hexdigest()[:8]}"
    return f"kprof-{options.token}"


class _PluginFromSource:
    """Unpickles as an instance of a class in remote.py, by running that file's source text."""

    def __init__(self, class_name: str, *args: object) -> None:
        self._variables = {"source": inspect.getsource(remote), "name": class_name, "args": args}

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {**self._variables, "module": {"__name__": "kprof_remote"}}
        return eval, ("exec(source, module) or module[name](*args)", variables)


def _pickle_plugin(class_name: str, *args: object) -> bytes:
    """Pickle a plugin so that loading it needs neither kprof nor this version of Python."""
    return pickle.dumps(_PluginFromSource(class_name, *args), protocol=4)


def _unix_origin_ns(options: RecordingOptions) -> int:
    """Return what to add to this process's clock to get the Unix time, as the trace has it.

    The system's time may have been set since the recording began, so this prefers the value in the
    header of this process's trace file.
    """
    with contextlib.suppress(TraceError):
        for path in folder.scan(options.write_folder).files:
            if path.startswith(f"{host.file_prefix(options.write_folder)}-{os.getpid()}-"):
                header = read_header(path)
                return header.start_unix_ns - header.start_ns
    return clock.unix_ns() - engine.now()
