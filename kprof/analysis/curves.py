"""The bytes alive over a whole run, added up over its processes, in a fixed number of steps."""

import numpy as np

from kprof.analysis.pieces import Piece
from kprof.analysis.spans import SpanStream
from kprof.tracefile.batch import Column

STEPS = 4096


class _Curve:
    """Steps of 2**grain nanoseconds. They double in length whenever the run outgrows them."""

    def __init__(self) -> None:
        self.grain = 0
        self.total = np.zeros(STEPS, np.int64)  # of the processes that are over
        # Of the process being read, and -1 in a step where nothing changed.
        self._highest, self._last = np.full((2, STEPS), -1)

    def cover(self, time_ns: int) -> None:
        while time_ns >> self.grain >= STEPS:
            self.grain += 1
            early, late = self._last[::2], self._last[1::2]
            self._last = _padded(np.where(late < 0, early, late), -1)
            self._highest = _padded(self._highest.reshape(-1, 2).max(axis=1), -1)
            self.total = _padded(self.total.reshape(-1, 2).max(axis=1), 0)

    def add(self, time_ns: Column, levels: Column) -> None:
        self.cover(int(time_ns.max()))
        steps = time_ns >> self.grain
        np.maximum.at(self._highest, steps, levels)
        lasts = np.append(steps[1:] != steps[:-1], True)
        self._last[steps[lasts]] = levels[lasts]

    def end_process(self, time_ns: int) -> None:
        self.cover(time_ns)
        changed = np.maximum.accumulate(np.where(self._last < 0, -1, np.arange(STEPS)))
        as_it_begins = np.append(0, np.append(self._last, 0)[changed[:-1]])
        alive = (time_ns >> self.grain) + 1  # its memory goes with it
        self.total[:alive] += np.maximum(as_it_begins, self._highest)[:alive]
        self._highest, self._last = np.full((2, STEPS), -1)


def _padded(half: Column, value: int) -> Column:
    return np.append(half, np.full(len(half), value))


class Curves:
    """Give it each piece of a stream, then finish it."""

    def __init__(self, stream: SpanStream) -> None:
        self._stream = stream
        self._curves: dict[str, _Curve] = {}
        self._in_use: set[_Curve] = set()
        self._process, self._end_ns = -1, 0

    def add(self, piece: Piece) -> None:
        stream, levels = self._stream, piece.levels
        if piece.process != self._process:
            self._end_process()
            process = stream.run.processes[piece.process]
            self._process = piece.process
            self._end_ns = min(process.header.end_ns, process.until_ns) + process.shift_ns
        for times in (levels.time_ns, piece.spans.end_ns, piece.marks.time_ns):
            self._end_ns = int(times.max(initial=self._end_ns))
        for track in np.unique(levels.track).tolist():
            space = stream.tracks[track].name.removesuffix(" memory")
            curve = self._curves.get(space) or self._curves.setdefault(space, _Curve())
            chosen = levels.track == track
            curve.add((levels.time_ns[chosen] - stream.start_ns).clip(0), levels.bytes[chosen])
            self._in_use.add(curve)

    def _end_process(self) -> None:
        while self._in_use:
            self._in_use.pop().end_process(max(self._end_ns - self._stream.start_ns, 0))

    def finish(self, length_ns: int) -> dict[str, tuple[int, list[int]]]:
        """Return, by space, the length of a step and the most bytes alive in each step."""
        self._end_process()
        for curve in self._curves.values():
            curve.cover(length_ns)
        return {
            space: (1 << curve.grain, curve.total[: (length_ns >> curve.grain) + 1].tolist())
            for space, curve in self._curves.items()
        }
