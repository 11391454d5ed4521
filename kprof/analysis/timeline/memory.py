"""The bytes alive in one process's memory spaces, change by change."""

import numpy as np

from kprof.analysis.memory.ledger import Ledger
from kprof.analysis.timeline.batches import NO_LEVELS, Levels, Window, joined
from kprof.analysis.timeline.tracks import Tracks
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, Column
from kprof.tracefile.read.reader import Reader


class LevelMaker:
    def __init__(self, reader: Reader, tracks: Tracks, window: Window) -> None:
        self._reader, self._tracks, self._window = reader, tracks, window
        self._ledgers: dict[str, Ledger] = {}
        self._track_of: dict[str, int] = {}
        self._before: dict[str, int] = {}  # the levels with which the window opens

    def add(self, batch: Batch, now_ns: int) -> Levels:
        """Take the records up to `now_ns`, and return the levels that lie in the window."""
        from_ns, to_ns = self._window
        blocks = batch[(batch.kind == fmt.ALLOCATE) | (batch.kind == fmt.DEALLOCATE)]
        ids, index = np.unique(blocks.label, return_inverse=True)
        spaces = [self._reader.labels[label].file for label in ids.tolist()]
        found: list[tuple[str, Column, Column]] = []
        for space in dict.fromkeys(spaces):
            chosen = blocks[np.array([other == space for other in spaces])[index]]
            ledger = self._ledgers.setdefault(space, Ledger())
            levels = ledger.add(chosen, np.zeros(len(chosen), np.int64))
            times = chosen.time + self._reader.process.shift_ns
            first, last = times.searchsorted(from_ns), times.searchsorted(to_ns, "right")
            if first:
                self._before[space] = int(levels[first - 1])
            if first < last:
                found.append((space, times[first:last], levels[first:last]))
        if now_ns >= from_ns:
            found[:0] = [(s, np.array([from_ns]), np.array([n])) for s, n in self._before.items()]
            self._before = {}
        parts = [Levels(np.full(len(t), self._track(space)), t, n) for space, t, n in found]
        return joined(parts, NO_LEVELS)

    def _track(self, space: str) -> int:
        if space not in self._track_of:
            self._track_of[space] = self._tracks.add("memory", f"{space} memory")
        return self._track_of[space]
