"""Assigning spans to the tracks of a timeline. Spans on one track nest, and never partly overlap.

Threads, tasks and parallel loops' workers each get a track. Spans that need not nest, such
as sections, get a group of tracks, called lanes, with as many as overlap at once.
"""

import bisect
from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import distinct_with_index
from kprof.common.devices import device_and_instance, space_name
from kprof.tracefile.read.batch import Batch, IntArray

#: The kinds of track, in display order. A "worker" track has one thread's share of parallel loops.
TRACK_KINDS = ("thread", "worker", "task", "loop", "stream", "section", "memory")


class Track(NamedTuple):
    """One track of the timeline."""

    process: int  # its index in `run.processes`
    kind: str  # one of TRACK_KINDS
    name: str  # unique within the process
    number: int  # the `track_id` of events, a loop's thread, a stream's `dev_id`, or 0


class _Lanes:
    """The tracks that share one name, and the time from which each is free."""

    def __init__(self, first: int, free_ns: int) -> None:
        self.first = first  # the first lane's track
        self.free_ns = free_ns  # when the first lane becomes free
        self.others: list[tuple[int, int]] = []  # (free_ns, track) of the other lanes, sorted


class Tracks:
    """Appends one process's tracks to the run's list `tracks`, and returns their indexes in it."""

    def __init__(self, tracks: list[Track], process: int) -> None:
        self._tracks = tracks
        self._process = process
        self._index_by_track_id: dict[int, int] = {}
        self._lanes: dict[tuple[str, str], _Lanes] = {}
        self._names: set[str] = set()

    def add(self, kind: str, name: str, number: int = 0, lane: int = 1) -> int:
        """Add a track, and return its index. Lanes after the first are named like "NAME (2)"."""
        unique_name = name if lane == 1 else f"{name} ({lane})"
        while unique_name in self._names:
            lane += 1
            unique_name = f"{name} ({lane})"
        self._names.add(unique_name)
        self._tracks.append(Track(self._process, kind, unique_name, number))
        return len(self._tracks) - 1

    def for_records(self, records: Batch, still_open: Batch) -> IntArray:
        """Return the thread, worker or task track of each begin or mark, adding any that are new.

        `still_open` has the begins of the spans that are open now.
        """
        if not len(records):
            return np.zeros(0, np.int64)
        track_ids, index = distinct_with_index(records.track.astype(np.int64))
        tracks = np.array([self._index_by_track_id.get(id, -1) for id in track_ids.tolist()])
        new = np.flatnonzero(tracks < 0)
        if new.size:
            # Assign in reverse, so that each track id is left with the index of its first record.
            first_index = np.zeros(len(track_ids), np.int64)
            first_index[index[::-1]] = np.arange(len(index))[::-1]
            first_records = records[first_index[new]]
            # The file does not say which tracks are workers', but only compiled code writes there.
            python_tracks = still_open.track[~still_open.is_native]
            is_worker = first_records.is_native & ~np.isin(track_ids[new], python_tracks)
            columns = (track_ids[new], first_records.thread, is_worker)
            tracks[new] = list(
                map(self._add_nested_track, *(column.tolist() for column in columns))
            )
        return tracks.take(index)

    def _add_nested_track(self, track_id: int, thread: int, is_worker: bool) -> int:
        if track_id == thread:
            kind, name = "thread", f"thread {track_id}"
        elif is_worker:
            kind, name = "worker", f"worker on thread {thread}"
        else:
            kind, name = "task", f"task {track_id}"
        self._index_by_track_id[track_id] = self.add(kind, name, track_id)
        return self._index_by_track_id[track_id]

    def assign_lanes(
        self, kind: str, name: str, number: int, starts: IntArray, ends: IntArray
    ) -> IntArray:
        """Return a track for each of some spans that may overlap, adding lanes as needed.

        A span goes on the first lane whenever that is free.
        """
        if (kind, name) not in self._lanes:
            self._lanes[kind, name] = _Lanes(self.add(kind, name, number), int(starts[0]))
        lanes = self._lanes[kind, name]
        if starts[0] >= lanes.free_ns and (starts[1:] >= ends[:-1]).all():  # none overlap
            lanes.free_ns = int(ends[-1])
            return np.full(len(starts), lanes.first)
        tracks = []
        others = lanes.others
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            if start >= lanes.free_ns:
                track = lanes.first
                lanes.free_ns = end
            else:
                # Take the lane that became free last. Spans arrive as they end, so a later one may
                # have started earlier, and need a lane that has been free for longer.
                free_count = bisect.bisect_left(others, (start + 1, 0))
                if free_count:
                    _, track = others.pop(free_count - 1)
                else:
                    track = self.add(kind, name, number, lane=len(others) + 2)
                bisect.insort(others, (end, track))
            tracks.append(track)
        return np.array(tracks)


def stream_name(dev_id: int) -> str:
    """Return the name of a device stream's track, such as "Cuda 0 stream 1"."""
    device, instance = device_and_instance(dev_id)
    return f"{space_name(dev_id)} {device} stream {instance}"
