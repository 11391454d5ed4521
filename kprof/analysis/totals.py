"""Everything that is added up over a run. Each figure is a sum, a minimum or a maximum."""

from collections import Counter

import numpy as np

from kprof.analysis.pairing import Spans
from kprof.analysis.tally import Tally, bucket_keys, grown
from kprof.analysis.tree import Tree
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import Column
from kprof.tracefile.writer import Label

NODE_SUMS = ("calls", "unfinished", "cached", "total_ns", "self_ns", "compile_ns", "overhead_ns")
THREAD_BITS = 40
_NO_MINIMUM = np.iinfo(np.int64).max


class Totals:
    def __init__(self) -> None:
        self.tree = Tree()
        self.by_node = {name: np.zeros(2, np.int64) for name in NODE_SUMS}
        self.min_ns = np.zeros(0, np.int64)  # by row
        self.max_ns = np.zeros(0, np.int64)
        self.histogram = Tally()
        self.by_thread = Tally()  # row << THREAD_BITS | the thread's number in the run
        self.declared: dict[int, Counter[int]] = {
            fmt.FIELD_BYTES: Counter(),
            fmt.FIELD_FLOPS: Counter(),
        }
        self.adopted = Tally()  # node << THREAD_BITS | thread: time in the spans of its workers
        self.idle_ns = Tally()  # by the row of a parallel loop
        self.marks_ns = 0  # what marks cost
        self.marks: Counter[str] = Counter()
        #: Spans that did not pair as they should, by what went wrong and where.
        self.faults: Counter[tuple[str, Label]] = Counter()

    def add(self, spans: Spans, threads: Column | None, overhead_ns: Column) -> None:
        """Count spans. `threads` numbers those that ran them, unless others are to be credited."""
        flags, node, row, total_ns = spans.end_flags, spans.node, spans.row, spans.total_ns
        is_call = flags & (fmt.END_ABANDONED | fmt.END_CONTINUED) == 0
        once = ~spans.is_repeat
        amounts = {
            "calls": is_call,
            "unfinished": flags & fmt.END_ABANDONED > 0,
            "cached": flags & fmt.END_CACHED > 0,
            "total_ns": total_ns * once,
            "self_ns": spans.self_ns,
            "compile_ns": spans.compile_ns * once,
            "overhead_ns": overhead_ns,
        }
        for name, amount in amounts.items():
            self.by_node[name] = sums = grown(self.by_node[name], len(self.tree.row_of))
            if amount.any():
                np.add.at(sums, node, amount.astype(np.int64, copy=False))

        if threads is not None:
            counted_ns = amounts["total_ns"] * ~self.tree.is_recursive[node]
            self.by_thread.add(row << THREAD_BITS | threads, counted_ns)
            if (chosen := np.flatnonzero(spans.adopter)).size:
                keys = spans.adopter[chosen] << THREAD_BITS | threads[chosen]
                self.adopted.add(keys, total_ns[chosen])

        if not is_call.all():
            row, total_ns = row[is_call], total_ns[is_call]
        self.min_ns = grown(self.min_ns, len(self.tree.rows), _NO_MINIMUM)
        self.max_ns = grown(self.max_ns, len(self.tree.rows))
        np.minimum.at(self.min_ns, row, total_ns)
        np.maximum.at(self.max_ns, row, total_ns)
        self.histogram.add(bucket_keys(row, total_ns), 1)

    def declare(self, tag: int, rows: Column, amounts: Column) -> None:
        """Add declared bytes or flops. The halves are summed apart, so nothing overflows."""
        for shift, half in ((0, amounts & 0xFFFFFFFF), (32, amounts >> 32)):
            tally = Tally()
            tally.add(rows, half)
            for row, amount in zip(*(column.tolist() for column in tally.result()), strict=True):
                self.declared[tag][row] += amount << shift

    def discount_workers(self) -> None:
        """Take out of each launcher's own time the spans of its busiest worker. Call it once."""
        keys, amounts = self.adopted.result()
        for name, sums in self.by_node.items():
            self.by_node[name] = grown(sums, len(self.tree.row_of))
        busiest = np.zeros_like(self.by_node["self_ns"])
        np.maximum.at(busiest, keys >> THREAD_BITS, amounts)
        self.by_node["self_ns"] = (self.by_node["self_ns"] - busiest).clip(0)
