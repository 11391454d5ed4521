"""Sending a worker's records to the scheduler, from its event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable
from typing import Any

import msgpack

from kprof.core.backend import engine
from kprof.integrations.dask import clocks
from kprof.integrations.dask.outbox import Outbox
from kprof.tracefile import origin

PROTOCOL = 1
_CLOSING_SECONDS = 2  # a nanny kills a worker that takes four to close and exit
_FINISHING_SECONDS = 600  # the collector gives up sooner, unless parcels keep coming
_RETRY_SECONDS = 0.1
_QUIET_BEATS = 10


class _Gone(Exception):
    """The relay has been removed."""


class Shipment:
    """One process's side of a recording. Its workers, if it has several, take turns to send."""

    def __init__(self, name: str, outbox: Outbox | None) -> None:
        self.name, self.outbox = name, outbox  # with no outbox, it writes straight to the trace
        self.turn = threading.Lock()
        self.offset: clocks.Offset | None = None
        self.unsent: list[dict[str, Any]] = []
        self.sequence = 0  # of the parcels with pieces, so that one sent twice counts once


class Courier:
    """`leave` ends this worker's part, and says if it was the last; `clear` is called after it."""

    def __init__(
        self,
        worker: Any,
        relay: str,
        shipment: Shipment,
        leave: Callable[[bool], bool],
        clear: Callable[[], None],
    ) -> None:
        self._worker, self._relay, self._shipment = worker, relay, shipment
        self._leave, self._clear = leave, clear
        self._last: bool | None = None  # known once it has left
        self._finishing = asyncio.Event()
        self._pause, self._greeted = 1.0, False
        self._task = asyncio.ensure_future(self._run())

    async def finish(self) -> None:
        """Stop recording, and send the rest, within a time that does the worker no harm."""
        self._stop()
        closing = self._closing
        if closing and self._greeted and not self._shipment.outbox:
            self._task.cancel()  # it has nothing to send, and the relay sees it leave
        await asyncio.wait(
            [self._task], timeout=_CLOSING_SECONDS if closing else _FINISHING_SECONDS
        )
        self._task.cancel()

    @property
    def _closing(self) -> bool:
        return bool(self._worker.status.name == "closing")

    def _stop(self) -> None:
        if self._last is None:
            self._last = self._leave(bool(self._worker.nanny) and not self._closing)
            self._finishing.set()

    async def _run(self) -> None:
        try:
            await self._serve()
        except _Gone:
            pass
        except Exception:
            logging.getLogger("distributed.worker").exception("kprof stops recording this worker")
        finally:
            self._stop()
            if self._last:
                self._clear()
            plugin = self._worker.plugins.get(self._relay)
            if getattr(plugin, "_courier", None) is self:  # it came after the call to remove it
                del self._worker.plugins[self._relay]

    async def _serve(self) -> None:
        shipment = self._shipment
        if shipment.outbox and not shipment.offset:
            offset = await clocks.measure(engine.now, lambda: self._ask("time"))
            shipment.offset = shipment.offset or offset
        await self._put([])
        self._greeted = True
        quiet = 0
        while not self._finishing.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._finishing.wait(), self._pause)
            quiet = 0 if await self._send(last=False) else quiet + 1
            if quiet % _QUIET_BEATS == _QUIET_BEATS - 1:
                await self._ask("room")  # to learn whether the relay is still there
        await self._send(last=bool(self._last))
        await self._put([], goodbye=True)

    async def _send(self, last: bool) -> bool:
        """Send all that is new, a parcel at a time. Return whether there was any."""
        shipment, outbox, sent = self._shipment, self._shipment.outbox, False
        if outbox is None:
            return False
        while not shipment.turn.acquire(blocking=False):
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            while True:
                fresh = not shipment.unsent
                if fresh:
                    shipment.unsent = await self._read(outbox, last)
                if shipment.unsent:
                    await self._put(shipment.unsent)
                    shipment.unsent, shipment.sequence, sent = [], shipment.sequence + 1, True
                if fresh and not outbox.behind:
                    return sent
        finally:
            shipment.turn.release()

    async def _read(self, outbox: Outbox, last: bool) -> list[dict[str, Any]]:
        loop = asyncio.get_running_loop()
        try:
            reading = loop.run_in_executor(None, outbox.pieces, last)  # the disk may be slow
        except RuntimeError:  # Python is exiting, and starts no threads
            return outbox.pieces(last)
        return await reading

    async def _put(self, pieces: list[dict[str, Any]], goodbye: bool = False) -> None:
        shipment = self._shipment
        parcel = {
            "process": shipment.name,
            "domain": origin.clock_domain(),
            "offset": shipment.offset,
            "sequence": shipment.sequence,
            "pieces": pieces,
            "goodbye": goodbye,
            "faulty": bool(shipment.outbox and shipment.outbox.faulty),
        }
        data, wait = msgpack.packb(parcel), _RETRY_SECONDS
        room = True
        while not (room and (room := (await self._ask("put", data))["room"])):
            await asyncio.sleep(wait)
            wait = min(2 * wait, self._pause)
            room = (await self._ask("room"))["room"]

    async def _ask(self, verb: str, data: bytes | None = None) -> Any:
        call = getattr(self._worker.scheduler, self._relay)
        while True:
            try:
                answer = await call(verb=verb, worker=self._worker.id, data=data)
                break
            except OSError:  # a worker that has lost its scheduler closes, which ends this
                await asyncio.sleep(self._pause)
        if answer is None:
            raise _Gone
        if isinstance(answer, dict):
            self._pause = answer["pause"]
            if answer["finishing"]:
                self._stop()
        return answer
