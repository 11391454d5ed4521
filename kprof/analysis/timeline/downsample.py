"""Merging spans that are too small to draw.

Time is cut into cells of 2**grain nanoseconds. In each lane, the spans that are shorter than a cell
and begin in the same one become a block, and all others stay as they are. Cells nest, so merging
early and then again with a larger grain gives what merging once would have.

The bytes alive over a whole run, added up over its processes, in a fixed number of steps.

A whole run's timeline in a bounded number of pieces, made in one pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.sums import grown
from kprof.analysis.timeline.batches import Piece, joined
from kprof.analysis.timeline.stream import SpanStream
from kprof.analysis.timeline.tracks import KINDS
from kprof.tracefile.read.batch import Column
from kprof.tracefile.read.reader import Advance
from kprof.tracefile.read.run import Run

UNFINISHED = 1
MIXED = 2  # its spans have several names
EXACT = -1  # the grain at which nothing is merged
_NEVER = 64


class Pieces(NamedTuple):
    """Each is one span, or a block of them."""

    lane: Column  # negative for a pool, whose spans overlap and are merged whatever their length
    start_ns: Column  # from the start of the run
    end_ns: Column
    spans: Column
    busy_ns: Column  # the sum of their lengths
    longest_ns: Column
    name: Column  # of the longest
    flags: Column

    def take(self, index: Column | slice) -> "Pieces":
        return Pieces(*(column[index] for column in self))


NO_PIECES = Pieces(*[np.zeros(0, np.int64)] * len(Pieces._fields))


def in_order(pieces: Pieces) -> Pieces:
    # By the end too, so that a span of no length comes before a long one that begins with it.
    return pieces.take(np.lexsort((pieces.end_ns, pieces.start_ns, pieces.lane)))


def merged(pieces: Pieces, grain: int) -> Pieces:
    """Merge neighbours. That is all that can be merged if the pieces are in order."""
    if grain == EXACT:
        return pieces
    return _join(pieces, (pieces.lane[1:] == pieces.lane[:-1]) & (_reach(pieces) >> grain == 0))


def finest_grain(pieces: Pieces, most: int) -> int:
    """Return the least grain that leaves at most so many pieces, or else as few as can be."""
    if len(pieces.lane) <= most:
        return EXACT
    grains = np.frexp(_reach(pieces))[1][pieces.lane[1:] == pieces.lane[:-1]]
    left = len(pieces.lane) - np.bincount(grains, minlength=1).cumsum()
    return min(int((left > max(most, left[-1])).sum()), _NEVER - 1)


def without_overlaps(pieces: Pieces) -> Pieces:
    """Merge whatever overlaps in the pools. The pieces must be in order."""
    joins = np.zeros(max(len(pieces.lane) - 1, 0), bool)
    for lane in np.unique(pieces.lane[pieces.lane < 0]).tolist():
        first, stop = pieces.lane.searchsorted([lane, lane + 1])
        reached = np.maximum.accumulate(pieces.end_ns[first : stop - 1])
        joins[first : stop - 1] = pieces.start_ns[first + 1 : stop] < reached
    return _join(pieces, joins)


def _reach(pieces: Pieces) -> Column:
    """For each two neighbours, a number whose bit length is the least grain that joins them."""
    longest = pieces.longest_ns * (pieces.lane >= 0)
    reach: Column = pieces.start_ns[1:] ^ pieces.start_ns[:-1] | longest[1:] | longest[:-1]
    return reach


def _join(pieces: Pieces, joins: Column) -> Pieces:
    """`joins` says, of each piece but the first, whether it joins the one before."""
    if not joins.any():
        return pieces
    firsts = np.flatnonzero(np.append(True, ~joins))
    longest = np.maximum.reduceat(pieces.longest_ns, firsts)
    sizes = np.diff(firsts, append=len(pieces.lane))
    as_long = np.flatnonzero(pieces.longest_ns == np.repeat(longest, sizes))
    differs = np.append(False, joins & (pieces.name[1:] != pieces.name[:-1]))
    return Pieces(
        pieces.lane[firsts],
        np.minimum.reduceat(pieces.start_ns, firsts),
        np.maximum.reduceat(pieces.end_ns, firsts),
        np.add.reduceat(pieces.spans, firsts),
        np.add.reduceat(pieces.busy_ns, firsts),
        longest,
        pieces.name[as_long[as_long.searchsorted(firsts)]],
        np.bitwise_or.reduceat(pieces.flags | differs * MIXED, firsts),
    )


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


MOST_PIECES = 500_000
MOST_LANES = 20_000
_PIECES_A_LANE = 200  # once spans are merged, more lanes than this allows would blur them all
_DEPTH_BITS = 16
_POOL_DEPTHS = 8


class Line(NamedTuple):
    """A track, or a pool of the tracks of one kind for which there was no room."""

    process: int | None  # None for a pool
    kind: str
    name: str
    pooled: int  # how many tracks
    lanes: list[slice]  # of the pieces: the marks if there are any, and then each depth


class Overview:
    """A lane is one depth of one track, with marks at depth 0 and spans from depth 1."""

    def __init__(
        self,
        run: Run,
        advance: Advance | None = None,
        most_pieces: int = MOST_PIECES,
        most_lanes: int = MOST_LANES,
    ) -> None:
        self.grain = EXACT
        self._stream = stream = SpanStream(run, advance=advance)
        self._most_pieces, self._most_lanes = most_pieces, most_lanes
        self._parts: list[Pieces] = []
        self._held = 0
        self._names: dict[RowKey, int] = {}
        self._name_of_label = np.zeros(0, np.int64)
        self._pool_of_track = np.zeros(0, np.int64)  # 0 for none
        self._labels_seen = 0
        curves = Curves(stream)
        for piece in stream:
            spans, marks = piece.spans, piece.marks
            self._learn_names()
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
            curves.add(piece)
        self.names = list(self._names)
        self.shrink(most_pieces, most_lanes)
        self.length_ns = max(
            stream.end_ns - stream.start_ns, int(self.pieces.end_ns.max(initial=1))
        )
        #: By memory space: the length of a step, and the most bytes alive in each step.
        self.levels = curves.finish(self.length_ns)

    def shrink(self, most_pieces: int, most_lanes: int) -> None:
        self._most_pieces, self._most_lanes = most_pieces, most_lanes
        self._compact()
        self.pieces = without_overlaps(self._parts[0])

    def lines(self) -> Iterator[Line]:
        """Yield the tracks by process and kind, and then the pools."""
        lanes, firsts, sizes = np.unique(self.pieces.lane, return_index=True, return_counts=True)
        slices: dict[int, list[slice]] = {}
        for lane, first, size in zip(lanes.tolist(), firsts.tolist(), sizes.tolist(), strict=True):
            slices.setdefault(lane >> _DEPTH_BITS, []).append(slice(first, first + size))
        tracks = self._stream.tracks

        def place(index: int) -> tuple[int, ...]:
            return tracks[index].process, KINDS.index(tracks[index].kind), tracks[index].number

        for index in sorted((index for index in slices if index >= 0), key=place):
            yield Line(
                tracks[index].process, tracks[index].kind, tracks[index].name, 0, slices[index]
            )
        for pool in sorted((index for index in slices if index < 0), reverse=True):
            yield Line(
                None, KINDS[~pool], "", int((self._pool_of_track == pool).sum()), slices[pool]
            )

    def _learn_names(self) -> None:
        labels, seen, names = self._stream.labels, self._labels_seen, self._names
        self._name_of_label = grown(self._name_of_label, len(labels))
        self._name_of_label[seen : len(labels)] = [
            names.setdefault(RowKey(*label[:3]), len(names)) for label in labels[seen:]
        ]
        self._labels_seen = len(labels)
        self._pool_of_track = grown(self._pool_of_track, len(self._stream.tracks))

    def _add(
        self, track: Column, depth: Column, start: Column, end: Column, label: Column, flags: Column
    ) -> None:
        if not len(track):
            return
        origin = self._stream.start_ns
        start = (start - origin).clip(0)
        end = np.maximum(end - origin, start)
        lane = self._pooled(track.astype(np.int64) << _DEPTH_BITS | depth.clip(0, 0xFFFF))
        length, ones = end - start, np.ones(len(track), np.int64)
        names = self._name_of_label[label]
        pieces = Pieces(lane, start, end, ones, length, length, names, flags.astype(np.int64))
        self._parts.append(merged(pieces, self.grain))
        self._held += len(self._parts[-1].lane)
        if self._held > self._most_pieces * 3 // 2:
            self._compact()

    def _pooled(self, lane: Column) -> Column:
        pool = self._pool_of_track[(lane >> _DEPTH_BITS).clip(0)] * (lane >= 0)
        if not pool.any():
            return lane
        return np.where(pool, pool << _DEPTH_BITS | (lane & 0xFFFF).clip(0, _POOL_DEPTHS), lane)

    def _compact(self) -> None:
        pieces, self._parts = joined(self._parts, NO_PIECES), []
        most_lanes = self._most_lanes
        if self.grain != EXACT or len(pieces.lane) > self._most_pieces:
            most_lanes = min(most_lanes, self._most_pieces // _PIECES_A_LANE)
        if self._pool_tracks(pieces, most_lanes):
            pieces = pieces._replace(lane=self._pooled(pieces.lane))
        pieces = in_order(pieces)
        self.grain = max(self.grain, finest_grain(pieces, self._most_pieces))
        self._parts = [merged(pieces, self.grain)]
        self._held = len(self._parts[0].lane)

    def _pool_tracks(self, pieces: Pieces, most_lanes: int) -> bool:
        """Pool the least busy tracks, tasks and sections first, if there are too many lanes."""
        own = pieces.lane >= 0
        lanes = np.unique(pieces.lane[own])
        if len(lanes) <= most_lanes:
            return False
        tracks, depths = np.unique(lanes >> _DEPTH_BITS, return_counts=True)
        busy_ns = np.bincount(pieces.lane[own] >> _DEPTH_BITS, pieces.busy_ns[own])[tracks]
        kinds = np.array([KINDS.index(self._stream.tracks[one].kind) for one in tracks.tolist()])
        is_minor = np.isin(kinds, (KINDS.index("task"), KINDS.index("section")))
        order = np.lexsort((-busy_ns, is_minor))
        left_out = order[max(int((depths[order].cumsum() <= most_lanes).sum()), 1) :]
        self._pool_of_track[tracks[left_out]] = ~kinds[left_out]
        return True
