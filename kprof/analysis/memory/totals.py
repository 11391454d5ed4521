"""The summary's account of memory: each space's peak, and where its blocks were allocated."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from kprof.analysis.memory.block_names import BlockNames
from kprof.analysis.memory.ledger import (
    Blocks,
    History,
    Ledger,
    LedgerState,
    SiteTotals,
    site_key,
    split_site,
)
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import Block, Memory, Site
from kprof.analysis.sums import distinct_with_index, exact_sums
from kprof.common.compiled_code import compilation_title
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray
from kprof.tracefile.read.checkpoint import Checkpoint, Entries
from kprof.tracefile.read.reader import Reader

# How many entries the summary lists for each memory space.
MAX_BLOCKS_AT_PEAK = 20
MAX_SITES = 20

_SiteNames = tuple[str, str]  # the name of a site's blocks, and that of the allocating span


class ProcessMemory:
    """The ledgers of one process, by memory space. `reader` reads its file."""

    def __init__(self, reader: Reader) -> None:
        self._labels = reader.labels
        self._names = BlockNames(reader)
        self.spaces: defaultdict[str, Ledger] = defaultdict(Ledger)
        #: The number of blocks that NumPy and numba allocated.
        self.array_allocations = 0

    def add(self, batch: Batch, nodes: IntArray) -> None:
        """Add allocations, deallocations and renames, each with the node of the span around it."""
        self.array_allocations += int((batch.is_native & (batch.kind == fmt.ALLOCATE)).sum())
        label_ids, index = distinct_with_index(batch.label)
        spaces = [self._labels[label_id].memory_space for label_id in label_ids.tolist()]
        name_ids = self._names.ids_of(batch)
        for space in dict.fromkeys(spaces):
            in_space = np.array([other == space for other in spaces])[index]
            self.spaces[space].add(batch[in_space], nodes[in_space], name_ids[in_space])

    def restore(self, checkpoint: Checkpoint, nodes: IntArray) -> None:
        """Continue from the totals of a folded file. `nodes` maps its nodes to the call tree's."""
        self.array_allocations = checkpoint.process["array_allocations"]

        def with_sites(entries: Entries) -> Entries:
            name_ids = self._names.ids_with_stacks(entries["label"], entries["stack"])
            return entries.replace(name=name_ids, site=site_key(name_ids, nodes[entries["node"]]))

        sites = with_sites(checkpoint[fold.SITE])
        columns = sites.tuples("label", "site", "allocations", "first_ns")
        for (label, site, count, first_ns), size in zip(
            columns, sites.wide_sums("bytes"), strict=True
        ):
            ledger = self.spaces[self._labels[label].memory_space]
            ledger.add_site(site, SiteTotals(count, size, first_ns))

        all_live = with_sites(checkpoint[fold.LIVE_BLOCK])
        all_freed = with_sites(checkpoint[fold.FREED_SINCE_PEAK])
        freed_spaces = [self._labels[label].memory_space for (label,) in all_freed.tuples("label")]
        history = checkpoint[fold.MEMORY_HISTORY]
        history = history.where(np.argsort(history["time_ns"], kind="stable"))
        spaces = checkpoint[fold.SPACE].tuples(*fold.SPACE.columns)
        for space_id, live_bytes, peak_bytes, record_count, peak_serial in spaces:
            space = self._labels[space_id].memory_space
            in_space = np.array([other == space for other in freed_spaces], bool)
            freed = all_freed.where(in_space & (all_freed["peak_serial"] == peak_serial))
            points = history.where(history["space"] == space_id)
            state = LedgerState(
                max(live_bytes, 0),
                max(peak_bytes, 0),
                record_count,
                peak_serial,
                _live_blocks(all_live.where(all_live["space"] == space_id)),
                _freed_blocks(freed),
                History(points["time_ns"], points["highest"], points["last"]),
            )
            self.spaces[space].restore(state)

    def restart_counts(self) -> None:
        """Count allocations and peaks only from now on. The live blocks stay."""
        self.array_allocations = 0
        for ledger in self.spaces.values():
            ledger.restart_counts()

    def site_names(self, site: int, tree: CallTree) -> _SiteNames:
        """Return the name of a site's blocks, and that of the span that allocated them, or ""."""
        name_id, node = split_site(site)
        name, row = self._names.name(name_id), tree.row_of[node]
        if row < 0:
            return name, ""
        span_name = tree.source_labels[row].name
        return name, compilation_title(span_name) if tree.is_compile[row] else span_name


def _live_blocks(entries: Entries) -> Blocks:
    names = np.where(entries["new_label"] > 0, entries["new_label"], entries["name"])
    sizes, times = entries["size"].clip(0), entries["time_ns"]
    return Blocks(entries["address"], sizes, names, entries["site"], entries["serial"], times)


def _freed_blocks(entries: Entries) -> Blocks:
    unknown = np.zeros(len(entries), np.int64)
    return Blocks(unknown, entries["bytes"], entries["name"], entries["site"], unknown, unknown)


class _SpaceTotals:
    """One memory space, over some processes. Its peak is the highest of their own peaks."""

    def __init__(self) -> None:
        # The bytes, and the negated process index, so that ties go to the lowest index.
        self.peak = (-1, 0)
        self.at_peak: list[Block] = []
        self.sums: Counter[str] = Counter()
        self.site_bytes: Counter[_SiteNames] = Counter()
        self.site_allocations: Counter[_SiteNames] = Counter()

    def merge(self, other: "_SpaceTotals") -> None:
        if other.peak > self.peak:
            self.peak, self.at_peak = other.peak, other.at_peak
        self.sums.update(other.sums)
        self.site_bytes.update(other.site_bytes)
        self.site_allocations.update(other.site_allocations)

    def build(self, space: str) -> Memory:
        sites = [
            Site(
                name=name,
                region=region,
                bytes=self.site_bytes[name, region],
                allocations=self.site_allocations[name, region],
            )
            for name, region in _largest(self.site_bytes, MAX_SITES)
        ]
        return Memory(
            space=space,
            peak_bytes=self.peak[0],
            live_bytes=None if self.sums["cut short"] else self.sums["live"],
            allocated_bytes=self.sums["allocated"],
            allocations=self.sums["allocations"],
            processes=self.sums["processes"],
            at_peak=self.at_peak,
            sites=sites,
        )


class MemoryTotals:
    """What is kept of the ledgers of processes that have ended: names and sums, but no blocks."""

    def __init__(self) -> None:
        self._spaces: defaultdict[str, _SpaceTotals] = defaultdict(_SpaceTotals)

    def add(self, process: ProcessMemory, tree: CallTree, process_index: int, is_cut: bool) -> None:
        """Add the ledgers of a process whose file has been read.

        `is_cut` says that its later records are missing, so it may have freed any of its blocks.
        """
        for space, ledger in process.spaces.items():
            if not (ledger.allocations or ledger.peak_bytes):
                continue
            totals, peak = self._spaces[space], (ledger.peak_bytes, -process_index)
            if peak > totals.peak:
                totals.peak, totals.at_peak = peak, _largest_at_peak(ledger, process, tree)
            totals.sums.update(
                live=ledger.live_bytes,
                allocated=ledger.allocated_bytes,
                allocations=ledger.allocations,
                processes=1,
            )
            totals.sums["cut short"] += is_cut
            for site, allocated in ledger.by_site.items():
                names = process.site_names(site, tree)
                totals.site_bytes[names] += allocated.bytes
                totals.site_allocations[names] += allocated.allocations

    def merge(self, other: "MemoryTotals") -> None:
        for space, totals in other._spaces.items():
            self._spaces[space].merge(totals)

    def build(self) -> list[Memory]:
        """Return the summary's entry for each memory space, with the highest peak first."""
        spaces = [totals.build(space) for space, totals in self._spaces.items()]
        return sorted(spaces, key=lambda memory: (-memory["peak_bytes"], memory["space"]))


def _largest_at_peak(ledger: Ledger, process: ProcessMemory, tree: CallTree) -> list[Block]:
    """Return what held the most bytes at a ledger's peak, by latest name and allocating span."""
    blocks = ledger.at_peak()
    _, nodes = split_site(blocks.site)
    sizes: Counter[_SiteNames] = Counter()
    for site, size in exact_sums(site_key(blocks.label, nodes), blocks.size).items():
        sizes[process.site_names(site, tree)] += size
    return [
        Block(name=name, region=region, bytes=sizes[name, region])
        for name, region in _largest(sizes, MAX_BLOCKS_AT_PEAK)
    ]


def _largest(sizes: Counter[_SiteNames], limit: int) -> list[_SiteNames]:
    """Return up to `limit` of the sites that have any bytes, largest first."""
    sites = [names for names, size in sizes.items() if size > 0]
    return sorted(sites, key=lambda names: (-sizes[names], names))[:limit]


def levels_over_time(histories: Iterable[History], edges: IntArray) -> IntArray:
    """Return the most live bytes in each interval between `edges`, summed over the histories."""
    total = np.zeros(len(edges) - 1, np.int64)
    for time_ns, highest, last in histories:
        levels = np.append(0, last)[time_ns.searchsorted(edges[:-1])]  # as each interval starts
        np.maximum.at(levels, (edges.searchsorted(time_ns) - 1).clip(0, len(total) - 1), highest)
        total += levels
    return total
