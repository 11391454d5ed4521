"""Saving the totals in the file: the log of entries and checkpoints, and the kept stream.

Any step here may be interrupted by an exception from a signal handler, and is then repeated. At
worst that writes an entry twice, or leaves an entry's number unused.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from kprof.tracefile import fold_layout
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.table import Key, Table
from kprof.tracefile.packing import pack_slot
from kprof.tracefile.streams import FileSpace, Stream

_WORD_MASK = (1 << 64) - 1
_MIN_REWRITES = 8  # of unchanged entries, at a checkpoint when the log is too long


class _Saved(NamedTuple):
    """The latest record of an entry."""

    number: int  # the entry's
    position: int  # that of the log's chunk that has the record
    size: int  # in bytes


class Log:
    """Saves the entries of `table` in chunks from `space`."""

    def __init__(self, table: Table, space: FileSpace) -> None:
        self._table, self._space = table, space
        self._log = Stream(fold_layout.LOG_STREAM)
        self._kept = Stream(fold_layout.KEPT_STREAM)
        self._saved: OrderedDict[Key, _Saved] = OrderedDict()  # oldest record first
        self._new_numbers = itertools.count()
        self._free_numbers: list[int] = []
        #: The size of the entries' latest records. The log is about twice as large.
        self.entry_bytes = 0

    def keep(self, record: bytes) -> None:
        """Append a record to the kept stream."""
        self._append(self._kept, record)

    def checkpoint(self) -> None:
        """Save the entries that have changed, commit them, and free the chunks that this allows."""
        table = self._table
        changed = list(table.changed)
        for key in changed:
            self._save(key)
            del table.changed[key]
        self._rewrite_oldest(max(len(changed), _MIN_REWRITES))
        first_needed = next(iter(self._saved.values())).position
        record = _pack_columns(fmt.CHECKPOINT, 0, 0, (first_needed, self._kept.slot_count))
        self._append(self._log, record)
        while self._log.chunks[0].position < first_needed:
            self._space.free_oldest(self._log)

    def _rewrite_oldest(self, limit: int) -> None:
        """If the log is long, save again up to `limit` entries that keep its old chunks in use."""
        chunks = list(self._log.chunks)[:-1]  # the last is still being written
        excess_bytes = sum(chunk.size for chunk in chunks) - self.entry_bytes * 3 // 2
        first_wanted = 0
        for chunk in chunks:
            if excess_bytes > 0:
                excess_bytes -= chunk.size
                first_wanted = chunk.position + 1
        for key, saved in list(itertools.islice(self._saved.items(), limit)):
            if saved.position < first_wanted:
                self._save(key)

    def _save(self, key: Key) -> None:
        """Append an entry's record to the log."""
        values, previous = self._table.committed.get(key), self._saved.get(key)
        if values is None:
            if previous:
                empty = _pack_columns(fmt.ENTRY, fold_layout.EMPTY_ENTRY, previous.number, (0,))
                self._append(self._log, empty)
                del self._saved[key]
                self.entry_bytes -= previous.size
                self._free_numbers += [previous.number]
            self._table.committed.pop(key, None)
            return
        entry_type, *key_columns = key
        if entry_type < 0:  # see `unsaved_type`
            return
        if previous is None:
            # Note its number first, so that no interruption can lead to saving it under two.
            number = self._free_numbers.pop() if self._free_numbers else next(self._new_numbers)
            previous = self._saved[key] = _Saved(number, 0, 0)
        record = _pack_columns(fmt.ENTRY, entry_type, previous.number, (*key_columns, *values))
        self._append(self._log, record)
        saved = _Saved(previous.number, self._log.chunk_count - 1, len(record))
        self._saved.move_to_end(key)
        self._saved[key] = saved
        self.entry_bytes += saved.size - previous.size

    def _append(self, stream: Stream, record: bytes) -> None:
        if not stream.has_room(len(record)):
            # These streams' chunks have their position where others have the time of a record.
            self._space.extend(stream, len(record), stream.chunk_count)
        stream.put(record)


def _pack_columns(kind: int, flags: int, ref: int, columns: Iterable[int]) -> bytes:
    """Return a record with the first column as its value, and a field for each other but zeros."""
    first, *others = columns
    fields = [
        fmt.SLOT.pack(fmt.FIELD | tag << fmt.REF_SHIFT, value & _WORD_MASK)
        for tag, value in enumerate(others, 1)
        if value
    ]
    return pack_slot(kind, flags, 1 + len(fields), ref, first & _WORD_MASK) + b"".join(fields)
