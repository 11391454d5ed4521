"""Merging spans that are too small to draw.

Time is cut into cells of 2**grain nanoseconds. In each lane, the spans that are shorter than a cell
and begin in the same one become a block, and all others stay as they are. Cells nest, so merging
early and then again with a larger grain gives what merging once would have.
"""

from typing import NamedTuple

import numpy as np

from kprof.tracefile.batch import Column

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
