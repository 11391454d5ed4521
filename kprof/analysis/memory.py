"""The summary's account of memory: each space's peak, and where its blocks came from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from kprof.analysis.ledger import History as History
from kprof.analysis.ledger import Ledger as Ledger
from kprof.analysis.schema import Block, Memory, Site
from kprof.analysis.tally import distinct, exact_sums
from kprof.analysis.tree import Tree
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Batch, Column
from kprof.tracefile.writer import Label

BLOCKS_AT_PEAK = 20
SITES = 20
NODE_MASK = 0xFFFFFFFF


class Ledgers:
    """The memory spaces of one process."""

    def __init__(self, labels: Mapping[int, Label]) -> None:
        self.labels = labels
        self.spaces: defaultdict[str, Ledger] = defaultdict(Ledger)
        self.native_blocks = 0  # those that NumPy and numba allocated

    def add(self, batch: Batch, nodes: Column) -> None:
        """Take the records of blocks, each with the node of the span that it lay in."""
        is_native = batch.flags & fmt.BEGIN_NATIVE == fmt.BEGIN_NATIVE
        self.native_blocks += int((is_native & (batch.kind == fmt.ALLOCATE)).sum())
        ids, index = distinct(batch.label)
        spaces = [self.labels[label].file for label in ids.tolist()]
        for space in dict.fromkeys(spaces):
            chosen = np.array([other == space for other in spaces])[index]
            self.spaces[space].add(batch[chosen], nodes[chosen])

    def names(self, site: int, tree: Tree) -> tuple[str, str]:
        """Return the name of a site's blocks, and that of the span which made them."""
        name, row = self.labels[site >> 32].name, tree.row_of[site & NODE_MASK]
        if row < 0:
            return name, ""
        return name, "compiling " * bool(tree.is_compile[row]) + tree.sources[row].name


def build_memory(processes: Iterable[Ledgers], tree: Tree) -> list[Memory]:
    """Return the spaces, largest first. A peak is that of the process whose own was highest."""
    by_space: defaultdict[str, list[tuple[Ledger, Ledgers]]] = defaultdict(list)
    for process in processes:
        for space, ledger in process.spaces.items():
            if ledger.allocations:
                by_space[space].append((ledger, process))
    result = []
    for space, found in by_space.items():
        highest, process = max(found, key=lambda pair: pair[0].peak_bytes)
        result.append(
            Memory(
                space=space,
                peak_bytes=highest.peak_bytes,
                live_bytes=sum(ledger.live_bytes for ledger, _ in found),
                allocated_bytes=sum(ledger.allocated_bytes for ledger, _ in found),
                allocations=sum(ledger.allocations for ledger, _ in found),
                processes=len(found),
                at_peak=_at_peak(highest, process, tree),
                sites=_sites(found, tree),
            )
        )
    return sorted(result, key=lambda memory: (-memory["peak_bytes"], memory["space"]))


def _at_peak(ledger: Ledger, process: Ledgers, tree: Tree) -> list[Block]:
    blocks = ledger.at_peak()
    sizes: Counter[tuple[str, str]] = Counter()
    for site, size in exact_sums(blocks.label << 32 | blocks.site & NODE_MASK, blocks.size).items():
        sizes[process.names(site, tree)] += size
    return [
        Block(name=name, region=region, bytes=sizes[name, region])
        for name, region in _largest(sizes, BLOCKS_AT_PEAK)
    ]


def _sites(found: list[tuple[Ledger, Ledgers]], tree: Tree) -> list[Site]:
    sizes: Counter[tuple[str, str]] = Counter()
    counts: Counter[tuple[str, str]] = Counter()
    for ledger, process in found:
        for site, made in ledger.made.items():
            names = process.names(site, tree)
            sizes[names] += made.bytes
            counts[names] += made.allocations
    return [
        Site(name=key[0], region=key[1], bytes=sizes[key], allocations=counts[key])
        for key in _largest(sizes, SITES)
    ]


def _largest(sizes: Counter[tuple[str, str]], limit: int) -> list[tuple[str, str]]:
    return sorted(+sizes, key=lambda names: (-sizes[names], names))[:limit]


def levels_over_time(histories: Iterable[History], edges: Column) -> Column:
    """Return the most bytes alive between each two edges, added up over the histories."""
    total = np.zeros(len(edges) - 1, np.int64)
    for time_ns, highest, last in histories:
        levels = np.append(0, last)[time_ns.searchsorted(edges[:-1])]  # as each stretch begins
        np.maximum.at(levels, (edges.searchsorted(time_ns) - 1).clip(0, len(total) - 1), highest)
        total += levels
    return total
