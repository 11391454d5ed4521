"""The worker's end: reading what is new in its trace files, and uploading it to the scheduler.

An upload is a dictionary, packed with msgpack. Other versions of kprof read it, so an incompatible
change needs a new `PROTOCOL`. Its keys are:

    process     a random id for the sending process
    domain      the process's clock domain
    offset      from its clock to the scheduler's; None if it writes directly to the trace
    sequence    how many uploads with updates came before, so that a repeated one can be ignored
    pieces      the updates, at most one for each file
    goodbye     whether this is the worker's last upload
    faulty      whether some file could not be read

An update has what is new in one file:

    file        the file's number within the process
    state       the header's dropped count, loss time, loss causes, ending and end time
    chunks      for each: its number, size, stream, first time, slots already sent, new slots, hash
    steps       in place of chunks, once the file is folded; see changes.py. Optional, and sent only
                to a client that has asked for it
    usage       the header's resource usage, as bytes; optional, since older versions lack it
    whole       whether the file has now been sent to its end
    identity    first update only: the pid, parent's pid, flags, and start on both clocks
    meta        first update only: the header's metadata, as JSON
"""

import asyncio
import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import msgpack

from kprof.core.backend import engine
from kprof.integrations.dask import clocks
from kprof.integrations.dask.changes import FileChanges, Step
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, read_header
from kprof.tracefile.read import liveness
from kprof.tracefile.usage import pack_usage

PROTOCOL = 1
UPLOAD_BYTES = 1 << 20  # an upload ends with the chunk that takes it past this

_CLOSING_SECONDS = 2  # a nanny kills a worker that takes 4 s to close and exit
_FINISHING_SECONDS = 600  # the collector gives up sooner, unless uploads keep arriving
_RETRY_SECONDS = 0.1
_IDLE_INTERVALS_PER_CHECK = 10  # an idle worker checks this often that the relay still exists

Update = dict[str, Any]


class _FileReader:
    """Makes the updates for one trace file. `may_fold` says whether the client takes "steps"."""

    def __init__(self, path: str, number: int, may_fold: bool) -> None:
        self._path = path
        self._number = number
        self._may_fold = may_fold
        self.is_done = False
        self._changes = FileChanges(path)
        self._round: Iterator[Step] = iter(())  # it can take several uploads
        self._is_folded = self._has_ended = False  # as of the start of that round
        self._sent_state: list[int] | None = None

    def read_update(self, room: int, last: bool) -> tuple[Update | None, int]:
        """Return what is new, if anything, and how many of the `room` bytes remain.

        `last` says that the recording has stopped.
        """
        header = read_header(self._path)
        has_ended = last or (
            header.pid != os.getpid() and not liveness.is_running(header.pid, MAX_TIME_NS)
        )
        if has_ended:  # the writer may have added more just before it ended
            header = read_header(self._path)
        update: Update = {"file": self._number, "chunks": []}
        room = self._add_steps(update, room)
        is_refused = header.is_folded and not self._may_fold
        if room > 0 and not is_refused:
            self._round = self._changes.round(header)
            self._is_folded, self._has_ended = header.is_folded, has_ended
            room = self._add_steps(update, room)
        is_whole = self._has_ended and self._changes.has_caught_up and room > 0
        self.is_done = is_whole or (is_refused and room > 0)
        ending = [header.ending, header.end_ns] if is_whole else [fmt.RUNNING, header.start_ns]
        state = [header.dropped, header.loss_ns, header.loss_causes, *ending]
        if not (update["chunks"] or "steps" in update or is_whole or state != self._sent_state):
            return None, room
        update |= {"state": state, "whole": is_whole}
        if header.usage:
            update["usage"] = pack_usage(header.usage)
        if self._sent_state is None:
            start = [header.start_ns, header.start_unix_ns]
            update["identity"] = [header.pid, header.ppid, header.flags, *start]
            update["meta"] = json.dumps(header.meta)
        self._sent_state = state
        return update, room

    def _add_steps(self, update: Update, room: int) -> int:
        """Move the current round's steps into `update` while there is room. Return what is left."""
        for step in self._round:
            if self._is_folded:
                update.setdefault("steps", []).append(step)
            else:
                update["chunks"].append(step[1:])
            room -= fmt.CHUNK_HEADER_SIZE + sum(len(part) for part in step if type(part) is bytes)
            if room <= 0:
                break
        return room


class Outbox:
    """The folder that holds a worker's trace file, and those of the processes that tasks start.

    `may_fold` is False for a client that is too old to copy a folded file. Such a file's copy stays
    incomplete.
    """

    def __init__(self, path: str, may_fold: bool = True) -> None:
        self._path = path
        self._may_fold = may_fold
        self._readers: dict[str, _FileReader] = {}
        #: Whether the last `read_updates` stopped for lack of room.
        self.has_more = False
        #: Whether some file could not be read.
        self.had_error = False

    def read_updates(self, last: bool) -> list[Update]:
        """Return the updates for one upload. `last` says that the recording has stopped."""
        updates = []
        room = UPLOAD_BYTES
        try:
            for path in folder.scan(self._path).files:
                if path not in self._readers:
                    self._readers[path] = _FileReader(path, len(self._readers), self._may_fold)
        except TraceError:
            self.had_error = True
        for reader in self._readers.values():
            if reader.is_done or room <= 0:
                continue
            try:
                update, room = reader.read_update(room, last)
            except (OSError, TraceError):  # its copy stays marked as incomplete
                reader.is_done = self.had_error = True
                continue
            if update:
                updates.append(update)
        self.has_more = room <= 0
        return updates


class UploadState:
    """One process's progress in uploading a recording. All Dask workers in the process share it."""

    def __init__(self, outbox: Outbox | None) -> None:
        self.process_id = os.urandom(8).hex()
        self.outbox = outbox  # None if the process writes directly to the trace
        self.lock = threading.Lock()  # held by the worker that is uploading
        self.offset: clocks.Offset | None = None  # to the scheduler's clock
        self.unsent: list[Update] = []  # read from the outbox, but not yet accepted by the relay
        self.sequence = 0


class _RelayRemoved(Exception):
    """The scheduler no longer has the recording's relay."""


class Uploader:
    """A task on one Dask worker's event loop, which uploads until the recording ends.

    `leave` takes the worker out of the recording. Its argument says whether the process is a
    dedicated worker that will keep running, and it returns whether this was the process's last
    worker. If so, `remove_outbox` is called after the last upload.
    """

    def __init__(
        self,
        worker: Any,
        relay_name: str,
        state: UploadState,
        leave: Callable[[bool], bool],
        remove_outbox: Callable[[], None],
    ) -> None:
        self._worker = worker
        self._relay_name = relay_name
        self._state = state
        self._leave = leave
        self._remove_outbox = remove_outbox
        self._was_last_worker = False
        self._has_left = asyncio.Event()
        self._has_reported_start = False
        self._interval_seconds = 1.0  # between uploads; each reply from the relay sets it
        self._task = asyncio.ensure_future(self._run())

    async def finish(self) -> None:
        """Stop recording, and upload the rest. A worker that is closing waits only briefly."""
        self._stop_recording()
        is_closing = self._worker_is_closing
        if is_closing and self._has_reported_start and not self._state.outbox:
            self._task.cancel()  # there is nothing to send, and the relay sees the worker leave
        timeout = _CLOSING_SECONDS if is_closing else _FINISHING_SECONDS
        await asyncio.wait([self._task], timeout=timeout)
        self._task.cancel()

    @property
    def _worker_is_closing(self) -> bool:
        return bool(self._worker.status.name == "closing")

    def _stop_recording(self) -> None:
        if not self._has_left.is_set():
            keeps_running = bool(self._worker.nanny) and not self._worker_is_closing
            self._was_last_worker = self._leave(keeps_running)
            self._has_left.set()

    async def _run(self) -> None:
        try:
            await self._upload_until_finished()
        except _RelayRemoved:
            pass
        except Exception:
            logging.getLogger("distributed.worker").exception("kprof stops recording this worker")
        finally:
            self._stop_recording()
            if self._was_last_worker:
                self._remove_outbox()
            # The plugin is still here if it arrived after the request to remove it.
            plugin = self._worker.plugins.get(self._relay_name)
            if getattr(plugin, "_courier", None) is self:
                del self._worker.plugins[self._relay_name]

    async def _upload_until_finished(self) -> None:
        state = self._state
        if state.outbox and state.offset is None:
            offset = await clocks.measure(engine.now, lambda: self._call_relay("time"))
            if state.offset is None:  # another worker of this process may have set it meanwhile
                state.offset = offset
        await self._upload([])  # tells the collector that this worker is recording
        self._has_reported_start = True
        idle_intervals = 0
        while not self._has_left.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_left.wait(), self._interval_seconds)
            if await self._upload_new_records(last=False):
                idle_intervals = 0
            else:
                idle_intervals += 1
            if (idle_intervals + 1) % _IDLE_INTERVALS_PER_CHECK == 0:
                await self._call_relay("room")
        await self._upload_new_records(last=self._was_last_worker)
        await self._upload([], goodbye=True)

    async def _upload_new_records(self, last: bool) -> bool:
        """Empty the outbox, in as many uploads as that takes. Return whether anything was sent."""
        state, outbox = self._state, self._state.outbox
        if outbox is None:
            return False
        while not state.lock.acquire(blocking=False):
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            has_sent = False
            while True:
                is_resend = bool(state.unsent)  # left by a worker that was cancelled
                if not is_resend:
                    state.unsent = await self._read_updates(outbox, last)
                if state.unsent:
                    await self._upload(state.unsent)
                    state.unsent = []
                    state.sequence += 1
                    has_sent = True
                if not (is_resend or outbox.has_more):
                    return has_sent
        finally:
            state.lock.release()

    async def _read_updates(self, outbox: Outbox, last: bool) -> list[Update]:
        """Read on another thread, so that a slow disk does not block the event loop."""
        loop = asyncio.get_running_loop()
        try:
            reading = loop.run_in_executor(None, outbox.read_updates, last)
        except RuntimeError:  # Python is exiting, and cannot start a thread
            return outbox.read_updates(last)
        return await reading

    async def _upload(self, updates: list[Update], goodbye: bool = False) -> None:
        """Send one upload. If the relay's queue is full, wait for room and send it again."""
        state = self._state
        upload = {
            "process": state.process_id,
            "domain": host.clock_domain(),
            "offset": state.offset,
            "sequence": state.sequence,
            "pieces": updates,
            "goodbye": goodbye,
            "faulty": bool(state.outbox and state.outbox.had_error),
        }
        data = msgpack.packb(upload)
        delay = _RETRY_SECONDS
        while not (await self._call_relay("put", data))["room"]:
            has_room = False
            while not has_room:
                await asyncio.sleep(delay)
                delay = min(2 * delay, self._interval_seconds)
                has_room = (await self._call_relay("room"))["room"]

    async def _call_relay(self, verb: str, data: bytes | None = None) -> Any:
        """Send a request (see `remote.Relay._handle`), retrying until there is a reply."""
        call = getattr(self._worker.scheduler, self._relay_name)
        while True:
            try:
                reply = await call(verb=verb, worker=self._worker.id, data=data)
                break
            except OSError:  # if the scheduler is gone for good, the worker closes and cancels this
                await asyncio.sleep(self._interval_seconds)
        if reply is None:
            raise _RelayRemoved
        if isinstance(reply, dict):
            self._interval_seconds = reply["pause"]
            if reply["finishing"]:
                self._stop_recording()
        return reply
