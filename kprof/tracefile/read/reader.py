"""Streaming one trace file as batches of records in time order, in bounded memory.

Each thread writes a stream of its own, as a series of chunks. The reader merges those streams.

A folded file can be read in two ways: as its totals and the records that are not in them, or as the
records that remain on its timeline. folded.py chooses the chunks for each.
"""

import bisect
import copy
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.header import MAX_TIME_NS, describe_incomplete_copy
from kprof.tracefile.read.batch import Batch, merge
from kprof.tracefile.read.checkpoint import Checkpoint
from kprof.tracefile.read.chunks import Chunk, ChunkList, first_records
from kprof.tracefile.read.decode import Decoder, carry_over
from kprof.tracefile.read.folded import FoldedChunks, Folding, count_span_ends
from kprof.tracefile.read.run import Process

BATCH_SIZE = 1 << 16  # large enough to hide Python's cost, small enough for the CPU's cache
_MIN_SAMPLES_OF_WORK = 10  # see `_shows_work`

#: A progress callback. Its argument is the number of bytes read since its last call.
ProgressCallback = Callable[[int], None]
_T = TypeVar("_T")


class _Cursor:
    """How much of a chunk has been read."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.count = 0  # of the slots read so far
        self.hashed = fmt.HASH_FACTOR  # the hash of those slots
        # Slots already read that describe later records, and so are decoded again with the next.
        self.carried = np.zeros((0, 2), np.int64)
        self.has_more = False  # whether the last read stopped at the reader's limit on slots


class Reader:
    """Reads each record of one trace file once. A damaged stream ends where its damage starts."""

    def __init__(
        self,
        process: Process,
        with_ids: bool = False,
        max_slots: int = 0,
        samples_apart: bool = False,
        from_totals: bool = False,
    ) -> None:
        """Prepare to read the file of `process`. With `with_ids`, batches include event ids.

        If `max_slots` is not 0, read only about that many slots of a finished chunk at a time.
        That is slower, but saves memory when many files are read at once.

        With `samples_apart`, the sampler's chunks are yielded as they are read, and not merged in
        time order with the events. That halves the time that a file with many events takes.

        Of a folded file, the batches are what remains of its timeline. With `from_totals`, they are
        instead the records that are not in the totals of `checkpoint`.
        """
        self._samples_apart = samples_apart
        self._max_slots = max_slots
        self.from_totals = from_totals
        self._totals_until_ns = 0  # the time of the latest record in the totals that are read
        self._gone_until_ns = -1  # the timeline has no records from this time or before
        self.process = process
        self._chunks = ChunkList(process.path)
        self._decoder = Decoder(with_ids, process.max_labels)
        self._cursors: list[_Cursor] = []  # of each stream's last chunk, which may still grow
        self._pending: list[Batch] = []  # read, but an unread chunk may have earlier records
        self._last_ns_by_stream: dict[int, int] = {}
        self._damaged_streams: set[int] = set()
        #: The labels and metadata read so far. They cover every batch that has been yielded.
        self.labels = self._decoder.labels
        self.metadata = self._decoder.metadata
        #: The source files and compiled objects read so far.
        self.attachments = self._decoder.attachments
        #: The time of the latest stack sample read so far, or None if there was none.
        self.last_sample_ns: int | None = None
        #: The first damage found, written to follow the file's name in a sentence.
        self.damage: str | None = None
        #: Whether the file has records from after its recording stopped. Those are left out.
        self.outlived_recording = False
        #: Whether those records show that it kept working, and did not only wait.
        self.worked_after_recording = False
        #: After a thread finds the file full, the others can still fill their own chunks. This has
        #: the time of the last such record on each track.
        self.last_ns_after_loss: dict[int, int] = {}
        #: For a folded file, which part of its timeline is gone.
        self.folded: Folding | None = None
        #: For a folded file, its totals, unless it has none that are intact.
        self.checkpoint: Checkpoint | None = None
        #: How far the totals go past the end of the recording, in a worker that outlived it.
        self.folded_after_recording_ns = 0
        if process.header.is_folded:
            self._open_folded()

    @property
    def process(self) -> Process:
        """The file's process. To follow a growing file, set it to one with the current header."""
        return self._process

    @process.setter
    def process(self, process: Process) -> None:
        # Records cannot be taken out of the totals again, so the file is read at least that far.
        self._process = process._replace(until_ns=max(process.until_ns, self._totals_until_ns))

    def _open_folded(self) -> None:
        """Read a folded file's kept stream and its last checkpoint."""
        process = self.process
        chunks = self._chunks = FoldedChunks(process.path, self.from_totals)
        try:
            self.damage = self._retry_if_gathered(lambda: chunks.open(process, self._decoder))
        except OSError as error:
            self.damage = f"cannot be read ({error.strerror})"
        self.folded, self.checkpoint = chunks.folding, chunks.checkpoint
        if not self.from_totals:
            self._gone_until_ns = self.folded.until_ns or -1
        elif self.checkpoint:
            progress = self.checkpoint.process
            self.last_sample_ns = progress["last_sample_ns"] or None
            self._totals_until_ns = progress["last_ns"]
            self.process = process
            if progress["last_ns"] > process.until_ns and not process.running:
                self.outlived_recording = self.worked_after_recording = True
                self.folded_after_recording_ns = progress["last_ns"] - process.until_ns

    def second_reader(self) -> "Reader":
        """Return a plain reader that will yield the same records. Call this before `batches`.

        A new one would not, if the file's process is running and has folded more since.
        """
        other = Reader.__new__(Reader)
        vars(other).update(vars(self))
        other._chunks, other.labels = copy.deepcopy(self._chunks), self._decoder.labels
        other._cursors, other._pending, other._last_ns_by_stream = [], [], {}
        other._damaged_streams, other.last_ns_after_loss = set(), {}
        return other

    def batches(
        self,
        size: int | None = None,
        on_progress: ProgressCallback | None = None,
        growing: bool = False,
    ) -> Iterator[Batch]:
        """Yield the records that have not been yielded yet, in batches of about `size` records.

        If the file is still `growing`, call this again later for the new records. That raises
        `OvertakenError` if some have been folded away unread. A new reader can then start again.
        """
        # Chunks are read one after another while threads write them. So one pass can see a record
        # but miss an earlier one, on another thread, that caused it. The earlier record was
        # published first, so a second pass is certain to find it.
        for _ in range(2 if growing else 1):
            yield from self._read_pass(size or BATCH_SIZE, on_progress, growing)
        if not (growing or self.process.running):
            self.damage = self.damage or describe_incomplete_copy(self.process.header)

    def _read_pass(
        self, size: int, on_progress: ProgressCallback | None, growing: bool
    ) -> Iterator[Batch]:
        """Read every chunk that is new or may have grown, and yield what is in its final order."""
        # In a growing file, hold back records that are newer than all that the last pass saw.
        settled_ns = max(self._last_ns_by_stream.values(), default=0) if growing else MAX_TIME_NS
        cursors = self._cursors + [_Cursor(chunk) for chunk in self._new_chunks()]
        cursors.sort(key=lambda cursor: cursor.chunk.first_ns)
        last_of_stream = {cursor.chunk.stream: cursor for cursor in cursors}
        self._cursors = list(last_of_stream.values())
        new_records = 0
        for next_index, cursor in enumerate(cursors, 1):
            if on_progress and not cursor.count:
                on_progress(cursor.chunk.size)
            may_grow = growing and last_of_stream[cursor.chunk.stream] is cursor
            try:
                batch = self._read_chunk(cursor, may_grow)
            except OvertakenError:
                if growing or not self.folded:
                    raise
                yield from self._stop_at(cursor.chunk.first_ns)
                return
            if batch and self._samples_apart and _has_only_samples(batch):
                yield batch
            elif batch:
                self._pending.append(batch)
                new_records += len(batch)
            if cursor.has_more:
                self._requeue(cursor, cursors, next_index)
            is_last = next_index == len(cursors)
            if new_records < size and not is_last:
                continue
            new_records = 0
            # No unread chunk has a record before this time, so the order up to it is final.
            horizon_ns = settled_ns if is_last else cursors[next_index].chunk.first_ns
            if ready := self._take_pending(horizon_ns):
                yield merge(ready)

    def _stop_at(self, time_ns: int) -> Iterator[Batch]:
        """End the file of a running process at `time_ns`, since later records have been reused."""
        self.process = self.process._replace(until_ns=time_ns)
        self.outlived_recording = True
        if ready := self._take_pending(self.process.until_ns):
            yield merge(ready)

    def _take_pending(self, until_ns: int) -> list[Batch]:
        """Remove and return the pending records up to and including the time `until_ns`."""
        ready, later = [], []
        for batch in self._pending:
            count = int(batch.time.searchsorted(until_ns, "right"))
            if count == len(batch):
                ready.append(batch)
                continue
            if count:
                ready.append(batch[:count])
            later.append(batch[count:])
        self._pending = later
        return ready

    def _requeue(self, cursor: _Cursor, cursors: list[_Cursor], index: int) -> None:
        """Insert a partly read chunk among the unread ones, which start at `cursors[index]`.

        It goes at the time that it has reached, but never after the next chunk of its own stream.
        """
        chunk = cursor.chunk
        cursor.has_more = False
        later_starts = (
            other.chunk.first_ns for other in cursors[index:] if other.chunk.stream == chunk.stream
        )
        reached_ns = max(self._last_ns_by_stream.get(chunk.stream, 0), chunk.first_ns)
        cursor.chunk = chunk._replace(first_ns=min(reached_ns, next(later_starts, MAX_TIME_NS)))
        bisect.insort_left(cursors, cursor, index, key=lambda other: other.chunk.first_ns)

    def _retry_if_gathered(self, read: Callable[[], _T]) -> _T:
        """Call `read`. If the file has left its staging folder, try again in the trace folder."""
        try:
            return read()
        except FileNotFoundError:
            self._chunks.path = self.process.gathered_path
            return read()

    def _new_chunks(self) -> list[Chunk]:
        """Return the chunks added since the last call, except those after the recording stopped."""
        try:
            chunks, damage = self._retry_if_gathered(
                lambda: self._chunks.new_chunks(self.process.header)
            )
        except OSError as error:
            chunks, damage = [], f"cannot be read ({error.strerror})"
        self.damage = self.damage or damage
        self.outlived_recording |= any(chunk.first_ns > self.process.until_ns for chunk in chunks)
        return [chunk for chunk in chunks if chunk.first_ns <= self.process.until_ns]

    def _read_chunk(self, cursor: _Cursor, may_grow: bool) -> Batch | None:
        """Decode the unread records of a chunk, and move `cursor` past them."""
        chunk, until_ns = cursor.chunk, self.process.until_ns
        if chunk.stream in self._damaged_streams:
            return None
        try:
            new_slots, is_complete, hashed = self._retry_if_gathered(
                lambda: self._chunks.read(chunk, cursor.count, cursor.hashed)
            )
        except OSError as error:
            self._mark_damaged(chunk, f"cannot be read ({error.strerror})")
            return None
        if may_grow and not (is_complete and len(new_slots)):
            return None  # if the chunk is damaged, the read after the file is finished will say so
        if (folded := chunk.folded_slots - cursor.count) > 0:
            is_complete = is_complete and folded <= len(new_slots)
            cursor.carried, cursor.count = carry_over(new_slots[:folded]), chunk.folded_slots
            new_slots = new_slots[folded:]
        elif self._max_slots and not may_grow:
            first = first_records(new_slots, self._max_slots, cursor.hashed)
            if first is not None:
                new_slots, is_complete, hashed = first
                cursor.has_more = True
        slots = np.concatenate([cursor.carried, new_slots]) if len(cursor.carried) else new_slots
        batch, valid_slots = self._decoder.decode(slots)
        if not is_complete or valid_slots < len(slots):
            first_damaged = cursor.count + valid_slots - len(cursor.carried)
            offset = chunk.offset + fmt.CHUNK_HEADER_SIZE + first_damaged * fmt.SLOT.size
            self._mark_damaged(chunk, f"is damaged at byte {offset:,}")
        cursor.count += len(new_slots)
        cursor.hashed = hashed
        if may_grow or cursor.has_more:
            cursor.carried = carry_over(slots)
        if len(batch):
            # Whatever the file says, time never runs backwards within a stream.
            earliest_ns = max(chunk.first_ns, self._last_ns_by_stream.get(chunk.stream, 0))
            if batch.time[0] < earliest_ns:
                batch.time[: batch.time.searchsorted(earliest_ns)] = earliest_ns
            self._last_ns_by_stream[chunk.stream] = int(batch.time[-1])
            if self._last_ns_by_stream[chunk.stream] > until_ns:
                self.outlived_recording = True
                end = int(batch.time.searchsorted(until_ns, "right"))
                self.worked_after_recording |= _shows_work(batch[end:])
                batch = batch[:end]
            if earliest_ns <= self._gone_until_ns:
                batch = batch[int(batch.time.searchsorted(self._gone_until_ns, "right")) :]
        if self.folded and self.folded.totals_only:  # so its tail is on no timeline either
            spans = self.folded.spans + count_span_ends(batch.kind)
            self.folded = self.folded._replace(spans=spans)
        lost_from_ns = self.process.header.lost_from_ns
        if lost_from_ns is not None and len(batch) and batch.time[-1] > lost_from_ns:
            late = batch[(batch.time > lost_from_ns) & (batch.kind != fmt.STACK_SAMPLE)]
            last_ns_by_track = dict(zip(late.track.tolist(), late.time.tolist(), strict=True))
            for track, time_ns in last_ns_by_track.items():
                self.last_ns_after_loss[track] = max(self.last_ns_after_loss.get(track, 0), time_ns)
        if fmt.FIELD_WEIGHT in batch.fields:
            sample_times = batch.time[batch.kind == fmt.STACK_SAMPLE]
            if len(sample_times):
                self.last_sample_ns = max(self.last_sample_ns or 0, int(sample_times[-1]))
        return batch

    def _mark_damaged(self, chunk: Chunk, damage: str) -> None:
        self._damaged_streams.add(chunk.stream)
        self.damage = self.damage or damage


def _has_only_samples(batch: Batch) -> bool:
    return fmt.FIELD_WEIGHT in batch.fields and bool((batch.kind == fmt.STACK_SAMPLE).all())


def _shows_work(batch: Batch) -> bool:
    """Whether a batch has a record other than a sample, or many of a running main thread."""
    is_sample = batch.kind == fmt.STACK_SAMPLE
    state = batch.flags & (fmt.SAMPLE_WAITING | fmt.SAMPLE_MAIN_THREAD)
    running_samples = (is_sample & (state == fmt.SAMPLE_MAIN_THREAD)).sum()
    return bool(not is_sample.all() or running_samples >= _MIN_SAMPLES_OF_WORK)
