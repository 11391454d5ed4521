"""Finding what has changed in a worker's trace file, as steps for the client's copy to take.

A file of format 1 only grows. A folded file also reuses chunks, perhaps before they have been sent.
Each step is a list that starts with its name:

    write      add slots to a chunk. Then come the chunk's number, size, stream and first time, the
               number of slots that were sent before, the new slots, and the hash of them all
    free       the chunks with the numbers that follow are no longer needed
    draft      hide the following steps from the copy's readers, since they leave a gap for a while
    publish    show them

The copy is a valid trace file after every step, so it loses only its end if the worker is killed.
"""

from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.header import Header
from kprof.tracefile.read import folded
from kprof.tracefile.read.checkpoint import DamagedTotalsError
from kprof.tracefile.read.chunks import Chunk, ChunkList, Slots, read_slots

Step: TypeAlias = list[Any]


class _Sent(NamedTuple):
    """How much of one chunk has been sent."""

    chunk: Chunk
    slots: int = 0
    running_hash: int = fmt.HASH_FACTOR  # of those slots


class FileChanges:
    """Reads the trace file at `path` in rounds, and yields each of its slots at most once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._growing_chunks = ChunkList(path)  # used until the file is folded
        self._first_unlisted = 0  # the number of the first chunk that no round has seen
        self._in_copy: dict[int, _Sent] = {}  # by the chunk's number
        self._unfinished: list[Chunk] = []  # the chunks of records that may have more, by number
        #: Whether the last round sent everything that the file had at its start.
        self.has_caught_up = False

    def round(self, header: Header) -> Iterator[Step]:
        """Yield the steps that bring the copy up to date. Exhaust this before the next round."""
        self.has_caught_up = False
        if header.is_folded:
            self.has_caught_up = yield from self._folded_round(header)
            return
        try:
            self._add_chunks(self._growing_chunks.new_chunks(header)[0])
        except OvertakenError:  # it has just begun to fold
            return
        self.has_caught_up = yield from self._send_records()

    def _folded_round(self, header: Header) -> Generator[Step, None, bool]:
        """Send the records, then the totals. Return whether all of them could be read."""
        # In this order, any chunk that the list lacks is among those that the totals have released.
        chunks, _ = folded.list_settled_chunks(self._path, header)
        try:
            log = folded.read_log(self._path, header)
        except DamagedTotalsError:
            return False
        streams = log.checkpoint[fold.STREAM] if log.checkpoint else None
        pairs = streams.tuples("stream", "released_below") if streams else ()
        released_below = {pair[0]: pair[1] for pair in pairs}

        def is_released(chunk: Chunk) -> bool:
            return chunk.number < released_below.get(chunk.stream, 0)

        # The copy's old totals, followed by the records that remain, would miss what was released.
        has_gap = max(released_below.values(), default=0) > self._first_unlisted
        has_gap = has_gap or any(map(is_released, self._unfinished))
        self._add_chunks([chunk for chunk in chunks if chunk.number >= self._first_unlisted])
        self._unfinished = [chunk for chunk in self._unfinished if not is_released(chunk)]
        if has_gap:
            yield ["draft"]
            yield from self._free(filter(is_released, self._copied_chunks(of_records=True)))
        has_all_records = yield from self._send_records()
        if not has_all_records:
            if not has_gap:
                return False
            # The program is faster than the upload. Its totals alone are still worth having.
            yield from self._free(self._copied_chunks(of_records=True))
            self._unfinished, self._first_unlisted = [], 0
        yield from self._send_log(log.chunks)
        yield from self._free(filter(is_released, self._copied_chunks(of_records=True)))
        if has_gap:
            yield ["publish"]
        return has_all_records

    def _add_chunks(self, chunks: list[Chunk]) -> None:
        """Take note of newly listed chunks, which are sorted by number."""
        self._unfinished += [chunk for chunk in chunks if chunk.stream not in fold.SPECIAL_STREAMS]
        if chunks:
            self._first_unlisted = chunks[-1].number + 1

    def _send_records(self) -> Generator[Step, None, bool]:
        """Send the new records. Stop, and return False, at a chunk that cannot be read.

        A stream's chunk is full once its next chunk exists. Chunks are listed before they are read,
        and sent in order, so a live reader of the copy never sees a chunk before the whole of the
        previous one.
        """
        chunks = self._unfinished
        newest_of_stream = {chunk.stream: chunk for chunk in chunks}
        self._unfinished = []
        for index, chunk in enumerate(chunks):
            sent = self._in_copy.get(chunk.number, _Sent(chunk))
            try:
                slots = read_slots(self._path, chunk, sent.slots, sent.running_hash)
            except OvertakenError:
                slots = None
            if slots is None or not slots.is_complete:  # or its commit word was changing
                self._unfinished += chunks[index:]
                return False
            yield from self._write(sent, slots)
            if newest_of_stream[chunk.stream] is chunk:
                self._unfinished.append(chunk)
        return True

    def _send_log(self, needed: dict[Chunk, Slots]) -> Iterator[Step]:
        """Send what is new in the kept stream and the log, and free the log's older chunks."""
        kept = sorted(
            (chunk for chunk in needed if chunk.stream == fold.KEPT_STREAM),
            key=lambda chunk: chunk.number,
        )
        # The log's new chunks go newest first. An earlier checkpoint among them could need the rest
        # of a chunk that was reused before it was sent, and a reader must not find that one.
        log = sorted(
            (chunk for chunk in needed if chunk.stream == fold.LOG_STREAM),
            key=lambda chunk: (chunk.number not in self._in_copy, -chunk.number),
        )
        for chunk in kept + log:
            sent, slots = self._in_copy.get(chunk.number, _Sent(chunk)), needed[chunk]
            yield from self._write(sent, slots._replace(words=slots.words[sent.slots :]))
        yield from self._free(set(self._copied_chunks(of_records=False)).difference(needed))

    def _copied_chunks(self, of_records: bool) -> list[Chunk]:
        """Return the copy's chunks of records, or else those of its log and its kept stream."""
        chunks = (sent.chunk for sent in self._in_copy.values())
        return [chunk for chunk in chunks if (chunk.stream in fold.SPECIAL_STREAMS) != of_records]

    def _write(self, sent: _Sent, new: Slots) -> Iterator[Step]:
        """Yield the step that adds `new` to a chunk, unless the copy has that much already."""
        chunk = sent.chunk
        if len(new.words) or chunk.number not in self._in_copy:
            self._in_copy[chunk.number] = _Sent(chunk, sent.slots + len(new.words), new.hashed)
            place = chunk.number, chunk.size, chunk.stream, chunk.first_ns, sent.slots
            yield ["write", *place, new.words.tobytes(), new.hashed]

    def _free(self, chunks: Iterable[Chunk]) -> Iterator[Step]:
        if numbers := sorted(chunk.number for chunk in chunks):
            for number in numbers:
                del self._in_copy[number]
            yield ["free", *numbers]
