"""The lines of a timeline. The spans on one track nest, and never partly overlap."""

import bisect
from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import distinct
from kprof.common.devices import device_and_instance, space_name
from kprof.tracefile.read.batch import Batch, Column

#: In the order that they are best shown. A worker is one thread's share of parallel loops.
KINDS = ("thread", "worker", "task", "loop", "stream", "section", "memory")


class Track(NamedTuple):
    process: int  # its place in `run.processes`
    kind: str
    name: str  # no other track of the process has it
    number: int  # the `track_id` of events, a loop's thread, a stream's `dev_id`, or 0


class _Lanes:
    def __init__(self, first: int, free_ns: int) -> None:
        self.first, self.free_ns = first, free_ns
        self.others: list[tuple[int, int]] = []  # sorted: when each is free, and its track


class Tracks:
    """Adds one process's tracks to a run's list, and gives their places in it."""

    def __init__(self, tracks: list[Track], process: int) -> None:
        self._tracks, self._process = tracks, process
        self._nesting: dict[int, int] = {}
        self._lanes: dict[tuple[str, str], _Lanes] = {}
        self._names: set[str] = set()

    def add(self, kind: str, name: str, number: int = 0, lane: int = 1) -> int:
        while (unique := name if lane == 1 else f"{name} ({lane})") in self._names:
            lane += 1
        self._names.add(unique)
        self._tracks.append(Track(self._process, kind, unique, number))
        return len(self._tracks) - 1

    def of(self, records: Batch, still_open: Batch) -> Column:
        """Return the thread's, worker's or task's track for each begin or mark."""
        if not len(records):
            return np.zeros(0, np.int64)
        numbers, index = distinct(records.track.astype(np.int64))
        found = np.array([self._nesting.get(number, -1) for number in numbers.tolist()])
        if (new := np.flatnonzero(found < 0)).size:
            first = np.zeros(len(numbers), np.int64)
            first[index[::-1]] = np.arange(len(index))[::-1]
            firsts = records[first[new]]
            # The file does not say which tracks are workers', but only compiled code writes there.
            in_python = still_open.track[~still_open.is_native]
            is_worker = firsts.is_native & ~np.isin(numbers[new], in_python)
            columns = (numbers[new], firsts.thread, is_worker)
            found[new] = list(map(self._add_nesting, *(column.tolist() for column in columns)))
        return found.take(index)

    def _add_nesting(self, number: int, thread: int, is_worker: bool) -> int:
        if number == thread:
            kind, name = "thread", f"thread {number}"
        elif is_worker:
            kind, name = "worker", f"worker on thread {thread}"
        else:
            kind, name = "task", f"task {number}"
        self._nesting[number] = self.add(kind, name, number)
        return self._nesting[number]

    def lanes(self, kind: str, name: str, number: int, starts: Column, ends: Column) -> Column:
        """Return tracks for spans that may overlap. Each gets the first lane if that is free."""
        if (kind, name) not in self._lanes:
            self._lanes[kind, name] = _Lanes(self.add(kind, name, number), int(starts[0]))
        lanes = self._lanes[kind, name]
        if starts[0] >= lanes.free_ns and (starts[1:] >= ends[:-1]).all():
            lanes.free_ns = int(ends[-1])
            return np.full(len(starts), lanes.first)
        chosen, others = [], lanes.others
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            if start >= lanes.free_ns:
                track, lanes.free_ns = lanes.first, end
            else:  # the lane that was freed last, which leaves the roomier ones to longer spans
                free = bisect.bisect_left(others, (start + 1, 0))
                new = len(others) + 2
                track = others.pop(free - 1)[1] if free else self.add(kind, name, number, new)
                bisect.insort(others, (end, track))
            chosen.append(track)
        return np.array(chosen)


def stream_name(dev_id: int) -> str:
    device, instance = device_and_instance(dev_id)
    return f"{space_name(dev_id)} {device} stream {instance}"
