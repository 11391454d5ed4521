"""The summary's account of memory: each space's peak, and where its blocks came from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from kprof.analysis.memory.ledger import History, Ledger
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import Block, Memory, Site
from kprof.analysis.sums import distinct, exact_sums
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Batch, Column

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
        self.native_blocks += int((batch.is_native & (batch.kind == fmt.ALLOCATE)).sum())
        ids, index = distinct(batch.label)
        spaces = [self.labels[label].file for label in ids.tolist()]
        for space in dict.fromkeys(spaces):
            chosen = np.array([other == space for other in spaces])[index]
            self.spaces[space].add(batch[chosen], nodes[chosen])

    def names(self, site: int, tree: CallTree) -> tuple[str, str]:
        """Return the name of a site's blocks, and that of the span which made them."""
        name, row = self.labels[site >> 32].name, tree.row_of[site & NODE_MASK]
        if row < 0:
            return name, ""
        return name, "compiling " * bool(tree.is_compile[row]) + tree.sources[row].name


class _Account:
    """One space, over some processes. Its peak is that of the process whose own was highest."""

    def __init__(self) -> None:
        self.peak = (-1, 0)  # bytes, and minus the process's place: of equals, the first wins
        self.at_peak: list[Block] = []
        self.sums: Counter[str] = Counter()
        self.sizes: Counter[tuple[str, str]] = Counter()  # by the names of a site
        self.counts: Counter[tuple[str, str]] = Counter()

    def merge(self, other: "_Account") -> None:
        if other.peak > self.peak:
            self.peak, self.at_peak = other.peak, other.at_peak
        self.sums.update(other.sums)
        self.sizes.update(other.sizes)
        self.counts.update(other.counts)


class Accounts:
    """What is left of some processes' ledgers once they have ended: names and sums, no blocks."""

    def __init__(self) -> None:
        self._spaces: defaultdict[str, _Account] = defaultdict(_Account)

    def add(self, process: Ledgers, tree: CallTree, place: int) -> None:
        for space, ledger in process.spaces.items():
            if not ledger.allocations:
                continue
            account = self._spaces[space]
            if (peak := (ledger.peak_bytes, -place)) > account.peak:
                account.peak, account.at_peak = peak, _at_peak(ledger, process, tree)
            account.sums.update(
                live=ledger.live_bytes,
                allocated=ledger.allocated_bytes,
                allocations=ledger.allocations,
                processes=1,
            )
            for site, made in ledger.made.items():
                names = process.names(site, tree)
                account.sizes[names] += made.bytes
                account.counts[names] += made.allocations

    def merge(self, other: "Accounts") -> None:
        for space, account in other._spaces.items():
            self._spaces[space].merge(account)

    def build(self) -> list[Memory]:
        """Return the spaces, largest first."""
        result = [
            Memory(
                space=space,
                peak_bytes=one.peak[0],
                live_bytes=one.sums["live"],
                allocated_bytes=one.sums["allocated"],
                allocations=one.sums["allocations"],
                processes=one.sums["processes"],
                at_peak=one.at_peak,
                sites=[
                    Site(name=k[0], region=k[1], bytes=one.sizes[k], allocations=one.counts[k])
                    for k in _largest(one.sizes, SITES)
                ],
            )
            for space, one in self._spaces.items()
        ]
        return sorted(result, key=lambda memory: (-memory["peak_bytes"], memory["space"]))


def _at_peak(ledger: Ledger, process: Ledgers, tree: CallTree) -> list[Block]:
    blocks = ledger.at_peak()
    sizes: Counter[tuple[str, str]] = Counter()
    for site, size in exact_sums(blocks.label << 32 | blocks.site & NODE_MASK, blocks.size).items():
        sizes[process.names(site, tree)] += size
    return [
        Block(name=name, region=region, bytes=sizes[name, region])
        for name, region in _largest(sizes, BLOCKS_AT_PEAK)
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
