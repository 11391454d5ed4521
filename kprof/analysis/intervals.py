"""Running counts over records, and the time for which such a count is above zero.

How much of a process's time lay inside at least one span, on any of its tracks.
"""

from collections.abc import Sequence

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import Column


def running_sums(keys: Column, steps: Column) -> Column:
    """Return, for each step, its sum with the earlier steps that have the same key."""
    if not (keys != keys[:1]).any():
        return steps.cumsum()
    small = keys.max() < 1 << 16  # NumPy has a radix sort for 16 bits
    order = np.argsort(keys.astype(np.uint16) if small else keys, kind="stable")
    keys, steps = keys[order], steps[order]
    sums = steps.cumsum()
    starts = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)
    sums -= np.repeat(sums[starts] - steps[starts], np.diff(starts, append=len(keys)))
    result = np.empty_like(sums)
    result[order] = sums
    return result


class Union:
    """The time that lies in at least one of some stretches."""

    def __init__(self) -> None:
        self.apart_ns = 0  # in stretches that are known to overlap no other
        self._parts: list[Column] = []  # lines of start and end
        self._unmerged = 0

    def add(self, stretches: Column) -> None:
        if not len(stretches):
            return
        self._parts.append(stretches)
        self._unmerged += len(stretches)
        if self._unmerged > len(self._parts[0]) + 4096:
            self._merge()

    def merge(self, other: "Union") -> None:
        self.apart_ns += other.apart_ns
        for part in other._parts:
            self.add(part)

    def length_ns(self) -> int:
        self._merge()
        return self.apart_ns + sum(int((part[:, 1] - part[:, 0]).sum()) for part in self._parts)

    def _merge(self) -> None:
        if not self._unmerged:
            return
        both = np.concatenate(self._parts)
        start, end = both[both[:, 0].argsort(kind="stable")].T
        reached = np.maximum.accumulate(np.maximum(start, end))
        gaps = np.flatnonzero(start[1:] > reached[:-1])
        self._parts = [np.stack([start[np.append(0, gaps + 1)], reached[np.append(gaps, -1)]], 1)]
        self._unmerged = 0


def length_of_union(stretches: Sequence[tuple[int, int]]) -> int:
    union = Union()
    union.add(np.array(stretches, object))  # a damaged manifest's times may not fit in 64 bits
    return union.length_ns()


class Stretches:
    """The stretches of one process's time in which something was open."""

    def __init__(self, shift_ns: int, keep: bool) -> None:
        """`keep` the stretches themselves only if they may overlap those of other processes."""
        self._shift_ns, self._keep = shift_ns, keep
        self._open = self._since_ns = 0
        self.union = Union()  # in the trace's time

    def add(self, steps: Column, times: Column) -> None:
        """Take openings (1) and closings (-1), in time order."""
        levels = np.append(self._open, steps).cumsum()
        edges = times[np.diff(levels > 0)] + self._shift_ns
        if self._open > 0:
            edges = np.append(self._since_ns, edges)
        self._open = int(levels[-1])
        if self._open > 0:
            edges, self._since_ns = edges[:-1], int(edges[-1])
        if self._keep:
            self.union.add(edges.reshape(-1, 2))
        else:
            self.union.apart_ns += int((edges[1::2] - edges[::2]).sum())

    def finish(self, end_ns: int) -> None:
        self.add(np.array([-self._open]), np.array([end_ns]))


_STEP = np.zeros(256, np.int64)
_STEP[[fmt.BEGIN, fmt.SECTION_START]] = 1
_STEP[[fmt.END, fmt.SECTION_STOP]] = -1


class Coverage:
    def __init__(self, start_ns: int, paused: bool) -> None:
        self.covered_ns = 0
        self.paused_ns = 0  # and not covered
        self.last_ns = start_ns
        self._open = 0
        self.paused = paused

    def add(self, kinds: Column, times: Column) -> None:
        """Take the next records, in time order."""
        if not scan:
            self._add_columns(kinds, times)
            return
        covered_ns, paused_ns, self._open, self.last_ns, self.paused = scan.cover(
            kinds, np.ascontiguousarray(times), self._open, self.last_ns, self.paused
        )
        self.covered_ns += covered_ns
        self.paused_ns += paused_ns

    def _add_columns(self, kinds: Column, times: Column) -> None:
        if times[0] < self.last_ns:  # a follower can meet a record that a thread published late
            times = times.clip(self.last_ns)
        steps = _STEP[kinds]
        after = steps.cumsum() + self._open
        gaps = np.diff(times, prepend=self.last_ns)
        covered = after > steps  # something was open just before the record
        self.covered_ns += int(gaps.dot(covered))
        self._open, self.last_ns = int(after[-1]), int(times[-1])

        switches = np.flatnonzero((kinds == fmt.PAUSE) | (kinds == fmt.RESUME))
        if self.paused or len(switches):
            states = np.append(self.paused, kinds[switches] == fmt.PAUSE)
            paused = np.repeat(states, np.diff(switches + 1, prepend=0, append=len(kinds)))
            self.paused_ns += int(gaps.dot(paused & ~covered))
            self.paused = bool(states[-1])

    def finish(self, end_ns: int) -> None:
        self.add(np.zeros(1, np.uint8), np.array([end_ns]))
