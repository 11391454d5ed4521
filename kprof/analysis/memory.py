"""Following blocks of memory from their allocation to their release."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kprof.analysis.schema import Block, Memory
from kprof.analysis.tally import exact_sums
from kprof.analysis.tree import Tree
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Batch, Column
from kprof.tracefile.writer import Label

BLOCKS_AT_PEAK = 20
_POINTS = 1024


class _Blocks(NamedTuple):
    address: Column
    size: Column
    label: Column
    node: Column  # of the span that allocated it


class History(NamedTuple):
    """Live bytes over time. Each point stands for a stretch that ends at its time."""

    time_ns: Column
    highest: Column
    last: Column


class Ledger:
    """One memory space of one process. The release of a block that it never saw is ignored."""

    def __init__(self) -> None:
        none = np.zeros(0, np.int64)
        self.peak_bytes = self.live_bytes = self.allocated_bytes = self.allocations = 0
        self.at_peak = self._live = _Blocks(none, none, none, none)
        self.history = History(none, none, none)

    def add(self, batch: Batch, nodes: Column) -> Column:
        """Return the bytes alive after each record."""
        carried = len(self._live.size)
        fields = batch.field(fmt.FIELD_ADDRESS), batch.field(fmt.FIELD_BYTES).clip(0)
        new = (*fields, batch.label, nodes)
        blocks = _Blocks(*map(np.concatenate, zip(self._live, new, strict=True)))
        is_new = np.append(np.ones(carried, bool), batch.kind == fmt.ALLOCATE)

        # Whatever comes next at a block's address ends it, even if its release was not seen.
        order = np.argsort(blocks.address, kind="stable")
        repeats = blocks.address[order[1:]] == blocks.address[order[:-1]]
        ended_at = np.full(len(order), len(order))
        ended_at[order[:-1][repeats]] = order[1:][repeats]
        gained = blocks.size * is_new
        change = np.append(gained, 0)
        change[ended_at] -= gained
        levels: Column = change[:-1].cumsum()[carried:]

        def alive_after(place: int) -> _Blocks:
            alive = np.flatnonzero((is_new & (ended_at > place))[: place + 1])
            return _Blocks(*(column[alive] for column in blocks))

        if levels[highest := int(levels.argmax())] > self.peak_bytes:
            self.peak_bytes, self.at_peak = int(levels[highest]), alive_after(carried + highest)
        self._extend_history(batch.time, levels)
        self._live, self.live_bytes = alive_after(len(order) - 1), int(levels[-1])
        self.allocations += int(is_new[carried:].sum())
        self.allocated_bytes += int(gained[carried:].sum())
        return levels

    def _extend_history(self, times: Column, levels: Column) -> None:
        pairs = zip(self.history, (times, levels, levels), strict=True)
        time_ns, highest, last = map(np.concatenate, pairs)
        np.maximum.accumulate(time_ns, out=time_ns)
        grain = (int(time_ns[-1] - time_ns[0]) // _POINTS).bit_length()
        starts = np.append(0, np.flatnonzero(np.diff(time_ns >> grain)) + 1)
        ends = np.append(starts[1:], len(time_ns)) - 1
        self.history = History(time_ns[ends], np.maximum.reduceat(highest, starts), last[ends])


class Ledgers:
    """The memory spaces of one process."""

    def __init__(self, labels: Mapping[int, Label]) -> None:
        self.labels = labels
        self.spaces: defaultdict[str, Ledger] = defaultdict(Ledger)

    def add(self, batch: Batch, nodes: Column) -> None:
        """Take allocations and releases, each with the node of the span that it lay in."""
        ids, index = np.unique(batch.label, return_inverse=True)
        spaces = [self.labels[label].file for label in ids.tolist()]
        for space in dict.fromkeys(spaces):
            chosen = np.array([other == space for other in spaces])[index]
            self.spaces[space].add(batch[chosen], nodes[chosen])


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
                at_peak=_largest(highest.at_peak, process.labels, tree),
            )
        )
    return sorted(result, key=lambda memory: (-memory["peak_bytes"], memory["space"]))


def _largest(blocks: _Blocks, labels: Mapping[int, Label], tree: Tree) -> list[Block]:
    sizes: Counter[tuple[str, str]] = Counter()
    for key, size in exact_sums(blocks.label << 32 | blocks.node, blocks.size).items():
        row = tree.row_of[key & 0xFFFFFFFF]
        sizes[labels[key >> 32].name, tree.sources[row].name if row >= 0 else ""] += size
    ranked = sorted(sizes.items(), key=lambda item: (-item[1], item[0]))[:BLOCKS_AT_PEAK]
    return [Block(name=name, region=region, bytes=size) for (name, region), size in ranked if size]


def levels_over_time(histories: Iterable[History], edges: Column) -> Column:
    """Return the most bytes alive between each two edges, added up over the histories."""
    total = np.zeros(len(edges) - 1, np.int64)
    for time_ns, highest, last in histories:
        levels = np.append(0, last)[time_ns.searchsorted(edges[:-1])]  # as each stretch begins
        np.maximum.at(levels, (edges.searchsorted(time_ns) - 1).clip(0, len(total) - 1), highest)
        total += levels
    return total
