"""A whole run's timeline in a bounded number of pieces, made in one pass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis import merging
from kprof.analysis.curves import Curves
from kprof.analysis.merging import EXACT, NO_PIECES, Pieces
from kprof.analysis.pieces import joined
from kprof.analysis.spans import SpanStream
from kprof.analysis.tally import grown
from kprof.analysis.tracks import KINDS
from kprof.analysis.tree import RowKey
from kprof.tracefile.batch import Column
from kprof.tracefile.reader import Advance
from kprof.tracefile.run import Run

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
        self.pieces = merging.without_overlaps(self._parts[0])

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
        self._parts.append(merging.merged(pieces, self.grain))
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
        pieces = merging.in_order(pieces)
        self.grain = max(self.grain, merging.finest_grain(pieces, self._most_pieces))
        self._parts = [merging.merged(pieces, self.grain)]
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
