"""The blocks that are alive, kept so that a batch pays for the ones it touches and not for all.

Following the blocks of one memory space from their allocation to their release.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import exact_sums
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, Column


class Blocks(NamedTuple):
    address: Column
    size: Column
    label: Column  # its latest name
    site: Column  # the label it was allocated with << 32 | the node of the span round that
    serial: Column  # the place of its allocation among the records
    time_ns: Column

    def where(self, chosen: Column) -> "Blocks":
        return Blocks(*(column[chosen] for column in self))


_NONE = Blocks(*np.zeros((len(Blocks._fields), 0), np.int64))


def joined(parts: Iterable[Blocks]) -> Blocks:
    return Blocks(*map(np.concatenate, zip(_NONE, *parts, strict=True)))


class Alive:
    """Runs that are sorted by address, each under half as long as the one before."""

    def __init__(self) -> None:
        self._runs: list[tuple[Blocks, Column]] = []  # each with which of its blocks remain

    def take(self, addresses: Column) -> Blocks:
        """Remove and return the blocks at these addresses, which are distinct and sorted."""
        taken = []
        for run, remains in self._runs:
            places = run.address.searchsorted(addresses).clip(max=len(remains) - 1)
            places = places[(run.address[places] == addresses) & remains[places]]
            remains[places] = False
            taken.append(run.where(places))
        return joined(taken)

    def put(self, blocks: Blocks) -> None:
        while self._runs and len(self._runs[-1][1]) <= 2 * len(blocks.size):
            run, remains = self._runs.pop()
            blocks = joined([run.where(remains), blocks])
        if count := len(blocks.size):
            order = np.argsort(blocks.address, kind="stable")
            self._runs.append((blocks.where(order), np.ones(count, bool)))

    def all(self) -> Blocks:
        return joined(run.where(remains) for run, remains in self._runs)


_POINTS = 1024


class History(NamedTuple):
    """Live bytes over time. Each point stands for a stretch that ends at its time."""

    time_ns: Column
    highest: Column
    last: Column


class Made(NamedTuple):
    """All that was allocated at one site."""

    allocations: int
    bytes: int
    first_ns: int


class Ledger:
    """One memory space of one process. The release of a block that it never saw is ignored."""

    def __init__(self) -> None:
        none = np.zeros(0, np.int64)
        self.peak_bytes = self.live_bytes = self.allocated_bytes = self.allocations = 0
        self.history = History(none, none, none)
        self.alive = Alive()
        self.made: dict[int, Made] = {}  # by site
        self._records = 0
        # No copy is taken at a peak: a program that grows has a new one in every batch.
        self._peak_serial = -1
        self._ended_since_peak: list[Blocks] = []

    def at_peak(self) -> Blocks:
        alive = self.alive.all()
        self._ended_since_peak = [joined(self._ended_since_peak)]
        return joined([alive.where(alive.serial <= self._peak_serial), *self._ended_since_peak])

    def add(self, batch: Batch, nodes: Column) -> Column:
        """Take allocations, releases and new names. Return the bytes alive after each."""
        addresses, labels = batch.field(fmt.FIELD_ADDRESS), batch.label
        serials = self._records + np.arange(len(batch) + 1)  # the last stands for "not yet"
        self._records += len(batch)
        sizes = batch.field(fmt.FIELD_BYTES).clip(0)
        new = Blocks(addresses, sizes, labels, labels << 32 | nodes, serials[:-1], batch.time)
        ordered = np.sort(addresses)
        touched = self.alive.take(ordered[np.append(True, ordered[1:] != ordered[:-1])])
        carried = len(touched.size)
        blocks = joined([touched, new])
        kinds = np.append(np.full(carried, fmt.ALLOCATE), batch.kind)
        is_block = kinds == fmt.ALLOCATE

        ended_at = _follow(blocks, kinds)
        gained = blocks.size * is_block
        change = np.append(gained, 0)
        change[ended_at] -= gained
        levels: Column = self.live_bytes + change[carried:-1].cumsum()
        self.live_bytes = int(levels[-1])
        if levels[highest := int(levels.argmax())] > self.peak_bytes:
            self.peak_bytes, self._peak_serial = int(levels[highest]), int(serials[highest])
            self._ended_since_peak = []

        remains = ended_at == len(kinds)
        saw_peak = (blocks.serial <= self._peak_serial) & (
            serials.take(ended_at - carried, mode="clip") > self._peak_serial
        )
        if (ended := is_block & saw_peak & ~remains).any():
            self._ended_since_peak.append(blocks.where(ended))
        self.alive.put(blocks.where(is_block & remains))
        self._count(new.where(is_block[carried:]))
        self._extend_history(batch.time, levels)
        return levels

    def _count(self, made: Blocks) -> None:
        sites, firsts, counts = np.unique(made.site, return_index=True, return_counts=True)
        sizes = exact_sums(made.site, made.size)
        for site, first_ns, count in zip(
            sites.tolist(), made.time_ns[firsts].tolist(), counts.tolist(), strict=True
        ):
            old = self.made.get(site) or Made(0, 0, first_ns)
            self.made[site] = Made(old.allocations + count, old.bytes + sizes[site], old.first_ns)
        self.allocations += len(made.size)
        self.allocated_bytes += sizes.total()

    def _extend_history(self, times: Column, levels: Column) -> None:
        pairs = zip(self.history, (times, levels, levels), strict=True)
        time_ns, highest, last = map(np.concatenate, pairs)
        np.maximum.accumulate(time_ns, out=time_ns)
        grain = (int(time_ns[-1] - time_ns[0]) // _POINTS).bit_length()
        starts = np.append(0, np.flatnonzero(np.diff(time_ns >> grain)) + 1)
        ends = np.append(starts[1:], len(time_ns)) - 1
        self.history = History(time_ns[ends], np.maximum.reduceat(highest, starts), last[ends])


def _follow(blocks: Blocks, kinds: Column) -> Column:
    """Give blocks their new names, and return the place at which each ends, or the length."""
    order = np.argsort(blocks.address, kind="stable")
    if (renames := kinds[order] == fmt.RENAME).any():
        owners = order[np.maximum.accumulate(np.arange(len(order)) * ~renames)][renames]
        names, order = order[renames], order[~renames]
        fits = blocks.address[owners] == blocks.address[names]
        owners, last = np.unique(owners[fits][::-1], return_index=True)
        blocks.label[owners] = blocks.label[names[fits][::-1][last]]

    # Whatever comes next at a block's address ends it, even if its release was not seen.
    repeats = blocks.address[order[1:]] == blocks.address[order[:-1]]
    ended_at = np.full(len(kinds), len(kinds))
    ended_at[order[:-1][repeats]] = order[1:][repeats]
    return ended_at
