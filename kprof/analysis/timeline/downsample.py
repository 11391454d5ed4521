"""Reducing a whole run's timeline to a size that a web page can hold, in one pass.

`Overview` is the entry point. It bounds three things:

    spans    Time is divided into cells of 2**grain nanoseconds. In each lane, spans that are
             shorter than a cell and begin in the same cell are merged into one bar. Cells nest, so
             merging early, and again with a larger grain, gives the same as merging once.
    tracks   If there are too many lanes, the least busy tracks of each kind share one "pool".
    memory   The live bytes of all processes are added up, in a fixed number of time steps.

A lane is one depth of one track, with marks at depth 0 and spans from depth 1. Its number is
`track << _DEPTH_BITS | depth`. A pool takes the place of a track, with a negative number.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.schema import Narrowing
from kprof.analysis.sums import padded_to
from kprof.analysis.timeline.batches import TimelineBatch, concatenate_columns
from kprof.analysis.timeline.slowest_calls import SlowestCalls
from kprof.analysis.timeline.stream import SpanStream
from kprof.analysis.timeline.tracks import TRACK_KINDS
from kprof.tracefile.read.batch import IntArray
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Run

MAX_BARS = 500_000
MAX_LANES = 20_000
# Once spans have to be merged, too many lanes would leave too few bars for each to show anything.
_MIN_BARS_PER_LANE = 200
_DEPTH_BITS = 16
_DEPTH_MASK = (1 << _DEPTH_BITS) - 1
_MAX_POOL_DEPTH = 8
_MEMORY_STEPS = 4096

EXACT = -1  # the grain at which nothing is merged
_MAX_GRAIN = 63

# The flags of a bar.
UNFINISHED = 1
MIXED = 2  # its spans have different names, or come from different lines


class Bars(NamedTuple):
    """The bars of the timeline, as NumPy columns. A bar is one span, or several merged."""

    lane: IntArray  # negative in a pool, where spans overlap and are merged whatever their length
    start_ns: IntArray  # from the start of the run
    end_ns: IntArray
    spans: IntArray  # the number of spans in the bar
    busy_ns: IntArray  # the sum of their durations
    longest_ns: IntArray  # the duration of the longest
    name: IntArray  # the name of the longest, as an index into `Overview.names`
    flags: IntArray

    def take(self, index: IntArray | slice) -> "Bars":
        return Bars(*(column[index] for column in self))


NO_BARS = Bars(*[np.zeros(0, np.int64)] * len(Bars._fields))


def sort_bars(bars: Bars) -> Bars:
    """Return the bars sorted by lane, and then by time."""
    # Sort by the end too, so that an empty span comes before a long one that begins with it.
    return bars.take(np.lexsort((bars.end_ns, bars.start_ns, bars.lane)))


def merge_bars(bars: Bars, grain: int) -> Bars:
    """Merge adjacent bars at this grain. If the bars are sorted, nothing more can be merged."""
    if grain == EXACT:
        return bars
    same_lane = bars.lane[1:] == bars.lane[:-1]
    return _merge_runs(bars, same_lane & (_merge_distances(bars) >> grain == 0))


def finest_grain(bars: Bars, max_bars: int) -> int:
    """Return the smallest grain that leaves at most `max_bars` of the sorted bars.

    If no grain does, return the smallest that leaves as few as possible.
    """
    if len(bars.lane) <= max_bars:
        return EXACT
    # The exponent from `frexp` is the bit length. Each merge of two neighbours removes one bar.
    grains = np.frexp(_merge_distances(bars))[1][bars.lane[1:] == bars.lane[:-1]]
    remaining = len(bars.lane) - np.bincount(grains, minlength=1).cumsum()
    return min(int((remaining > max(max_bars, remaining[-1])).sum()), _MAX_GRAIN)


def _merge_overlaps_in_pools(bars: Bars) -> Bars:
    """Merge the bars that overlap in the pools' lanes. The bars must be sorted."""
    joins = np.zeros(max(len(bars.lane) - 1, 0), bool)
    for lane in np.unique(bars.lane[bars.lane < 0]).tolist():
        first, stop = bars.lane.searchsorted([lane, lane + 1])
        latest_end_ns = np.maximum.accumulate(bars.end_ns[first : stop - 1])
        joins[first : stop - 1] = bars.start_ns[first + 1 : stop] < latest_end_ns
    return _merge_runs(bars, joins)


def _merge_distances(bars: Bars) -> IntArray:
    """For each two adjacent bars, return a number whose bit length is the grain to merge them.

    Two bars start in the same cell if their start times differ only in the lowest `grain` bits.
    They are shorter than a cell if their longest spans fit in that many bits.
    """
    longest = bars.longest_ns * (bars.lane >= 0)
    distances: IntArray = (bars.start_ns[1:] ^ bars.start_ns[:-1]) | longest[1:] | longest[:-1]
    return distances


def _merge_runs(bars: Bars, joins: IntArray) -> Bars:
    """Merge runs of adjacent bars. `joins[i]` says whether bar `i + 1` merges with bar `i`."""
    if not joins.any():
        return bars
    firsts = np.flatnonzero(np.append(True, ~joins))
    longest = np.maximum.reduceat(bars.longest_ns, firsts)
    sizes = np.diff(firsts, append=len(bars.lane))
    longest_indexes = np.flatnonzero(bars.longest_ns == np.repeat(longest, sizes))
    name_changes = np.append(False, joins & (bars.name[1:] != bars.name[:-1]))
    return Bars(
        bars.lane[firsts],
        np.minimum.reduceat(bars.start_ns, firsts),
        np.maximum.reduceat(bars.end_ns, firsts),
        np.add.reduceat(bars.spans, firsts),
        np.add.reduceat(bars.busy_ns, firsts),
        longest,
        bars.name[longest_indexes[longest_indexes.searchsorted(firsts)]],
        np.bitwise_or.reduceat(bars.flags | name_changes * MIXED, firsts),
    )


class _MemoryCurve:
    """The peak live bytes of one memory space in each time step, summed over processes.

    A step is 2**grain nanoseconds long. Whenever the run outgrows the steps, their length doubles.
    """

    def __init__(self) -> None:
        self.grain = 0
        self.total = np.zeros(_MEMORY_STEPS, np.int64)  # summed over the processes read so far
        # The highest and the last level in each step for the current process, or -1 if none.
        self._highest, self._last = np.full((2, _MEMORY_STEPS), -1)

    def extend_to(self, time_ns: int) -> None:
        """Double the length of the steps until they reach `time_ns`."""
        while time_ns >> self.grain >= _MEMORY_STEPS:
            self.grain += 1
            early, late = self._last[::2], self._last[1::2]
            self._last = _padded(np.where(late < 0, early, late), -1)
            self._highest = _padded(self._highest.reshape(-1, 2).max(axis=1), -1)
            self.total = _padded(self.total.reshape(-1, 2).max(axis=1), 0)

    def add(self, time_ns: IntArray, levels: IntArray) -> None:
        """Add levels of the current process. Times are sorted, and count from the run's start."""
        self.extend_to(int(time_ns.max()))
        steps = time_ns >> self.grain
        np.maximum.at(self._highest, steps, levels)
        is_last_in_step = np.append(steps[1:] != steps[:-1], True)
        self._last[steps[is_last_in_step]] = levels[is_last_in_step]

    def end_process(self, time_ns: int) -> None:
        """Add the current process, which ended at `time_ns`, to the total."""
        self.extend_to(time_ns)
        last_changed_step = np.maximum.accumulate(
            np.where(self._last < 0, -1, np.arange(_MEMORY_STEPS))
        )
        # Each step starts at the last level before it. Index -1, for no change yet, gives the 0.
        initial_levels = np.append(0, np.append(self._last, 0)[last_changed_step[:-1]])
        steps = (time_ns >> self.grain) + 1  # its memory is freed when it exits
        self.total[:steps] += np.maximum(initial_levels, self._highest)[:steps]
        self._highest, self._last = np.full((2, _MEMORY_STEPS), -1)


def _padded(half: IntArray, value: int) -> IntArray:
    """Double the length of `half`, by appending copies of `value`."""
    return np.append(half, np.full(len(half), value))


class _MemoryCurves:
    """Builds a curve for each memory space. Call `add` with each batch, then `finish`."""

    def __init__(self, stream: SpanStream) -> None:
        self._stream = stream
        self._curves: dict[str, _MemoryCurve] = {}
        self._changed: set[_MemoryCurve] = set()  # by the current process
        self._process = -1  # the index of the current process
        self._end_ns = 0  # the latest time known for it

    def add(self, batch: TimelineBatch) -> None:
        stream = self._stream
        levels = batch.levels
        if batch.process != self._process:
            self._end_process()
            process = stream.run.processes[batch.process]
            self._process = batch.process
            self._end_ns = min(process.header.end_ns, process.until_ns) + process.shift_ns
        for times in (levels.time_ns, batch.spans.end_ns, batch.marks.time_ns):
            self._end_ns = int(times.max(initial=self._end_ns))
        for track in np.unique(levels.track).tolist():
            space = stream.tracks[track].name.removesuffix(" memory")
            if space not in self._curves:
                self._curves[space] = _MemoryCurve()
            curve = self._curves[space]
            on_track = levels.track == track
            curve.add((levels.time_ns[on_track] - stream.start_ns).clip(0), levels.bytes[on_track])
            self._changed.add(curve)

    def _end_process(self) -> None:
        while self._changed:
            self._changed.pop().end_process(max(self._end_ns - self._stream.start_ns, 0))

    def finish(self, length_ns: int) -> dict[str, tuple[int, list[int]]]:
        """Return, by space, the length of a step in ns and the peak live bytes in each step."""
        self._end_process()
        for curve in self._curves.values():
            curve.extend_to(length_ns)
        return {
            space: (1 << curve.grain, curve.total[: (length_ns >> curve.grain) + 1].tolist())
            for space, curve in self._curves.items()
        }


class DisplayTrack(NamedTuple):
    """A track to draw, or a pool of the tracks of one kind that did not fit."""

    process: int | None  # None for a pool
    kind: str
    name: str
    number: int  # as in `Track`
    given_name: str  # for a thread, the name that the program gave it; otherwise ""
    pooled: int  # the number of tracks in the pool, or 0
    lanes: list[slice]  # each lane's bars: the marks if there are any, and then each depth


class Overview:
    """A run's timeline, in at most about `max_bars` bars and `max_lanes` lanes.

    Creating one reads the whole trace. `on_progress` is called with the number of bytes read.
    `narrowing` is the report's filter. It affects only `slowest_calls`, and costs another pass.
    """

    def __init__(
        self,
        run: Run,
        on_progress: ProgressCallback | None = None,
        max_bars: int = MAX_BARS,
        max_lanes: int = MAX_LANES,
        narrowing: Narrowing | None = None,
    ) -> None:
        self.grain = EXACT
        self._stream = stream = SpanStream(run, on_progress=on_progress)
        self._max_bars = max_bars
        self._max_lanes = max_lanes
        self._tables: list[Bars] = []
        self._bar_count = 0
        self._pool_of_track = np.zeros(0, np.int64)  # a negative pool number, or 0 if not pooled
        self.slowest_calls = (
            SlowestCalls.kept_by(narrowing, stream.run) if narrowing else SlowestCalls(stream)
        )
        curves = _MemoryCurves(stream)
        for batch in stream:
            spans, marks = batch.spans, batch.marks
            self._pool_of_track = padded_to(self._pool_of_track, len(stream.tracks))
            self._add(
                spans.track,
                spans.depth + 1,
                spans.start_ns,
                spans.end_ns,
                spans.label,
                spans.unfinished,
            )
            zeros = np.zeros(len(marks.track), np.int64)
            self._add(marks.track, zeros, marks.time_ns, marks.time_ns, marks.label, zeros)
            curves.add(batch)
            if not narrowing:
                self.slowest_calls.add(batch)
        self.names = stream.labels
        #: The part of the timeline that has been folded into totals, if any.
        self.missing = stream.missing
        self.shrink(max_bars, max_lanes)
        self.length_ns = max(stream.end_ns - stream.start_ns, int(self.bars.end_ns.max(initial=1)))
        #: By memory space: the length of a step in ns, and the peak live bytes in each step.
        self.levels = curves.finish(self.length_ns)

    def shrink(self, max_bars: int, max_lanes: int) -> None:
        """Merge and pool further, to meet lower limits. This sets `bars`."""
        self._max_bars = max_bars
        self._max_lanes = max_lanes
        self._compact()
        self.bars = _merge_overlaps_in_pools(self._tables[0])

    def display_tracks(self) -> Iterator[DisplayTrack]:
        """Yield the tracks, sorted by process and kind, and then the pools."""
        lanes, firsts, sizes = np.unique(self.bars.lane, return_index=True, return_counts=True)
        slices: dict[int, list[slice]] = {}  # by track index or pool number
        for lane, first, size in zip(lanes.tolist(), firsts.tolist(), sizes.tolist(), strict=True):
            slices.setdefault(lane >> _DEPTH_BITS, []).append(slice(first, first + size))
        tracks = self._stream.tracks

        def display_order(index: int) -> tuple[int, ...]:
            track = tracks[index]
            return track.process, TRACK_KINDS.index(track.kind), track.number

        for index in sorted((index for index in slices if index >= 0), key=display_order):
            process, kind, name, number = tracks[index]
            given = self._stream.thread_names.get((process, number), "") if kind == "thread" else ""
            yield DisplayTrack(process, kind, name, number, given, 0, slices[index])
        for pool in sorted((index for index in slices if index < 0), reverse=True):
            track_count = int((self._pool_of_track == pool).sum())
            yield DisplayTrack(None, TRACK_KINDS[~pool], "", 0, "", track_count, slices[pool])

    def _add(
        self,
        track: IntArray,
        depth: IntArray,
        start: IntArray,
        end: IntArray,
        label: IntArray,
        flags: IntArray,
    ) -> None:
        """Add a bar for each span or mark, and compact all the bars if there are far too many."""
        if not len(track):
            return
        origin = self._stream.start_ns
        start = (start - origin).clip(0)
        end = np.maximum(end - origin, start)
        lane = self._apply_pools(track.astype(np.int64) << _DEPTH_BITS | depth.clip(0, _DEPTH_MASK))
        length = end - start
        ones = np.ones(len(track), np.int64)
        names = label.astype(np.int64)
        bars = Bars(lane, start, end, ones, length, length, names, flags.astype(np.int64))
        self._tables.append(merge_bars(bars, self.grain))
        self._bar_count += len(self._tables[-1].lane)
        if self._bar_count > self._max_bars * 3 // 2:
            self._compact()

    def _apply_pools(self, lane: IntArray) -> IntArray:
        """Return the lane numbers, with those of pooled tracks replaced by their pools' lanes."""
        pool = self._pool_of_track[(lane >> _DEPTH_BITS).clip(0)] * (lane >= 0)
        if not pool.any():
            return lane
        depth = (lane & _DEPTH_MASK).clip(0, _MAX_POOL_DEPTH)
        return np.where(pool, pool << _DEPTH_BITS | depth, lane)

    def _compact(self) -> None:
        """Combine all the bars into one sorted table, pooling and merging to meet the limits."""
        bars = concatenate_columns(self._tables, NO_BARS)
        self._tables = []
        max_lanes = self._max_lanes
        if self.grain != EXACT or len(bars.lane) > self._max_bars:
            max_lanes = min(max_lanes, self._max_bars // _MIN_BARS_PER_LANE)
        if self._pool_tracks(bars, max_lanes):
            bars = bars._replace(lane=self._apply_pools(bars.lane))
        bars = sort_bars(bars)
        self.grain = max(self.grain, finest_grain(bars, self._max_bars))
        self._tables = [merge_bars(bars, self.grain)]
        self._bar_count = len(self._tables[0].lane)

    def _pool_tracks(self, bars: Bars, max_lanes: int) -> bool:
        """If there are too many lanes, pool some tracks and return True.

        Tasks and sections are pooled before other kinds, and the least busy first. The pool for
        `TRACK_KINDS[i]` has the number `~i`.
        """
        is_unpooled = bars.lane >= 0
        lanes = np.unique(bars.lane[is_unpooled])
        if len(lanes) <= max_lanes:
            return False
        tracks, depths = np.unique(lanes >> _DEPTH_BITS, return_counts=True)
        track_of_bar = bars.lane[is_unpooled] >> _DEPTH_BITS
        busy_ns = np.bincount(track_of_bar, bars.busy_ns[is_unpooled])[tracks]
        all_tracks = self._stream.tracks
        kinds = np.array([TRACK_KINDS.index(all_tracks[track].kind) for track in tracks.tolist()])
        is_minor = np.isin(kinds, (TRACK_KINDS.index("task"), TRACK_KINDS.index("section")))
        order = np.lexsort((-busy_ns, is_minor))
        to_pool = order[max(int((depths[order].cumsum() <= max_lanes).sum()), 1) :]
        self._pool_of_track[tracks[to_pool]] = ~kinds[to_pool]
        return True
