"""Folding one file a little at a time, and releasing the chunks that are no longer needed."""

import struct

from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.log import Log
from kprof.tracefile.fold.pause_times import PauseTimes
from kprof.tracefile.fold.records import RecordFolder, TimedRecord
from kprof.tracefile.fold.table import Entry, Table, unsaved_type
from kprof.tracefile.streams import Chunk, FileSpace, Stream

# A fold reads more slots than the program writes between two folds, so that it catches up. It
# stops early once it has looked at many entries. Either limit is a millisecond or two of work.
_SLOTS_BETWEEN_FOLDS = 48
_MAX_FOLDED_SLOTS = 128
_MAX_WORKING_ENTRIES = 200
_MAX_UNSAVED_ENTRIES = 200
# With totals only, a chunk stays free for a while, so that a reader has time to copy it.
_TOTALS_ONLY_CHUNK = 16 << 10
_TOTALS_ONLY_FREE_BYTES = 256 << 10
_MAX_CHECKPOINT_BYTES = 64 << 10  # about
_MAX_RESERVE_BYTES = 128 << 10

_SIGNED_SLOT = struct.Struct("<Qq")
_SPAN_ENDS = frozenset({fmt.END, fmt.SECTION_STOP, fmt.LOOP_END})
_LOW_HALF = 0xFFFFFFFF

#: Where the cursor is, as the position of its chunk in the stream, and what is in force there.
_CURSOR = unsaved_type(-1, "", "position context path time_ns")
#: What the folded records of a chunk add to the `process` entry when the chunk is released.
_FOLDED_CHUNK = unsaved_type(-2, "number", "spans last_ns")


class Folding:
    """Folds `stream`, the only stream of records in the file whose chunks come from `space`.

    `start_ns` and `flags` are those of the file's header.
    """

    def __init__(
        self, stream: Stream, space: FileSpace, start_ns: int, flags: int, pauses: PauseTimes
    ) -> None:
        self._stream, self._space, self._start_ns = stream, space, start_ns
        self._keeps_timeline = not flags & fmt.FILE_TOTALS_ONLY
        if not self._keeps_timeline:
            space.max_chunk = min(space.max_chunk, _TOTALS_ONLY_CHUNK)
            space.min_free_bytes = _TOTALS_ONLY_FREE_BYTES
        self._table = Table()
        self._log = Log(self._table, space)
        self._records = RecordFolder(self._table, start_ns, bool(flags & fmt.FILE_PAUSED), pauses)
        self._pauses = pauses
        self._kept_labels: set[int] = set()
        self._kept_metadata: dict[bytes, bytes] = {}
        self._mapped: tuple[Chunk, memoryview] | None = None  # the cursor's chunk
        #: The next fold is due when the stream has had this many slots.
        self.due_at_slot = 0

    def fold(self) -> bool:
        """Fold some records, and release chunks. Return False if there was nothing to do.

        Raises NoRoomError or OSError if the totals cannot be saved. The file is then as valid as
        it was before the call.
        """
        table = self._table
        table.begin()
        self._pauses.refresh()
        progress = table.get(fold_layout.STREAM, self._stream.number)
        cursor = table.get(_CURSOR)
        has_folded = self._fold_records(progress, cursor)
        self._release_chunks(progress, cursor)
        table.commit()
        chunks = self._stream.chunks
        has_released = chunks[0].number < progress.released_below
        if has_released or len(table.changed) > _MAX_UNSAVED_ENTRIES:
            self._log.checkpoint()
        while chunks[0].number < progress.released_below:
            self._space.free_oldest(self._stream)
        self.due_at_slot = self._stream.slot_count + _SLOTS_BETWEEN_FOLDS
        return has_folded or has_released

    def _fold_records(self, progress: Entry, cursor: Entry) -> bool:
        """Fold the next records, and move the cursor past them. Return whether it moved."""
        chunks, slots_left = self._stream.chunks, _MAX_FOLDED_SLOTS
        before = cursor.position, progress.slot
        while slots_left > 0 and len(self._table.working) < _MAX_WORKING_ENTRIES:
            chunk = chunks[cursor.position - chunks[0].position]
            if self._mapped is None or self._mapped[0] != chunk:
                self._mapped = chunk, self._space.map(chunk)
            view = self._mapped[1]
            commit = int.from_bytes(view[fmt.COMMIT_OFFSET : fmt.COMMIT_OFFSET + 8], "little")
            progress.chunk, count = chunk.number, commit & fmt.COUNT_MASK
            if progress.slot < count:
                first = progress.slot
                progress.slot = self._fold_slots(chunk, view, first, min(count, first + slots_left))
                slots_left -= progress.slot - first
            elif chunk is chunks[-1]:
                break
            else:
                cursor.position += 1
                cursor.context = cursor.path = progress.slot = 0
        return before != (cursor.position, progress.slot)

    def _fold_slots(self, chunk: Chunk, view: memoryview, slot: int, stop: int) -> int:
        """Fold a chunk's records that start from `slot` to before `stop`. Return the next slot."""
        table = self._table
        cursor, folded = table.get(_CURSOR), table.get(_FOLDED_CHUNK, chunk.number)
        while slot < stop:
            offset = fmt.CHUNK_HEADER_SIZE + slot * fmt.SLOT.size
            head, value = _SIGNED_SLOT.unpack_from(view, offset)
            kind, flags, ref = head & 0xFF, head >> fmt.FLAGS_SHIFT & 0xFF, head >> fmt.REF_SHIFT
            length = head >> fmt.LENGTH_SHIFT & 0xFFFF
            slot += length
            end = offset + length * fmt.SLOT.size
            if kind in fmt.TIMED_KINDS:
                # As for a reader, time never runs backwards within a stream.
                cursor.time_ns = folded.last_ns = max(value, cursor.time_ns, self._start_ns)
                folded.spans += kind in _SPAN_ENDS
                fields = _fields_in(view[offset + fmt.SLOT.size : end]) if length > 1 else {}
                track, thread = cursor.context & _LOW_HALF, cursor.context >> 32 & _LOW_HALF
                self._records.add(
                    TimedRecord(
                        kind, flags, ref, cursor.time_ns, track, thread, cursor.path, fields
                    )
                )
            elif kind == fmt.CONTEXT:
                cursor.context, cursor.path = value, ref
            elif kind in (fmt.LABEL, fmt.META, fmt.ATTACHMENT, fmt.STACKS):
                self._keep(kind, flags, ref, bytes(view[offset:end]))
            if len(table.working) >= _MAX_WORKING_ENTRIES:
                break
        return slot

    def _keep(self, kind: int, flags: int, ref: int, record: bytes) -> None:
        """Copy labels, metadata or an attachment to the kept stream, unless it is there."""
        if kind in (fmt.ATTACHMENT, fmt.STACKS):  # the one stream has each only once
            self._log.keep(record)
            return
        first, second = _texts_in(record)
        if kind == fmt.LABEL and ref not in self._kept_labels:
            self._records.define_label(ref, flags, second)
            self._log.keep(record)
            self._kept_labels.add(ref)
        elif kind == fmt.META and self._kept_metadata.get(first) != second:
            self._kept_metadata.pop(first, None)  # in case the next line is interrupted
            self._log.keep(record)
            self._kept_metadata[first] = second

    def _release_chunks(self, progress: Entry, cursor: Entry) -> None:
        """Mark the oldest folded chunks as released, as far as free space is wanted."""
        process, space = self._table.get(fold_layout.PROCESS), self._space
        # A checkpoint cannot use the chunks that it releases, so some must be free before it.
        wanted = 3 * space.max_chunk + min(self._log.entry_bytes, _MAX_CHECKPOINT_BYTES)
        # A record that is too large for any free chunk needs room at the file's end.
        wanted += min(space.max_size // 16, _MAX_RESERVE_BYTES)
        free_bytes = space.free_bytes + space.max_size - space.size
        for chunk in self._stream.chunks:
            if chunk.position == cursor.position or (self._keeps_timeline and free_bytes >= wanted):
                break
            free_bytes += chunk.size
            progress.released_below = max(progress.released_below, chunk.number + 1)
            if folded := self._table.pop(_FOLDED_CHUNK, chunk.number):
                process.released_spans += folded.spans
                process.released_until_ns = max(process.released_until_ns, folded.last_ns)


def _fields_in(slots: memoryview) -> dict[int, int]:
    """Return, by tag, the fields in the slots that continue a record."""
    return {
        head >> fmt.REF_SHIFT: value
        for head, value in _SIGNED_SLOT.iter_unpack(slots)
        if head & 0xFF == fmt.FIELD
    }


def _texts_in(record: bytes) -> tuple[bytes, bytes]:
    """Return the two strings of a record. They are empty if it has no text slots."""
    starts = range(fmt.SLOT.size + 1, len(record), fmt.SLOT.size)
    text = b"".join(record[start : start + fmt.TEXT_PER_SLOT] for start in starts)
    first_size, second_size = fmt.TEXT_SIZES.unpack_from(text.ljust(fmt.TEXT_SIZES.size, b"\0"))
    body = text[fmt.TEXT_SIZES.size :]
    return body[:first_size], body[first_size : first_size + second_size]
