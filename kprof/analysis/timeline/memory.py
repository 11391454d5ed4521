"""The timeline's memory tracks: the live bytes in each memory space, after every change."""

from collections.abc import Iterator

import numpy as np

from kprof.analysis.memory.ledger import History, Ledger
from kprof.analysis.memory.totals import ProcessMemory
from kprof.analysis.timeline.batches import NO_LEVELS, MemoryLevels, Window, concatenate_columns
from kprof.analysis.timeline.tracks import Tracks
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray
from kprof.tracefile.read.reader import Reader


class MemoryLevelBuilder:
    """Turns one process's allocations and deallocations into `MemoryLevels`, batch by batch."""

    def __init__(self, reader: Reader, tracks: Tracks, window: Window) -> None:
        self._reader = reader
        self._tracks = tracks
        self._window = window
        self._is_done = False  # whether `read_folded` has yielded every level
        # These are all by memory space.
        self._ledgers: dict[str, Ledger] = {}
        self._track_indexes: dict[str, int] = {}
        self._bytes_before_window: dict[str, int] = {}

    def read_folded(self) -> Iterator[MemoryLevels]:
        """If the timeline lacks allocations, yield all of the file's levels, from its totals.

        What remains of the timeline cannot tell how much was live before it. So the levels come
        from the totals' history, as far as that goes, and are exact only after it.
        """
        folding, checkpoint = self._reader.folded, self._reader.checkpoint
        has_folded_blocks = checkpoint is not None and len(checkpoint[fold.SPACE]) > 0
        if not (folding and (folding.totals_only or (folding.until_ns and has_folded_blocks))):
            return
        self._reader = reader = Reader(self._reader.process, from_totals=True)
        if reader.checkpoint:
            memory = ProcessMemory(reader)
            memory.restore(reader.checkpoint, np.zeros_like(reader.checkpoint.parent_of))
            self._ledgers.update(memory.spaces)
        start_ns, shift_ns = reader.process.header.start_ns, reader.process.shift_ns
        outlines = {
            space: _outline(each.history, start_ns) for space, each in self._ledgers.items()
        }
        now_ns = reader.checkpoint.process["last_ns"] if reader.checkpoint else start_ns
        yield self._in_window(outlines, now_ns + shift_ns)
        for batch in reader.batches():
            yield self.add(batch, int(batch.time[-1]) + shift_ns)
        self._is_done = True

    def add(self, batch: Batch, now_ns: int) -> MemoryLevels:
        """Take the next records, and return the levels that lie in the window.

        `now_ns` is the trace time up to which the file has been read. Once that is in the window,
        each space that was already in use gets a first level at the window's start.
        """
        if self._is_done:
            return NO_LEVELS
        records = batch[(batch.kind == fmt.ALLOCATE) | (batch.kind == fmt.DEALLOCATE)]
        label_ids, index = np.unique(records.label, return_inverse=True)
        spaces = [self._reader.labels[label_id].memory_space for label_id in label_ids.tolist()]
        curves = {}
        for space in dict.fromkeys(spaces):
            in_space = records[np.array([other == space for other in spaces])[index]]
            ledger = self._ledgers.setdefault(space, Ledger())
            curves[space] = in_space.time, ledger.add(in_space, np.zeros(len(in_space), np.int64))
        return self._in_window(curves, now_ns)

    def _in_window(self, curves: dict[str, tuple[IntArray, IntArray]], now_ns: int) -> MemoryLevels:
        """Cut each space's file times and levels to the window. `now_ns` is as for `add`."""
        from_ns, to_ns = self._window
        changes: list[tuple[str, IntArray, IntArray]] = []  # a space, times, and levels
        for space, (file_times, levels) in curves.items():
            times = file_times + self._reader.process.shift_ns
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


def _outline(history: History, start_ns: int) -> tuple[IntArray, IntArray]:
    """Return times and levels that hold each interval's highest level until its last change.

    `start_ns` is the file's start, from which the intervals count.
    """
    ends, highest, last = history
    shift = fold.history_shift(int(ends.max(initial=start_ns)) - start_ns)
    starts = start_ns + (ends - start_ns >> shift << shift)
    times = np.maximum.accumulate(np.stack([starts, ends], axis=1).ravel())
    return times, np.stack([highest, last], axis=1).ravel()
