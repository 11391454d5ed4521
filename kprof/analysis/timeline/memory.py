"""The timeline's memory tracks: the live bytes in each memory space, after every change."""

import numpy as np

from kprof.analysis.memory.ledger import Ledger
from kprof.analysis.timeline.batches import NO_LEVELS, MemoryLevels, Window, concatenate_columns
from kprof.analysis.timeline.tracks import Tracks
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray
from kprof.tracefile.read.reader import Reader


class MemoryLevelBuilder:
    """Turns one process's allocations and deallocations into `MemoryLevels`, batch by batch."""

    def __init__(self, reader: Reader, tracks: Tracks, window: Window) -> None:
        self._reader = reader
        self._tracks = tracks
        self._window = window
        # These are all by memory space.
        self._ledgers: dict[str, Ledger] = {}
        self._track_indexes: dict[str, int] = {}
        self._bytes_before_window: dict[str, int] = {}

    def add(self, batch: Batch, now_ns: int) -> MemoryLevels:
        """Take the next records, and return the levels that lie in the window.

        `now_ns` is the trace time up to which the file has been read. Once that is in the window,
        each space that was already in use gets a first level at the window's start.
        """
        from_ns, to_ns = self._window
        records = batch[(batch.kind == fmt.ALLOCATE) | (batch.kind == fmt.DEALLOCATE)]
        label_ids, index = np.unique(records.label, return_inverse=True)
        spaces = [self._reader.labels[label_id].memory_space for label_id in label_ids.tolist()]
        changes: list[tuple[str, IntArray, IntArray]] = []  # a space, times, and levels
        for space in dict.fromkeys(spaces):
            in_space = records[np.array([other == space for other in spaces])[index]]
            ledger = self._ledgers.setdefault(space, Ledger())
            levels = ledger.add(in_space, np.zeros(len(in_space), np.int64))
            times = in_space.time + self._reader.process.shift_ns
            first, stop = times.searchsorted(from_ns), times.searchsorted(to_ns, "right")
            if first:
                self._bytes_before_window[space] = int(levels[first - 1])
            if first < stop:
                changes.append((space, times[first:stop], levels[first:stop]))
        if now_ns >= from_ns:
            initial = [
                (space, np.array([from_ns]), np.array([level]))
                for space, level in self._bytes_before_window.items()
            ]
            changes = initial + changes
            self._bytes_before_window = {}
        tables = [
            MemoryLevels(np.full(len(times), self._track_of(space)), times, levels)
            for space, times, levels in changes
        ]
        return concatenate_columns(tables, NO_LEVELS)

    def _track_of(self, space: str) -> int:
        if space not in self._track_indexes:
            self._track_indexes[space] = self._tracks.add("memory", f"{space} memory")
        return self._track_indexes[space]
