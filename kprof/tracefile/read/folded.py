"""Opening a folded file: finding its last checkpoint, and choosing the chunks to read with it.

A running process reuses chunks while they are being listed and read. So the chunks are listed
first, and the checkpoint is found afterwards. Whatever the list lacks had then been released, and
is in that checkpoint's totals. A chunk that is reused later still is noticed when it is read.

The copy of a Dask worker's file gets its log after its records, and may never get some of the log's
chunks. integrations/dask/changes.py has the order.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.header import MAX_TIME_NS, Header
from kprof.tracefile.read.batch import IntArray, has_kind
from kprof.tracefile.read.checkpoint import (
    Checkpoint,
    DamagedTotalsError,
    decode_entries,
    last_checkpoint_in,
)
from kprof.tracefile.read.chunks import Chunk, ChunkList, Slots, list_all_chunks, read_slots
from kprof.tracefile.read.decode import Decoder
from kprof.tracefile.read.run import Process

_MAX_ATTEMPTS = 100  # to copy the log while its process goes on writing it
_MAX_COPIED_BYTES = 64 << 20  # of a running process's timeline
_DAMAGED_TOTALS = "has damaged totals"


class Folding(NamedTuple):
    """What a folded file lacks of its timeline."""

    until_ns: int  # in file time; the timeline is whole after this, which is 0 if nothing is gone
    spans: int  # the number that are in the totals, but no longer on the timeline
    totals_only: bool  # it offers no timeline at all


class _Position(NamedTuple):
    """How far one stream has been folded; see the `stream` entry."""

    chunk: int = 0
    slot: int = 0
    released_below: int = 0


class Log(NamedTuple):
    """What a file's log and kept stream had at one moment."""

    checkpoint: Checkpoint | None  # the last one
    kept: list[IntArray]  # the slots of each chunk of the kept stream
    chunks: dict[Chunk, Slots]  # those of both streams that are still needed


def folding_of(process: Process) -> Folding | None:
    """Return what a process's file lacks of its timeline, or None if it is not folded."""
    if not process.header.is_folded:
        return None
    chunks = FoldedChunks(process.path, from_totals=True)
    with contextlib.suppress(OSError):
        chunks.open(process, Decoder(with_ids=False))
    return chunks.folding


def count_span_ends(kinds: IntArray) -> int:
    """Count the records that end a span, a section or a parallel loop."""
    return int(has_kind(kinds, (fmt.END, fmt.SECTION_STOP, fmt.LOOP_END)).sum())


class FoldedChunks(ChunkList):
    """Finds the chunks of a folded file's timeline or, with `from_totals`, those of its tail.

    Call `open` first.
    """

    def __init__(self, path: str, from_totals: bool) -> None:
        super().__init__(path)
        self._from_totals = from_totals
        #: The totals, or None if the file has none that are intact.
        self.checkpoint: Checkpoint | None = None
        self.folding = Folding(0, 0, totals_only=False)
        self._positions: dict[int, _Position] = {}  # by stream
        self._unlisted: list[Chunk] | None = []  # what the first call of `new_chunks` returns
        self._has_records = False  # whether any records are to be read
        self._copies: dict[int, Slots] = {}  # by the chunk's number

    def open(self, process: Process, decoder: Decoder) -> str | None:
        """Read the totals, give the kept stream to `decoder`, and describe any damage."""
        header = process.header
        chunks, damage = self._list(header)
        wants_records = self._from_totals or not header.is_totals_only
        if process.running and wants_records and not self._from_totals:
            self._copy_newest(chunks)
        try:
            self._read_totals(header, decoder)
        except DamagedTotalsError:
            damage = damage or _DAMAGED_TOTALS
        self._count = chunks[-1].number + 1 if chunks else 0
        damage = damage or self._describe_missing_chunks(header, chunks)
        # With a chunk missing, the records could have gaps, so only the totals can be trusted.
        self._has_records = wants_records and not damage
        if self.checkpoint:
            progress = self.checkpoint.process
            self.folding = Folding(progress["released_until_ns"], progress["released_spans"], False)
        if header.is_totals_only:
            spans = self.checkpoint.span_count() if self.checkpoint else 0
            self.folding = self.folding._replace(spans=spans, totals_only=True)
        elif self._from_totals and self.folding.until_ns:
            spans = self.folding.spans + self._count_hidden_spans(chunks)
            self.folding = self.folding._replace(spans=spans)
        self._unlisted = self._drop_uncopied(chunks) if self._copies else chunks
        return damage

    def new_chunks(self, header: Header) -> tuple[list[Chunk], str | None]:
        """Return the chunks that earlier calls have not, and a description of any damage.

        Raises `OvertakenError` if some of them may have been reused already.
        """
        if not self._has_records:
            return [], None
        chunks, self._unlisted, damage = self._unlisted, None, None
        if chunks is None:
            self._copies = {}
            chunks, damage = self._chunks_since_last_call(header)
        wanted = []
        for chunk in chunks:
            position = self._positions.get(chunk.stream, _Position())
            first_wanted = max(position.released_below, position.chunk if self._from_totals else 0)
            if chunk.stream not in fold.SPECIAL_STREAMS and chunk.number >= first_wanted:
                if self._from_totals and chunk.number == position.chunk:
                    chunk = chunk._replace(folded_slots=position.slot)
                wanted.append(self._in_time_order(chunk, header))
        return wanted, damage

    def read(self, chunk: Chunk, skip: int, hashed: int) -> Slots:
        if copy := self._copies.get(chunk.number):
            return copy._replace(words=copy.words[skip:])
        return super().read(chunk, skip, hashed)

    def _list(self, header: Header) -> tuple[list[Chunk], str | None]:
        """Return the chunks up to some number, and any damage."""
        chunks, damage = list_settled_chunks(self.path, header)
        if _is_unfinished_copy(header):  # records with lower numbers than its log's may yet come
            while chunks and chunks[-1].stream in fold.SPECIAL_STREAMS:
                chunks.pop()
        return chunks, damage

    def _chunks_since_last_call(self, header: Header) -> tuple[list[Chunk], str | None]:
        chunks, damage = self._list(header)
        new = [chunk for chunk in chunks if chunk.number >= self._count]
        if damage:
            return [], damage
        # A number is missing if its chunk has been reused. That may have been one of the log's.
        is_missing_one = bool(new) and new[-1].number >= self._count + len(new)
        # While its worker is far ahead of the upload, a copy gets new totals but no records.
        may_have_gap = is_missing_one or (not new and _is_unfinished_copy(header))
        if (is_missing_one and self._from_totals) or (may_have_gap and self._has_released(header)):
            raise OvertakenError(f"{self.path} was folded faster than it could be read")
        self._count = new[-1].number + 1 if new else self._count
        return new, None

    def _has_released(self, header: Header) -> bool:
        """Whether a chunk that was never listed has been released since the file was opened."""
        try:
            checkpoint = read_log(self.path, header).checkpoint
        except DamagedTotalsError:
            return True
        if checkpoint is None:
            return False
        known = (position.released_below for position in self._positions.values())
        return bool((checkpoint[fold.STREAM]["released_below"] > max([self._count, *known])).any())

    def _read_totals(self, header: Header, decoder: Decoder) -> None:
        checkpoint, kept, _ = read_log(self.path, header)
        for slots in kept:
            if decoder.decode(slots)[1] < len(slots):
                raise DamagedTotalsError
        if checkpoint is not None:
            checkpoint.check(decoder.labels)
            streams = checkpoint[fold.STREAM].tuples(*fold.STREAM.columns)
            self._positions = {stream: _Position(*position) for stream, *position in streams}
            self.checkpoint = checkpoint

    def _describe_missing_chunks(self, header: Header, chunks: Sequence[Chunk]) -> str | None:
        """Describe the damage, if the file lacks a chunk that cannot have been reused."""
        if self.checkpoint is None:
            has_gap = len(chunks) < self._count and not _is_unfinished_copy(header)
            return _DAMAGED_TOTALS if has_gap else None
        present = {(chunk.stream, chunk.number) for chunk in chunks}
        for stream, (number, _, released_below) in self._positions.items():
            was_listed = number < self._count or header.ending != fmt.RUNNING
            if was_listed and number >= released_below and (stream, number) not in present:
                return "lacks the records that follow its totals"
        return None

    def _count_hidden_spans(self, chunks: Sequence[Chunk]) -> int:
        """Count the spans that are not released yet, but ended before the timeline is whole."""
        count, until_ns = 0, self.folding.until_ns
        for chunk in chunks:
            released_below = self._positions.get(chunk.stream, _Position()).released_below
            is_listed = chunk.stream not in fold.SPECIAL_STREAMS and chunk.number >= released_below
            if is_listed and chunk.first_ns <= until_ns:
                with contextlib.suppress(OvertakenError):
                    slots = read_slots(self.path, chunk, 0, fmt.HASH_FACTOR).words
                    count += count_span_ends(slots[slots[:, 1] <= until_ns, 0].astype(np.uint8))
        return count

    def _copy_newest(self, chunks: Sequence[Chunk]) -> None:
        """Copy the newest records into memory, before the process can reuse their chunks."""
        copied_bytes = 0
        for end_ns, chunk in sorted(_with_end_times(chunks), reverse=True):
            if copied_bytes > _MAX_COPIED_BYTES and end_ns < MAX_TIME_NS:
                return
            with contextlib.suppress(OvertakenError):  # the checkpoint will say that it is gone
                self._copies[chunk.number] = read_slots(self.path, chunk, 0, fmt.HASH_FACTOR)
                copied_bytes += chunk.size

    def _drop_uncopied(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Leave out of the timeline the folded chunks that are too old to have been copied."""
        kept, until_ns = [], self.folding.until_ns
        for end_ns, chunk in _with_end_times(chunks):
            position = self._positions.get(chunk.stream, _Position())
            if chunk.number in self._copies or chunk.number >= position.chunk:
                kept.append(chunk)
            elif chunk.number >= position.released_below:
                until_ns = max(until_ns, end_ns)
        self.folding = self.folding._replace(until_ns=until_ns)
        return sorted(kept, key=lambda chunk: chunk.number)


def _is_unfinished_copy(header: Header) -> bool:
    return bool(header.loss_causes & fmt.LOSS_UNSENT)


def list_settled_chunks(path: str, header: Header) -> tuple[list[Chunk], str | None]:
    """Return every chunk up to some number that has not been reused, and any damage."""
    chunks, damage = list_all_chunks(path, header)
    if header.ending == fmt.RUNNING and chunks:
        # One pass can see a chunk, but miss an earlier one that lies before it in the file.
        newest = chunks[-1].number
        chunks, damage = list_all_chunks(path, header)
        chunks = [chunk for chunk in chunks if chunk.number <= newest]
    return chunks, damage


def _with_end_times(chunks: Sequence[Chunk]) -> list[tuple[int, Chunk]]:
    """Pair each chunk of records with the start of its stream's next one, or with MAX_TIME_NS."""
    pairs = []
    next_ns: dict[int, int] = {}  # by stream
    for chunk in reversed(chunks):
        if chunk.stream not in fold.SPECIAL_STREAMS:
            pairs.append((next_ns.get(chunk.stream, MAX_TIME_NS), chunk))
            next_ns[chunk.stream] = chunk.first_ns
    return pairs


def read_log(path: str, header: Header) -> Log:
    """Read a file's log, trying again while its process changes it. Raises `DamagedTotalsError`."""
    earlier_chunks = None
    for _ in range(_MAX_ATTEMPTS):
        chunks, _ = list_all_chunks(path, header)
        if chunks == earlier_chunks:
            break  # the file has not changed, so it really is damaged
        with contextlib.suppress(DamagedTotalsError, OvertakenError):
            return _read_log(path, chunks)
        if _is_unfinished_copy(header):  # its newest checkpoint may not have arrived in full
            with contextlib.suppress(DamagedTotalsError, OvertakenError):
                return _read_log(path, _without_log_after_gap(chunks))
        earlier_chunks = chunks
    raise DamagedTotalsError


def _without_log_after_gap(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Leave out the log's chunks that come after the last one that is missing."""
    positions = {chunk.first_ns for chunk in chunks if chunk.stream == fold.LOG_STREAM}
    after_gap = max((each for each in positions if each - 1 not in positions), default=0)
    return [each for each in chunks if each.stream != fold.LOG_STREAM or each.first_ns < after_gap]


def _read_log(path: str, chunks: Sequence[Chunk]) -> Log:
    """Read the log in these chunks. Raises `DamagedTotalsError` if part is missing or invalid."""
    needed: dict[Chunk, Slots] = {}
    # The chunks of these streams have their position in place of a time.
    log, kept = (
        {chunk.first_ns: chunk for chunk in chunks if chunk.stream == stream}
        for stream in (fold.LOG_STREAM, fold.KEPT_STREAM)
    )

    def slots_at(stream: dict[int, Chunk], position: int) -> IntArray:
        slots = position in stream and read_slots(path, stream[position], 0, fmt.HASH_FACTOR)
        if not (slots and slots.is_complete):
            raise DamagedTotalsError
        needed[stream[position]] = slots
        return slots.words

    record, parts = None, []
    for position in range(max(log, default=-1), -1, -1):
        slots = slots_at(log, position)
        if record := last_checkpoint_in(slots):
            # The oldest are read first, since they are the next to be reused.
            parts = [slots_at(log, earlier) for earlier in range(record.first_chunk, position)]
            parts.append(slots[: record.slot])
            break
    positions = itertools.takewhile(kept.__contains__, itertools.count())
    kept_slots = [slots_at(kept, position) for position in positions]
    if record is None:
        return Log(None, kept_slots, needed)
    if sum(map(len, kept_slots)) < record.kept_slots:
        raise DamagedTotalsError
    return Log(decode_entries(np.concatenate(parts)), kept_slots, needed)
