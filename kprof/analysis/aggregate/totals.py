"""Adding up the bytes or the flops that a batch's spans declare.

Everything that is added up over a run. Each figure is a sum, a minimum or a maximum.

A new figure needs a line in `Totals.merge`, or it is lost when files are merged.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.devices import DeviceWork
from kprof.analysis.aggregate.rolling import Recent
from kprof.analysis.aggregate.samples import Groups
from kprof.analysis.memory.totals import Accounts
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.nested import PairedSpans
from kprof.analysis.sums import BUCKET_BITS, KeyedSums, bucket_keys, grown
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import Batch, Column, refs_of


def declarations(
    batch: Batch, tag: int, row_of_label: Column, row_count: int
) -> Iterator[tuple[int, int, int]]:
    """Yield a row, how many of its spans have the field, and their exact sum."""
    sums = np.zeros((row_count, 3), np.int64)  # the halves are summed apart, so nothing overflows
    head, amounts = map(np.ascontiguousarray, (batch.head, batch.fields[tag]))
    (scan.declare if scan else _sum_columns)(head, amounts, row_of_label, sums)
    rows = np.flatnonzero(sums[:, 0])
    for row, (spans, low, high) in zip(rows.tolist(), sums[rows].tolist(), strict=True):
        yield row, spans, low + (high << 32)


def _sum_columns(head: Column, amounts: Column, row_of_label: Column, sums: Column, /) -> None:
    chosen = np.flatnonzero((amounts >= 0) & (head.astype(np.uint8) == fmt.BEGIN))
    rows, amounts = row_of_label[refs_of(head[chosen])], amounts[chosen]
    np.add.at(sums[:, 0], rows, 1)
    np.add.at(sums[:, 1], rows, amounts & 0xFFFFFFFF)
    np.add.at(sums[:, 2], rows, amounts >> 32)


NODE_SUMS = ("calls", "unfinished", "cached", "total_ns", "self_ns", "compile_ns", "overhead_ns")
THREAD_BITS = 32
_NO_MINIMUM = np.iinfo(np.int64).max


class ByThread(NamedTuple):
    """The sums of one process that are kept for each of its threads."""

    rows: KeyedSums  # row << THREAD_BITS | thread
    adopted: KeyedSums  # node << THREAD_BITS | thread: time in the spans of the node's workers

    def renumbered(self, rows: Column, nodes: Column) -> "ByThread":
        result = ByThread(KeyedSums(), KeyedSums())
        result.rows.merge(self.rows, rows, THREAD_BITS)
        result.adopted.merge(self.adopted, nodes, THREAD_BITS)
        return result


class Totals:
    def __init__(self, recent: Recent | None = None) -> None:
        self.recent = recent
        self.tree = CallTree()
        self.by_node = {name: np.zeros(2, np.int64) for name in NODE_SUMS}
        self.min_ns = np.zeros(0, np.int64)  # by row
        self.max_ns = np.zeros(0, np.int64)
        self.histogram = KeyedSums()
        self.declared: dict[int, Counter[int]] = {
            fmt.FIELD_BYTES: Counter(),
            fmt.FIELD_FLOPS: Counter(),
        }
        self.declaring = {tag: Counter[int]() for tag in self.declared}  # how many spans did
        self.allocated: Counter[int] = Counter()  # bytes, by row
        self.device = DeviceWork()
        self.idle_ns = KeyedSums()  # by the row of a parallel loop
        self.marks_ns = 0  # what marks cost
        self.marks: Counter[str] = Counter()
        #: PairedSpans that did not pair as they should, by what went wrong and where.
        self.faults: Counter[tuple[str, Label]] = Counter()
        self.memory, self.samples = Accounts(), Groups()  # of the processes that have finished

    def merge(self, other: "Totals") -> tuple[Column, Column]:
        """Add the totals of other processes. Return the numbers here of its rows and nodes."""
        rows, nodes = self.tree.merge(other.tree)
        for name, amounts in other.by_node.items():
            self.by_node[name] = sums = grown(self.by_node[name], len(self.tree.row_of))
            sums[nodes[: len(amounts)]] += amounts[: len(nodes)]
        self.min_ns = grown(self.min_ns, len(self.tree.rows), _NO_MINIMUM)
        self.max_ns = grown(self.max_ns, len(self.tree.rows))
        np.minimum.at(self.min_ns, rows[: len(other.min_ns)], other.min_ns[: len(rows)])
        np.maximum.at(self.max_ns, rows[: len(other.max_ns)], other.max_ns[: len(rows)])
        self.histogram.merge(other.histogram, rows, BUCKET_BITS)
        self.idle_ns.merge(other.idle_ns, rows)
        here = rows.tolist()
        for tag, declared in other.declared.items():
            self.declared[tag].update({here[row]: amount for row, amount in declared.items()})
            self.declaring[tag].update({here[row]: n for row, n in other.declaring[tag].items()})
        self.allocated.update({here[row]: size for row, size in other.allocated.items()})
        self.device.merge(other.device, here)
        self.marks_ns += other.marks_ns
        self.marks.update(other.marks)
        self.faults.update(other.faults)
        self.memory.merge(other.memory)
        self.samples.merge(other.samples)
        return rows, nodes

    def copy(self) -> "Totals":
        """Return totals into which passes can finish without changing these."""
        other = copy.copy(self)
        other.by_node = {name: sums.copy() for name, sums in self.by_node.items()}
        other.min_ns, other.max_ns = self.min_ns.copy(), self.max_ns.copy()
        other.histogram, other.faults = self.histogram.copy(), self.faults.copy()
        other.recent = self.recent and self.recent.copy()
        other.memory, other.samples = Accounts(), Groups()
        other.memory.merge(self.memory)
        other.samples.merge(self.samples)
        return other

    def add(self, spans: PairedSpans, by_thread: ByThread | None, overhead_ns: Column) -> None:
        """Count spans, and credit the threads that ran them in `by_thread`."""
        flags, node, row, total_ns = spans.end_flags, spans.node, spans.row, spans.total_ns
        is_call = flags & (fmt.END_ABANDONED | fmt.END_CONTINUED) == 0
        once = ~spans.is_repeat
        calls, min_ns, max_ns = spans.folded or (np.ones_like(row), total_ns, total_ns)
        amounts = {
            "calls": calls * is_call,
            "unfinished": flags & fmt.END_ABANDONED > 0,
            "cached": flags & fmt.END_CACHED > 0,
            "total_ns": total_ns * once,
            "self_ns": spans.self_ns,
            "compile_ns": spans.compile_ns * once,
            "overhead_ns": overhead_ns * calls,
        }
        for name, amount in amounts.items():
            self.by_node[name] = sums = grown(self.by_node[name], len(self.tree.row_of))
            if amount.any():
                np.add.at(sums, node, amount.astype(np.int64, copy=False))

        counted_ns = amounts["total_ns"] * ~self.tree.is_recursive[node]
        if by_thread is not None:
            threads = spans.begin.thread
            by_thread.rows.add(row << THREAD_BITS | threads, counted_ns)
            if (chosen := np.flatnonzero(spans.adopter)).size:
                keys = spans.adopter[chosen] << THREAD_BITS | threads[chosen]
                by_thread.adopted.add(keys, total_ns[chosen])
        if self.recent:
            self.recent.add_spans(row, spans.begin.time, spans.end_ns, counted_ns, is_call)

        if not is_call.all():
            row, calls, min_ns, max_ns = (one[is_call] for one in (row, calls, min_ns, max_ns))
        self.min_ns = grown(self.min_ns, len(self.tree.rows), _NO_MINIMUM)
        self.max_ns = grown(self.max_ns, len(self.tree.rows))
        np.minimum.at(self.min_ns, row, min_ns)
        np.maximum.at(self.max_ns, row, max_ns)
        self.histogram.add(bucket_keys(row, min_ns), calls)

    def declare(self, tag: int, batch: Batch, row_of_label: Column) -> None:
        """Add declared bytes or flops."""
        for row, spans, amount in declarations(batch, tag, row_of_label, len(self.tree.rows)):
            self.declared[tag][row] += amount
            self.declaring[tag][row] += spans

    def discount_workers(self, processes: Iterable[ByThread]) -> None:
        """Take out of each launcher's own time the spans of its busiest worker. Call it once."""
        for name, sums in self.by_node.items():
            self.by_node[name] = grown(sums, len(self.tree.row_of))
        busiest = np.zeros_like(self.by_node["self_ns"])
        for process in processes:  # each has launchers and workers of its own
            keys, amounts = process.adopted.result()
            if len(keys):
                nodes, firsts = np.unique(keys >> THREAD_BITS, return_index=True)
                busiest[nodes] += np.maximum.reduceat(amounts, firsts)
        self.by_node["self_ns"] = (self.by_node["self_ns"] - busiest).clip(0)
