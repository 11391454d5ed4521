"""Intervals of time: their union, and the time for which a process had any span open."""

from collections.abc import Mapping, Sequence

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import IntArray

_MIN_UNMERGED = 4096  # intervals that are worth a sort


def running_sums(keys: IntArray, steps: IntArray) -> IntArray:
    """Return, for each step, its sum with all the earlier steps that have the same key."""
    if not (keys != keys[:1]).any():
        return steps.cumsum()
    fits_16_bits = keys.max() < 1 << 16  # NumPy has a fast radix sort for 16 bits
    order = np.argsort(keys.astype(np.uint16) if fits_16_bits else keys, kind="stable")
    keys, steps = keys[order], steps[order]
    sums = steps.cumsum()
    starts = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)
    sums -= np.repeat(sums[starts] - steps[starts], np.diff(starts, append=len(keys)))
    result = np.empty_like(sums)
    result[order] = sums
    return result


class Union:
    """The union of some intervals of time."""

    def __init__(self) -> None:
        #: The total length of intervals that are known to overlap no other, and so are not stored.
        self.disjoint_ns = 0
        self._arrays: list[IntArray] = []
        self._unmerged = 0  # the number of intervals added since the last `_coalesce`

    def add(self, intervals: IntArray) -> None:
        """Add an array that has a row of start and end for each interval."""
        if not len(intervals):
            return
        self._arrays.append(intervals)
        self._unmerged += len(intervals)
        if self._unmerged > len(self._arrays[0]) + _MIN_UNMERGED:
            self._coalesce()

    def merge(self, other: "Union") -> None:
        self.disjoint_ns += other.disjoint_ns
        for intervals in other._arrays:
            self.add(intervals)

    def length_ns(self) -> int:
        """Return the time that lies in at least one of the intervals."""
        self._coalesce()
        stored_ns = sum(int((array[:, 1] - array[:, 0]).sum()) for array in self._arrays)
        return self.disjoint_ns + stored_ns

    def _coalesce(self) -> None:
        """Replace the stored intervals by sorted ones that do not overlap."""
        if not self._unmerged:
            return
        intervals = np.concatenate(self._arrays)
        start, end = intervals[intervals[:, 0].argsort(kind="stable")].T
        reached = np.maximum.accumulate(np.maximum(start, end))
        gaps = np.flatnonzero(start[1:] > reached[:-1])
        self._arrays = [np.stack([start[np.append(0, gaps + 1)], reached[np.append(gaps, -1)]], 1)]
        self._unmerged = 0


def length_of_union(intervals: Sequence[tuple[int, int]]) -> int:
    """Return the time that lies in at least one of the intervals, each a start and an end."""
    union = Union()
    union.add(np.array(intervals, object))  # a damaged manifest's times may not fit in 64 bits
    return union.length_ns()


class OpenIntervals:
    """Collects the intervals in which one process had at least one of some spans open.

    `shift_ns` converts the process's times to the trace's. Unless the intervals `may_overlap` those
    of other processes, only their total length is kept.
    """

    def __init__(self, shift_ns: int, may_overlap: bool) -> None:
        self._shift_ns, self._may_overlap = shift_ns, may_overlap
        self._open_count = 0
        self._open_since_ns = 0
        #: The intervals that have ended, on the trace's clock.
        self.union = Union()

    def add(self, steps: IntArray, times: IntArray) -> None:
        """Add the next records: `steps` is 1 where a span opens, and -1 where one closes."""
        open_counts = np.append(self._open_count, steps).cumsum()
        edges = times[np.diff(open_counts > 0)] + self._shift_ns
        if self._open_count > 0:
            edges = np.append(self._open_since_ns, edges)
        self._open_count = int(open_counts[-1])
        if self._open_count > 0:
            self._open_since_ns = int(edges[-1])
            edges = edges[:-1]
        if self._may_overlap:
            self.union.add(edges.reshape(-1, 2))
        else:
            self.union.disjoint_ns += int((edges[1::2] - edges[::2]).sum())

    def finish(self, end_ns: int) -> None:
        """Close whatever is still open at `end_ns`."""
        self.add(np.array([-self._open_count]), np.array([end_ns]))


class PauseClock:
    """A clock that stands still during the `pauses` of `kprof pause`, each a start and an end.

    Spans are measured on it, so that one that is open during a pause does not include that time.
    """

    def __init__(self, pauses: Sequence[tuple[int, int]]) -> None:
        self._has_pauses = bool(pauses)
        # The first, empty pause comes before every time.
        self._starts, self._ends = np.array([(-1, -1), *pauses], np.int64).T
        self._paused_by_end = (self._ends - self._starts).cumsum()

    def __bool__(self) -> bool:
        return self._has_pauses

    def reading(self, times: IntArray) -> IntArray:
        """Return what the clock shows at each of some file times."""
        if not self._has_pauses:
            return times
        latest = (self._starts.searchsorted(times, "right") - 1).clip(0)
        readings: IntArray = np.maximum(times, self._ends[latest]) - self._paused_by_end[latest]
        return readings

    def reading_at(self, time_ns: int) -> int:
        return int(self.reading(np.array([time_ns]))[0])

    def file_time(self, readings: IntArray) -> IntArray:
        """Return the first file time at which the clock shows each reading."""
        latest = ((self._ends - self._paused_by_end).searchsorted(readings) - 1).clip(0)
        times: IntArray = readings + self._paused_by_end[latest]
        return times

    def paused_ns(self, start_ns: IntArray, end_ns: IntArray) -> IntArray:
        """Return how much of each interval was paused."""
        paused: IntArray = end_ns - start_ns - (self.reading(end_ns) - self.reading(start_ns))
        return paused


# By kind of record: the change in the number of open spans. `_native/scan/cover.c` repeats it.
_STEP = np.zeros(fmt.KIND_COUNT, np.int64)
_STEP[[fmt.BEGIN, fmt.SECTION_START]] = 1
_STEP[[fmt.END, fmt.SECTION_STOP]] = -1
_SECTION_STEP = np.zeros(fmt.KIND_COUNT, np.int64)
_SECTION_STEP[[fmt.SECTION_START, fmt.SECTION_STOP]] = 1, -1


class Coverage:
    """Measures how much of a process's time was inside a span on any track, or else was paused."""

    def __init__(self, start_ns: int, paused: bool) -> None:
        self.covered_ns = 0
        self.section_only_ns = 0  # the part of `covered_ns` in which only sections were open
        self.paused_ns = 0  # the time that was paused, and in no span
        self.last_ns = start_ns  # the time of the latest record other than a stack sample
        self._open_count = 0
        self._open_sections = 0  # the part of `_open_count` that is sections
        self.paused = paused  # whether the recording is paused now

    def restore(self, state: Mapping[str, int]) -> None:
        """Continue from the columns of a folded file's `process` entry."""
        self.covered_ns, self.section_only_ns = state["covered_ns"], state["section_only_ns"]
        self.paused_ns, self.paused = state["paused_ns"], bool(state["paused"])
        self._open_count, self._open_sections = state["open_count"], state["open_sections"]
        self.last_ns = max(self.last_ns, state["last_ns"])

    def add(self, kinds: IntArray, times: IntArray) -> None:
        """Add the next records, in time order. Stack samples have no effect."""
        if len(kinds) and kinds[-1] == fmt.STACK_SAMPLE:  # it must not become the latest record
            others = np.flatnonzero(kinds != fmt.STACK_SAMPLE)
            if not len(others):
                return
            kinds, times = kinds[: others[-1] + 1], times[: others[-1] + 1]
        if self._open_sections or (kinds == fmt.SECTION_START).any():
            self._add_section_only_time(kinds, times)
        if not scan:
            self._add_with_numpy(kinds, times)
            return
        covered_ns, paused_ns, self._open_count, self.last_ns, self.paused = scan.cover(
            kinds, np.ascontiguousarray(times), self._open_count, self.last_ns, self.paused
        )
        self.covered_ns += covered_ns
        self.paused_ns += paused_ns

    def _add_section_only_time(self, kinds: IntArray, times: IntArray) -> None:
        """Update `section_only_ns`. Call this before the other sums have taken the records."""
        open_spans = np.append(self._open_count, _STEP[kinds]).cumsum()
        open_sections = np.append(self._open_sections, _SECTION_STEP[kinds]).cumsum()
        only_sections = (open_sections > 0) & (open_sections >= open_spans)
        gaps = np.diff(times.clip(self.last_ns), prepend=self.last_ns)
        self.section_only_ns += int(gaps.dot(only_sections[:-1] & (open_spans[:-1] > 0)))
        self._open_sections = int(open_sections[-1])

    def _add_with_numpy(self, kinds: IntArray, times: IntArray) -> None:
        if times[0] < self.last_ns:  # in a growing file, a thread may publish a record late
            times = times.clip(self.last_ns)
        steps = _STEP[kinds]
        open_after = steps.cumsum() + self._open_count
        gaps = np.diff(times, prepend=self.last_ns)
        covered = open_after > steps  # a span was open just before the record
        self.covered_ns += int(gaps.dot(covered))
        self._open_count = int(open_after[-1])
        self.last_ns = int(times[-1])

        switches = np.flatnonzero((kinds == fmt.PAUSE) | (kinds == fmt.RESUME))
        if self.paused or len(switches):
            states = np.append(self.paused, kinds[switches] == fmt.PAUSE)
            paused = np.repeat(states, np.diff(switches + 1, prepend=0, append=len(kinds)))
            self.paused_ns += int(gaps.dot(paused & ~covered))
            self.paused = bool(states[-1])

    def finish(self, end_ns: int) -> None:
        """Account for the time from the latest record to `end_ns`."""
        self.add(np.zeros(1, np.uint8), np.array([end_ns]))
