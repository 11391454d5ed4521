"""Bringing one cluster's records home.

It has its own thread and connection, so it holds up no client, and outlasts one that is closed.
"""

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

from kprof.core import sinks
from kprof.core.backend import engine
from kprof.core.notices import notify
from kprof.integrations.dask import clocks, remote
from kprof.integrations.dask.uploader import PROTOCOL
from kprof.integrations.dask.workers import Roster
from kprof.tracefile.directory import folder, host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import read_header

PATIENCE_SECONDS = 10.0  # for workers to start, and for the next parcel at the end


class Collector:
    def __init__(self, target: sinks.RecordingOptions, client: Any) -> None:
        self._target = target
        self._address, self._options = client.scheduler.address, client.connection_args
        # Ranks that share a trace have tokens of their own, but must not each copy the cluster.
        shared = hashlib.sha256(os.fsencode(target.folder)).hexdigest()[:8]
        self._name = f"kprof-{target.token if host.rank_and_size()[0] is None else shared}"
        self._roster = Roster(target, _unix_origin_ns(target))
        #: The ids of the clients that are followed. Any other's tasks are worth a notice.
        self.clients: set[str] = {client.id}
        self._is_shared = host.rank_and_size()[0] is not None  # as ranks expect it to be
        self._heard_at = time.monotonic()
        self._finish_at: float | None = None
        self._open = self._started = False
        self._start_by = time.monotonic() + PATIENCE_SECONDS
        self._thread = threading.Thread(target=self._main, name="kprof-dask", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def has_started(self) -> bool:
        """Whether every worker records, or there is no point in waiting for the rest."""
        return self._started or not self.is_alive or time.monotonic() > self._start_by

    def finish(self) -> None:
        """Have the workers stop, and send the rest."""
        self._finish_at = self._finish_at or time.monotonic()

    def wait(self) -> None:
        self._thread.join()

    def _main(self) -> None:
        try:
            asyncio.run(self._collect())
        except Exception as error:
            if not self._open or self._roster.awaited or not isinstance(error, OSError):
                why = f"its scheduler was lost, or refused ({str(error) or type(error).__name__})"
                notify(f"the Dask cluster at {self._address} is not recorded from here on: {why}")
                if not self._roster.awaited:
                    self._roster.mark_missing(f"the Dask cluster at {self._address}", why)
        finally:
            self._roster.close()

    async def _collect(self) -> None:
        self._comm = await connect(self._address, timeout=PATIENCE_SECONDS, **self._options)
        try:
            starter = _by_source("Starter", self._name, self._settings())
            relay = _by_source("Relay", self._name, starter)
            while not self._open:
                await self._call(
                    op="register_scheduler_plugin", plugin=relay, name=self._name, idempotent=True
                )
                self._open = bool(await self._ask("open"))
                if not (self._open or await self._stand_by()):
                    return
            await self._take_all()
        finally:
            # This has the relay remove both plugins. An abort alone would not reach it while a
            # forked child holds the socket.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._comm.close(), 1)
            self._comm.abort()

    async def _stand_by(self) -> bool:
        """Another process brings the cluster to this trace. Return whether it ended before us."""
        self._started = True
        gone = asyncio.ensure_future(send_recv(self._comm, op=self._name, verb="wait"))
        while not (gone.done() or self._finish_at):
            await asyncio.wait([gone], timeout=0.05)
        if gone.cancel() or gone.exception():  # a lost scheduler is for the other to report
            return False
        return gone.result() is not False and not self._finish_at

    async def _take_all(self) -> None:
        roster = self._roster
        measured_at = -PATIENCE_SECONDS
        while True:
            finish_at = self._finish_at
            notes = await self._ask("take", finish_at is not None)
            # Clocks drift, so ours is measured at about the time that a new worker's is.
            joining = not roster.all_started or any(note[0] == "joined" for note in notes)
            if joining and time.monotonic() - measured_at > 1:
                roster.offset = await clocks.measure(engine.now, lambda: self._ask("time"))
                measured_at = time.monotonic()
            for what, worker, data in notes:
                if what == "closing":
                    self.finish()
                elif what == "client":
                    self._note_client(data)
                else:
                    roster.note(what, worker, data)
            roster.expire()
            now = time.monotonic()
            self._heard_at = now if notes else self._heard_at
            self._started |= roster.all_started
            if finish_at and (
                not roster.awaited or now - max(finish_at, self._heard_at) > PATIENCE_SECONDS
            ):
                return

    def _note_client(self, client: str) -> None:
        if client not in self.clients and not self._is_shared:
            self._is_shared = True
            notify(
                f"another client uses the Dask cluster at {self._address}, "
                "and its tasks are in this trace too"
            )

    async def _ask(self, verb: str, data: object = None) -> Any:
        return await self._call(op=self._name, verb=verb, data=data)

    async def _call(self, **message: Any) -> Any:
        """A scheduler can be busy for long with a large graph. Only the end has a deadline."""
        call = asyncio.ensure_future(send_recv(self._comm, **message))
        waits = 0  # counted, since a kernel that holds the GIL stops this thread and not the clock
        while not (await asyncio.wait([call], timeout=PATIENCE_SECONDS / 10))[0]:
            waits += self._finish_at is not None
            if waits > 10:
                call.cancel()
                raise TimeoutError("no answer")
        return call.result()

    def _settings(self) -> dict[str, Any]:
        target = self._target
        shared = ("folder", "auto", "max_size", "claim", "token", "memory")
        return {
            **{name: getattr(target, name) for name in shared},
            "protocol": PROTOCOL,
            "paused": sinks.is_paused(),
            "machine": [host.host_name(), host.clock_domain()],
        }


class _Source:
    def __init__(self, name: str, *args: object) -> None:
        self._scope = {"source": inspect.getsource(remote), "name": name, "args": args}

    def __reduce__(self) -> tuple[Any, ...]:
        scope = {**self._scope, "module": {"__name__": "kprof_remote"}}
        return eval, ("exec(source, module) or module[name](*args)", scope)


def _by_source(name: str, *args: object) -> bytes:
    """Pickle a plugin so that it needs no kprof to load, nor this version of Python."""
    return pickle.dumps(_Source(name, *args), protocol=4)


def _unix_origin_ns(target: sinks.RecordingOptions) -> int:
    """The time of day may have been set since the trace began, so go by what this process wrote."""
    with contextlib.suppress(TraceError):
        for path in folder.scan(target.place).files:
            if path.startswith(f"{host.file_prefix(target.place)}-{os.getpid()}-"):
                header = read_header(path)
                return header.start_unix_ns - header.start_ns
    return time.time_ns() - engine.now()
