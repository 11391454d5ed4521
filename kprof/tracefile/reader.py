"""Streaming one process's file as batches in time order, in bounded memory."""

from collections.abc import Callable, Iterator

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Batch, merge
from kprof.tracefile.chunks import Chunk, list_chunks, read_slots
from kprof.tracefile.decode import Decoder
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.run import Process

BATCH_SIZE = 1 << 16  # large enough to hide Python's cost, small enough for the CPU's cache


class Reader:
    """One pass over a file. Each thread's records end where their damage starts."""

    def __init__(self, process: Process, with_ids: bool = False) -> None:
        self._path, self._header, self._until_ns = process.path, process.header, process.until_ns
        self._decoder = Decoder(with_ids)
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
        self, size: int | None = None, advance: Callable[[int], None] | None = None
    ) -> Iterator[Batch]:
        """Yield batches of about `size` records. `advance` is told of each lot of bytes read."""
        try:
            chunks, self.damage = list_chunks(self._path, self._header)
        except OSError as error:
            chunks, self.damage = [], f"cannot be read ({error.strerror})"
        self.outlived = any(chunk.first_ns > self._until_ns for chunk in chunks)
        chunks = [chunk for chunk in chunks if chunk.first_ns <= self._until_ns]
        chunks.sort(key=lambda chunk: chunk.first_ns)
        waiting: list[Batch] = []
        fresh = 0
        for index, chunk in enumerate(chunks, 1):
            if batch := self._read(chunk):
                waiting.append(batch)
                fresh += len(batch)
            if advance:
                advance(chunk.size)
            if fresh < (size or BATCH_SIZE) and index < len(chunks):
                continue
            # No unread chunk has a record before this, so all up to it are in their final order.
            horizon = chunks[index].first_ns if index < len(chunks) else MAX_TIME_NS
            cuts = [(part, int(part.time.searchsorted(horizon, "right"))) for part in waiting]
            waiting, fresh = [part[cut:] for part, cut in cuts if cut < len(part)], 0
            if ready := [part[:cut] for part, cut in cuts if cut]:
                yield merge(ready)

    def _read(self, chunk: Chunk) -> Batch | None:
        if chunk.stream in self._broken:
            return None
        try:
            slots, whole = read_slots(self._path, chunk)
        except OSError as error:
            self._break(chunk, f"cannot be read ({error.strerror})")
            return None
        batch, good = self._decoder.decode(slots)
        if not whole or good < len(slots):
            offset = chunk.offset + fmt.CHUNK_HEADER_SIZE + good * fmt.SLOT.size
            self._break(chunk, f"is damaged at byte {offset:,}")
        if len(batch):
            # Whatever the file says, time never runs backwards within a stream.
            batch.time[0] = max(batch.time[0], chunk.first_ns, self._latest.get(chunk.stream, 0))
            np.maximum.accumulate(batch.time, out=batch.time)
            self._latest[chunk.stream] = int(batch.time[-1])
            self.outlived |= self._latest[chunk.stream] > self._until_ns
        return batch[: int(batch.time.searchsorted(self._until_ns, "right"))]

    def _break(self, chunk: Chunk, damage: str) -> None:
        self._broken.add(chunk.stream)
        self.damage = self.damage or damage
