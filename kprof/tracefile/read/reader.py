"""Streaming one process's file as batches in time order, in bounded memory."""

import bisect
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS, shortfall
from kprof.tracefile.read.batch import Batch, merge
from kprof.tracefile.read.chunks import Chunk, ChunkList, first_records, read_slots
from kprof.tracefile.read.decode import Decoder, carry_over
from kprof.tracefile.read.run import Process

BATCH_SIZE = 1 << 16  # large enough to hide Python's cost, small enough for the CPU's cache

Advance = Callable[[int], None]  # is told of each lot of bytes read
_T = TypeVar("_T")


class _Cursor:
    """How much of a chunk has been read."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.count, self.hashed = 0, fmt.HASH_FACTOR
        self.carried = np.zeros((0, 2), np.int64)
        self.has_more = False  # than the reader would take at once


class Reader:
    """Reads each record of a file once. A thread's records end where their damage starts."""

    def __init__(self, process: Process, with_ids: bool = False, sip: int = 0) -> None:
        """With `sip`, hold about so many slots of a finished chunk at once. That is slower."""
        self._sip = sip
        #: A follower puts a fresher one here before it reads on.
        self.process = process
        self._chunks = ChunkList(process.path)
        self._decoder = Decoder(with_ids, process.most_labels)
        self._cursors: list[_Cursor] = []  # each stream's last chunk, which may yet get more
        self._waiting: list[Batch] = []
        self._latest: dict[int, int] = {}  # the last time in each stream
        self._broken: set[int] = set()
        #: Complete for the batches so far.
        self.labels = self._decoder.labels
        self.notes = self._decoder.notes
        #: The first thing found wrong, worded to follow the file's name.
        self.damage: str | None = None
        #: Whether the file goes on after its recording stopped. That part is left out.
        self.outlived = False

    def batches(
        self, size: int | None = None, advance: Advance | None = None, growing: bool = False
    ) -> Iterator[Batch]:
        """Yield the records not yet yielded, in batches of about `size`.

        If the file is `growing`, this can be called again once it has finished.
        """
        # Threads' chunks are read one by one, so a record can be seen before its cause. The
        # cause was published first, though, and a second look is sure to find it.
        for _ in range(2 if growing else 1):
            yield from self._look(size or BATCH_SIZE, advance, growing)
        if not growing:
            self.damage = self.damage or shortfall(self.process.header)

    def _look(self, size: int, advance: Advance | None, growing: bool) -> Iterator[Batch]:
        settled_ns = max(self._latest.values(), default=0) if growing else MAX_TIME_NS
        cursors = self._cursors + [_Cursor(chunk) for chunk in self._new_chunks()]
        cursors.sort(key=lambda cursor: cursor.chunk.first_ns)
        last = {cursor.chunk.stream: cursor for cursor in cursors}
        self._cursors = list(last.values())
        fresh = 0
        for index, cursor in enumerate(cursors, 1):
            if advance and not cursor.count:
                advance(cursor.chunk.size)
            if batch := self._read(cursor, growing and last[cursor.chunk.stream] is cursor):
                self._waiting.append(batch)
                fresh += len(batch)
            if cursor.has_more:
                self._come_back_to(cursor, cursors, index)
            if fresh < size and index < len(cursors):
                continue
            # No unread chunk has a record before this, so all up to it are in their final order.
            horizon = cursors[index].chunk.first_ns if index < len(cursors) else settled_ns
            cuts = [(p, int(p.time.searchsorted(horizon, "right"))) for p in self._waiting]
            self._waiting, fresh = [part[cut:] for part, cut in cuts if cut < len(part)], 0
            if ready := [part[:cut] if cut < len(part) else part for part, cut in cuts if cut]:
                yield merge(ready)

    def _come_back_to(self, cursor: _Cursor, cursors: list[_Cursor], index: int) -> None:
        """Put the rest of a chunk among the unread ones, before the next of its own stream."""
        chunk, cursor.has_more = cursor.chunk, False
        later = (one.chunk.first_ns for one in cursors[index:] if one.chunk.stream == chunk.stream)
        reached_ns = max(self._latest.get(chunk.stream, 0), chunk.first_ns)
        cursor.chunk = chunk._replace(first_ns=min(reached_ns, next(later, MAX_TIME_NS)))
        bisect.insort_left(cursors, cursor, index, key=lambda one: one.chunk.first_ns)

    def _from_file(self, read: Callable[[], _T]) -> _T:
        try:
            return read()
        except FileNotFoundError:
            self._chunks.path = self.process.home  # it may just have been gathered
            return read()

    def _new_chunks(self) -> list[Chunk]:
        try:
            chunks, damage = self._from_file(lambda: self._chunks.more(self.process.header))
        except OSError as error:
            chunks, damage = [], f"cannot be read ({error.strerror})"
        self.damage = self.damage or damage
        self.outlived |= any(chunk.first_ns > self.process.until_ns for chunk in chunks)
        return [chunk for chunk in chunks if chunk.first_ns <= self.process.until_ns]

    def _read(self, cursor: _Cursor, may_grow: bool) -> Batch | None:
        chunk, until_ns = cursor.chunk, self.process.until_ns
        if chunk.stream in self._broken:
            return None
        try:
            new, whole, hashed = self._from_file(
                lambda: read_slots(self._chunks.path, chunk, cursor.count, cursor.hashed)
            )
        except OSError as error:
            self._break(chunk, f"cannot be read ({error.strerror})")
            return None
        if may_grow and not (whole and len(new)):
            return None  # if that is damage, the last look will find it
        if not may_grow and self._sip and (first := first_records(new, self._sip, cursor.hashed)):
            (new, whole, hashed), cursor.has_more = first, True
        slots = np.concatenate([cursor.carried, new]) if len(cursor.carried) else new
        batch, good = self._decoder.decode(slots)
        if not whole or good < len(slots):
            sound = cursor.count + good - len(cursor.carried)
            offset = chunk.offset + fmt.CHUNK_HEADER_SIZE + sound * fmt.SLOT.size
            self._break(chunk, f"is damaged at byte {offset:,}")
        cursor.count, cursor.hashed = cursor.count + len(new), hashed
        if may_grow or cursor.has_more:
            cursor.carried = carry_over(slots)
        if len(batch):
            # Whatever the file says, time never runs backwards within a stream.
            earliest = max(chunk.first_ns, self._latest.get(chunk.stream, 0))
            if batch.time[0] < earliest:
                batch.time[: batch.time.searchsorted(earliest)] = earliest
            self._latest[chunk.stream] = int(batch.time[-1])
            if self._latest[chunk.stream] > until_ns:
                self.outlived = True
                return batch[: int(batch.time.searchsorted(until_ns, "right"))]
        return batch

    def _break(self, chunk: Chunk, damage: str) -> None:
        self._broken.add(chunk.stream)
        self.damage = self.damage or damage
