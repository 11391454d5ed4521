"""Running counts over records, and the time for which such a count is above zero."""

from collections.abc import Sequence

import numpy as np

from kprof.tracefile.batch import Column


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


class Stretches:
    """The stretches of one process's time in which something was open."""

    def __init__(self, shift_ns: int, keep: bool) -> None:
        """`keep` the stretches themselves only if they may overlap those of other processes."""
        self._shift_ns, self._keep = shift_ns, keep
        self._open = self._since_ns = self.length_ns = 0
        self.parts: list[Column] = []  # lines of start and end, in the trace's time

    def add(self, steps: Column, times: Column) -> None:
        """Take openings (1) and closings (-1), in time order."""
        levels = np.append(self._open, steps).cumsum()
        edges = times[np.diff(levels > 0)] + self._shift_ns
        if self._open > 0:
            edges = np.append(self._since_ns, edges)
        self._open = int(levels[-1])
        if self._open > 0:
            edges, self._since_ns = edges[:-1], int(edges[-1])
        self.length_ns += int((edges[1::2] - edges[::2]).sum())
        if self._keep:
            self.parts.append(edges.reshape(-1, 2))

    def finish(self, end_ns: int) -> None:
        self.add(np.array([-self._open]), np.array([end_ns]))


def length_of_union(processes: Sequence[Stretches]) -> int:
    if len(processes) < 2:
        return sum(process.length_ns for process in processes)
    both = np.concatenate([part for process in processes for part in process.parts])
    start, end = both[both[:, 0].argsort()].T
    reached = np.append(start[:1], np.maximum.accumulate(end)[:-1])
    return int((end - np.maximum(start, reached)).clip(0).sum())
