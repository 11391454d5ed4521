"""What a worker's files hold that has not yet been sent.

Sending a worker's records to the scheduler, from its event loop.
"""

import asyncio
import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack

from kprof.core.backend import engine
from kprof.integrations.dask import clocks
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, read_header
from kprof.tracefile.read import liveness
from kprof.tracefile.read.chunks import Chunk, ChunkList, read_slots

PARCEL_BYTES = 1 << 20  # a parcel ends with the chunk that takes it past this


class _Cursor(NamedTuple):
    number: int
    chunk: Chunk
    sent: int = 0  # slots
    hashed: int = fmt.HASH_FACTOR


class _File:
    def __init__(self, path: str, number: int) -> None:
        self.path, self.number = path, number
        self.done = False
        self._chunks = ChunkList(path)
        self._listed = self._announced = 0
        self._cursors: list[_Cursor] = []  # of the chunks that may have more, in file order
        self._state: list[int] | None = None

    def piece(self, room: int, last: bool) -> tuple[dict[str, Any] | None, int]:
        """Return what is new, and the room that is left.

        A stream's chunk is full once the next is listed. Listing first, and sending in file order,
        means that a follower at home never sees a chunk before all of the one before it.
        """
        header = read_header(self.path)
        over = last or (header.pid != os.getpid() and not liveness.exists(header.pid, MAX_TIME_NS))
        if over:
            header = read_header(self.path)
        for chunk in self._chunks.more(header)[0]:
            self._cursors.append(_Cursor(self._listed, chunk))
            self._listed += 1
        newest = {cursor.chunk.stream: cursor.number for cursor in self._cursors}
        parts, kept, sound = [], [], True
        for cursor in self._cursors:
            if room <= 0 or not sound:
                kept.append(cursor)
                continue
            number, chunk, count, hashed = cursor
            words, sound, hashed = read_slots(self.path, chunk, count, hashed)
            if not sound:  # its commit word was changing, or it is damaged
                kept.append(cursor)
                continue
            if len(words) or number >= self._announced:
                parts.append([number, *chunk[1:], count, words.tobytes(), hashed])
                room -= words.nbytes + fmt.CHUNK_HEADER_SIZE
                self._announced = max(self._announced, number + 1)
            if newest[chunk.stream] == number:
                kept.append(_Cursor(number, chunk, count + len(words), hashed))
        self._cursors = kept
        self.done = over and sound and room > 0
        ending = [header.ending, header.end_ns] if self.done else [fmt.RUNNING, header.start_ns]
        state = [header.dropped, header.loss_ns, header.loss_causes, *ending]
        if not (parts or self.done or state != self._state):
            return None, room
        piece = {"file": self.number, "state": state, "chunks": parts, "whole": self.done}
        if self._state is None:
            piece["identity"] = list(header[1:6])
            piece["meta"] = json.dumps(header.meta)
        self._state = state
        return piece, room


class Outbox:
    """The folder has the worker's own file, and those of the processes that its tasks start."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._files: dict[str, _File] = {}
        #: Whether the last call left something behind for lack of room.
        self.behind = False
        #: Whether some file could not be read.
        self.faulty = False

    def pieces(self, last: bool) -> list[dict[str, Any]]:
        """Return each new part once. `last` says that the recording has stopped."""
        pieces, room = [], PARCEL_BYTES
        try:
            for path in folder.scan(self._path).files:
                self._files.setdefault(path, _File(path, len(self._files)))
        except TraceError:
            self.faulty = True
        for file in self._files.values():
            if file.done or room <= 0:
                continue
            try:
                piece, room = file.piece(room, last)
            except (OSError, TraceError):
                file.done = self.faulty = True  # its copy stays marked as lacking its end
                continue
            pieces += [piece] if piece else []
        self.behind = room <= 0
        return pieces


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
            "domain": host.clock_domain(),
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
