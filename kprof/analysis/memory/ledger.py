"""Following the blocks of one memory space from their allocation to their deallocation."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from kprof.analysis.sums import exact_sums
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray

_HISTORY_POINTS = 1024  # about the most that a history keeps
_NODE_BITS = 32
_Ints = TypeVar("_Ints", int, IntArray)


def site_key(label: _Ints, node: _Ints) -> _Ints:
    """Return the key of an allocation site: a block's label, and the allocating span's node."""
    key: _Ints = label << _NODE_BITS | node
    return key


def split_site(site: _Ints) -> tuple[_Ints, _Ints]:
    """Return the label and the node of a site's key."""
    return site >> _NODE_BITS, site & (1 << _NODE_BITS) - 1


class Blocks(NamedTuple):
    """Some memory blocks, as columns."""

    address: IntArray
    size: IntArray
    label: IntArray  # its latest name
    site: IntArray  # the `site_key`, with the label that it was allocated with
    serial: IntArray  # the index of its allocation among all of the ledger's records
    time_ns: IntArray  # of its allocation

    def where(self, selection: IntArray) -> "Blocks":
        """Return the blocks that a mask or an array of indexes selects."""
        return Blocks(*(column[selection] for column in self))


_NO_BLOCKS = Blocks(*np.zeros((len(Blocks._fields), 0), np.int64))


def _concatenate(groups: Iterable[Blocks]) -> Blocks:
    return Blocks(*map(np.concatenate, zip(_NO_BLOCKS, *groups, strict=True)))


class LiveBlocks:
    """The blocks that are allocated now, stored so that a batch costs only as much as it touches.

    As in a log-structured merge tree, they are in runs that are sorted by address, and each run is
    under half as long as the one before.
    """

    def __init__(self) -> None:
        self._runs: list[tuple[Blocks, IntArray]] = []  # each with a mask of the blocks that remain

    def take(self, addresses: IntArray) -> Blocks:
        """Remove and return the blocks at these addresses, which must be distinct and sorted."""
        taken = []
        for run, remains in self._runs:
            indexes = run.address.searchsorted(addresses).clip(max=len(remains) - 1)
            indexes = indexes[(run.address[indexes] == addresses) & remains[indexes]]
            remains[indexes] = False
            taken.append(run.where(indexes))
        return _concatenate(taken)

    def put(self, blocks: Blocks) -> None:
        """Add blocks as a new run, merging into it the runs that are not over twice as long."""
        while self._runs and len(self._runs[-1][1]) <= 2 * len(blocks.size):
            run, remains = self._runs.pop()
            blocks = _concatenate([run.where(remains), blocks])
        if count := len(blocks.size):
            order = np.argsort(blocks.address, kind="stable")
            self._runs.append((blocks.where(order), np.ones(count, bool)))

    def all(self) -> Blocks:
        return _concatenate(run.where(remains) for run, remains in self._runs)


class History(NamedTuple):
    """The live bytes over time. Each point stands for an interval that ends at its time."""

    time_ns: IntArray
    highest: IntArray  # the most live bytes in the interval
    last: IntArray  # the live bytes at its end


class SiteTotals(NamedTuple):
    """Everything that was allocated at one site."""

    allocations: int
    bytes: int
    first_ns: int  # the time of the first allocation


class LedgerState(NamedTuple):
    """What a folded file's totals say of one memory space, apart from its sites."""

    live_bytes: int
    peak_bytes: int
    record_count: int
    peak_serial: int  # of the record that reached the peak, or -1
    live_blocks: Blocks
    freed_since_peak: Blocks  # those that were live at the peak; only sizes and names are valid
    history: History


class Ledger:
    """The blocks of one memory space of one process.

    The deallocation of a block whose allocation was not recorded is ignored.
    """

    def __init__(self) -> None:
        empty = np.zeros(0, np.int64)
        self.peak_bytes = self.live_bytes = self.allocated_bytes = self.allocations = 0
        self.history = History(empty, empty, empty)
        self.live_blocks = LiveBlocks()
        self.by_site: dict[int, SiteTotals] = {}
        self._record_count = 0
        # The blocks at the peak are not copied when it is reached, because a program that grows has
        # a new peak in every batch. They are worked out from the serial number of the peak's record
        # and the blocks that were live then but have been freed since.
        self._peak_serial = -1
        self._freed_since_peak: list[Blocks] = []

    def restore(self, state: LedgerState) -> None:
        """Continue from the totals of a folded file. The sites are added with `add_site`."""
        self.live_bytes, self.peak_bytes = state.live_bytes, state.peak_bytes
        self._record_count, self._peak_serial = state.record_count, state.peak_serial
        self.live_blocks.put(state.live_blocks)
        self._freed_since_peak = [state.freed_since_peak]
        self.history = state.history

    def add_site(self, site: int, totals: SiteTotals) -> None:
        """Count some allocations at a site."""
        old = self.by_site.get(site, SiteTotals(0, 0, totals.first_ns))
        self.by_site[site] = SiteTotals(
            old.allocations + totals.allocations,
            old.bytes + totals.bytes,
            min(old.first_ns, totals.first_ns),
        )
        self.allocations += totals.allocations
        self.allocated_bytes += totals.bytes

    def restart_counts(self) -> None:
        """Count allocations and the peak only from now on. The live blocks stay."""
        self.allocated_bytes = self.allocations = 0
        self.by_site = {site: SiteTotals(0, 0, old.first_ns) for site, old in self.by_site.items()}
        self.peak_bytes, self._peak_serial = self.live_bytes, self._record_count - 1
        self._freed_since_peak = []

    def at_peak(self) -> Blocks:
        """Return the blocks that were live when `peak_bytes` was first reached."""
        live = self.live_blocks.all()
        self._freed_since_peak = [_concatenate(self._freed_since_peak)]
        return _concatenate([live.where(live.serial <= self._peak_serial), *self._freed_since_peak])

    def add(self, batch: Batch, nodes: IntArray, labels: IntArray | None = None) -> IntArray:
        """Add allocations, deallocations and renames, and return the live bytes after each.

        `nodes` has the node of the span that each record lies in. `labels`, if given, replaces the
        records' own labels as the ids of the blocks' names.
        """
        addresses = batch.field(fmt.FIELD_ADDRESS)
        labels = batch.label if labels is None else labels
        # The extra serial number at the end stands for "after this batch".
        serials = self._record_count + np.arange(len(batch) + 1)
        self._record_count += len(batch)
        sizes = batch.field(fmt.FIELD_BYTES).clip(0)
        new = Blocks(addresses, sizes, labels, site_key(labels, nodes), serials[:-1], batch.time)

        # Treat the live blocks at the batch's addresses as allocations that come just before it.
        ordered = np.sort(addresses)
        touched = self.live_blocks.take(ordered[np.append(True, ordered[1:] != ordered[:-1])])
        carried = len(touched.size)
        blocks = _concatenate([touched, new])
        kinds = np.append(np.full(carried, fmt.ALLOCATE), batch.kind)
        is_allocation = kinds == fmt.ALLOCATE

        freed_at = _rename_and_find_frees(blocks, kinds)
        allocated = blocks.size * is_allocation
        change = np.append(allocated, 0)
        change[freed_at] -= allocated
        levels: IntArray = self.live_bytes + change[carried:-1].cumsum()
        self.live_bytes = int(levels[-1])
        highest = int(levels.argmax())
        if levels[highest] > self.peak_bytes:
            self.peak_bytes, self._peak_serial = int(levels[highest]), int(serials[highest])
            self._freed_since_peak = []

        remains = freed_at == len(kinds)
        live_at_peak = (blocks.serial <= self._peak_serial) & (
            serials.take(freed_at - carried, mode="clip") > self._peak_serial
        )
        if (freed_since_peak := is_allocation & live_at_peak & ~remains).any():
            self._freed_since_peak.append(blocks.where(freed_since_peak))
        self.live_blocks.put(blocks.where(is_allocation & remains))
        self._count_allocations(new.where(is_allocation[carried:]))
        self._extend_history(batch.time, levels)
        return levels

    def _count_allocations(self, blocks: Blocks) -> None:
        sites, firsts, counts = np.unique(blocks.site, return_index=True, return_counts=True)
        sizes = exact_sums(blocks.site, blocks.size)
        for site, first_ns, count in zip(
            sites.tolist(), blocks.time_ns[firsts].tolist(), counts.tolist(), strict=True
        ):
            self.add_site(site, SiteTotals(count, sizes[site], first_ns))

    def _extend_history(self, times: IntArray, levels: IntArray) -> None:
        """Append points, then merge them into intervals whose length is a power of two."""
        pairs = zip(self.history, (times, levels, levels), strict=True)
        time_ns, highest, last = map(np.concatenate, pairs)
        np.maximum.accumulate(time_ns, out=time_ns)
        interval_bits = (int(time_ns[-1] - time_ns[0]) // _HISTORY_POINTS).bit_length()
        starts = np.append(0, np.flatnonzero(np.diff(time_ns >> interval_bits)) + 1)
        ends = np.append(starts[1:], len(time_ns)) - 1
        self.history = History(time_ns[ends], np.maximum.reduceat(highest, starts), last[ends])


def _rename_and_find_frees(blocks: Blocks, kinds: IntArray) -> IntArray:
    """Apply the renames to `blocks.label`, and return the index at which each block is freed.

    `blocks` has an entry for each record, whose kind is in `kinds`. The index is the number of
    records for a block that is not freed.
    """
    order = np.argsort(blocks.address, kind="stable")
    if (is_rename := kinds[order] == fmt.RENAME).any():
        # A rename applies to the last other record before it, if that has the same address. Of
        # several renames of one block, the last wins.
        targets = order[np.maximum.accumulate(np.arange(len(order)) * ~is_rename)][is_rename]
        renames, order = order[is_rename], order[~is_rename]
        applies = blocks.address[targets] == blocks.address[renames]
        targets, last = np.unique(targets[applies][::-1], return_index=True)
        blocks.label[targets] = blocks.label[renames[applies][::-1][last]]

    # The next record at a block's address frees it, even if that is another allocation, since the
    # deallocation may not have been recorded.
    same_address = blocks.address[order[1:]] == blocks.address[order[:-1]]
    freed_at = np.full(len(kinds), len(kinds))
    freed_at[order[:-1][same_address]] = order[1:][same_address]
    return freed_at
