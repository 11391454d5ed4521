"""The aggregator of spans: calls, times and counters by node, and durations by row."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import (
    THREAD_BITS,
    Aggregator,
    ByThread,
    FileContext,
    FileEnd,
    Records,
)
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.history import history_of
from kprof.analysis.pairing.call_tree import OUTSIDE, CallTree, RowKey
from kprof.analysis.pairing.nested import PairedSpans, is_call
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import BUCKET_BITS, KeyedSums, bucket_keys, padded_to, percentiles
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import IntArray

# The ways in which a span can fail to pair: the keys of `SpanAggregator.faults`.
STRAY_POP = "stray-pop"  # a pop had no pushed region to end
FORCED = "closed-by-parent"  # it was still open when its parent ended
NEVER_POPPED = "never-popped"  # it was pushed, and the program exited without popping it
UNFINISHED = "unfinished"  # it was still open when its track or its process was cut short

_NODE_SUMS = ("calls", "unfinished", "cached", "total_ns", "self_ns", "compile_ns", "overhead_ns")
# A node's entry in one of these is above 0 if any of its spans had that origin.
_ORIGIN_FLAGS = {"has_hooked_spans": fmt.BEGIN_HOOK, "has_native_spans": fmt.BEGIN_NATIVE}
_NO_MINIMUM = np.iinfo(np.int64).max


def _counter_sum_names(counter: fmt.Field) -> tuple[str, str, str]:
    """Return the names of a counter's sums: total, self, and the number of spans that had it."""
    return counter.name, f"self_{counter.name}", f"spans with {counter.name}"


def loop_overhead_ns(loops: PairedSpans, file: FileContext) -> IntArray:
    """Return the cost of recording one launch of each parallel loop."""
    return np.full(len(loops.row), file.span_costs[fmt.ORIGINS.index("native")])


class SpanAggregator(Aggregator):
    """Adds up spans. The aggregators of sections and loops pass their spans to it too."""

    kinds = fmt.NESTING_KINDS | {fmt.STRAY_POP}

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        counter_sums = [name for counter in fmt.COUNTERS for name in _counter_sum_names(counter)]
        #: For each named sum, an array indexed by node.
        self.by_node = {
            name: np.zeros(2, np.int64) for name in (*_NODE_SUMS, *_ORIGIN_FLAGS, *counter_sums)
        }
        #: The shortest and the longest finished call of each row.
        self.min_ns = np.zeros(0, np.int64)
        self.max_ns = np.zeros(0, np.int64)
        #: The number of finished calls for each row and duration; see `sums.bucket_keys`.
        self.histogram = KeyedSums()
        #: The number of spans that did not pair as they should, by the fault and the label.
        self.faults: Counter[tuple[str, Label]] = Counter()

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        checkpoint, spans = folded.checkpoint, folded.spans()
        self._add_sums(spans, file.overhead_ns(spans.begin), file.by_thread)
        self._note_origins(spans)
        self.add_faults(spans, file, had_time_to_pop=True)
        loops = folded.spans(of_loops=True)
        self._add_sums(loops, loop_overhead_ns(loops, file), None)
        stray_pops = checkpoint.tallies(fmt.STRAY_POP)
        self._count_fault(STRAY_POP, stray_pops["value"], stray_pops["count"], file)

        sums = checkpoint[fold.SPANS]
        calls = sums.where(is_call(sums["end_flags"]) & (sums["count"] > 0))
        self._add_extremes(folded.rows[calls["node"]], calls["min_ns"], calls["max_ns"])
        histogram = checkpoint[fold.HISTOGRAM]
        first_keys = folded.rows[histogram["node"]] << BUCKET_BITS | histogram["first_bucket"]
        for index, name in enumerate(fold.HISTOGRAM.values):
            counts = histogram[name]
            self.histogram.add(first_keys[counts > 0] + index, counts[counts > 0])

    def add(self, records: Records, file: FileContext) -> None:
        if records.spans is not None:
            self.add_spans(records.spans, file)
            self.add_faults(records.spans, file, had_time_to_pop=True)
        if fmt.STRAY_POP in records.kinds:
            self._count_fault(STRAY_POP, records.select(fmt.STRAY_POP).label, 1, file)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        if end.abandoned is not None:
            self.add_spans(end.abandoned, file)
            if not (end.running or file.reader.process.was_detached):
                self.add_faults(end.abandoned, file, end.had_time_to_pop)

    def add_spans(self, spans: PairedSpans, file: FileContext) -> None:
        """Add spans of `file`, and credit their time to the threads that ran them."""
        if len(spans.row):
            self.accumulate(spans, file.overhead_ns(spans.begin), file.by_thread, file)
            self._note_origins(spans)

    def accumulate(
        self,
        spans: PairedSpans,
        overhead_ns: IntArray,
        by_thread: ByThread | None,
        file: FileContext,
    ) -> None:
        """Add spans to these sums, to the rows' histories, and to `by_thread` if that is given.

        `overhead_ns` is the cost of recording one call of each span.
        """
        row_ns = self._add_sums(spans, overhead_ns, by_thread)
        row, are_calls = spans.row, is_call(spans.end_flags)
        if (recent := file.totals.recent) is not None:
            recent.add_spans(row, spans.begin.time, spans.end_ns, row_ns, are_calls)
        if file.history_from_ns is not None:
            columns = (row, spans.begin.time, spans.end_ns, spans.total_ns)
            history_of(file).add_calls(*(column[are_calls] for column in columns))

        calls, min_ns, max_ns = spans.aggregated or (np.ones_like(row), *[spans.total_ns] * 2)
        if not are_calls.all():
            row, calls, min_ns, max_ns = (
                column[are_calls] for column in (row, calls, min_ns, max_ns)
            )
        self._add_extremes(row, min_ns, max_ns)
        self.histogram.add(bucket_keys(row, min_ns), calls)

    def _note_origins(self, spans: PairedSpans) -> None:
        origins = spans.begin.flags & fmt.ORIGIN_MASK
        for name, origin in _ORIGIN_FLAGS.items():
            self.node_sums(name)[spans.node[origins == origin]] = 1

    def _add_sums(
        self, spans: PairedSpans, overhead_ns: IntArray, by_thread: ByThread | None
    ) -> IntArray:
        """Add spans to the sums by node and by thread. Return the time each adds to its row."""
        flags, node, row, total_ns = spans.end_flags, spans.node, spans.row, spans.total_ns
        # A span that is called directly by itself shares the node of its parent, whose total
        # includes it.
        is_outermost = ~spans.is_self_call
        calls = np.ones_like(row) if spans.aggregated is None else spans.aggregated.calls
        amounts = {
            "calls": calls * is_call(flags),
            "total_ns": total_ns * is_outermost,
            "self_ns": spans.self_ns,
            "compile_ns": spans.compile_ns * is_outermost,
            "overhead_ns": overhead_ns * calls,
        }
        if flags.any():
            amounts["unfinished"] = calls * (flags & fmt.END_ABANDONED > 0)
            amounts["cached"] = calls * (flags & fmt.END_CACHED > 0)
        for counter in fmt.COUNTERS:
            if (counted := spans.counters.get(counter.tag)) is not None:
                total_name, self_name, spans_name = _counter_sum_names(counter)
                amounts[total_name] = counted.total * is_outermost
                amounts[self_name] = counted.self_amount
                amounts[spans_name] = counted.spans
        for name, amount in amounts.items():
            if amount.any():
                np.add.at(self.node_sums(name), node, amount.astype(np.int64, copy=False))

        row_ns: IntArray = amounts["total_ns"] * ~self.tree.is_recursive[node]
        if by_thread is not None:
            threads = spans.begin.thread
            by_thread.rows.add(row << THREAD_BITS | threads, row_ns)
            if (launched := np.flatnonzero(spans.launching_node)).size:
                keys = spans.launching_node[launched] << THREAD_BITS | threads[launched]
                by_thread.workers.add(keys, total_ns[launched])
        return row_ns

    def add_faults(self, spans: PairedSpans, file: FileContext, had_time_to_pop: bool) -> None:
        """Count the spans that kprof had to end, by the cause."""
        if not spans.end_flags.any():
            return
        labels = spans.begin.label
        abandoned = spans.end_flags & fmt.END_ABANDONED > 0
        forgotten = (spans.begin.flags & fmt.BEGIN_PUSHED > 0) & had_time_to_pop
        counts = np.ones_like(labels) if spans.aggregated is None else spans.aggregated.calls
        for fault, has_fault in (
            (FORCED, spans.end_flags & fmt.END_FORCED > 0),
            (NEVER_POPPED, abandoned & forgotten),
            (UNFINISHED, abandoned & ~forgotten),
        ):
            self._count_fault(fault, labels[has_fault], counts[has_fault], file)

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        for name, amounts in other.by_node.items():
            self.node_sums(name)[nodes[: len(amounts)]] += amounts[: len(nodes)]
        count = min(len(rows), len(other.min_ns))
        self._add_extremes(rows[:count], other.min_ns[:count], other.max_ns[:count])
        self.histogram.merge(other.histogram, rows, BUCKET_BITS)
        self.faults.update(other.faults)

    def copy(self) -> Self:
        # This is faster than the default, which would sort the histogram for every snapshot.
        other = copy.copy(self)
        other.by_node = {name: sums.copy() for name, sums in self.by_node.items()}
        other.min_ns, other.max_ns = self.min_ns.copy(), self.max_ns.copy()
        other.histogram, other.faults = self.histogram.copy(), self.faults.copy()
        return other

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        count = len(self.tree.rows)
        shortest, longest = (
            padded_to(self.min_ns, count)[:count],
            padded_to(self.max_ns, count)[:count],
        )
        p50, p99 = (percentiles(self.histogram, count, p).clip(shortest, longest) for p in (50, 99))
        durations = np.stack([shortest, longest, p50, p99], axis=1).tolist()
        overhead_ns, cached = (self._by_row(name).tolist() for name in ("overhead_ns", "cached"))
        for number, row in rows.items():
            if row["calls"]:
                row["min_ns"], row["max_ns"], row["p50_ns"], row["p99_ns"] = durations[number]
            if summary["overhead_ns"] is not None:
                row["overhead_ns"] = overhead_ns[number]
            if row["kind"] == "compile":
                row["cached"] = cached[number]
        if summary["overhead_ns"] is not None:
            summary["overhead_ns"] += int(self.by_node["overhead_ns"].sum())

    def origins(self, rows: Mapping[int, Row]) -> dict[RowKey, int]:
        """Return BEGIN_HOOK or BEGIN_NATIVE for each row that has such spans; the last if both."""
        origins = {}
        for name, origin in _ORIGIN_FLAGS.items():
            for number in rows.keys() & np.flatnonzero(self._by_row(name)).tolist():
                row = rows[number]
                origins[RowKey(row["name"], row["kind"], row["space"])] = origin
        return origins

    def node_sums(self, name: str) -> IntArray:
        """Return the array of one sum, with an entry for every node that the tree now has."""
        self.by_node[name] = padded_to(self.by_node[name], len(self.tree.row_of))
        return self.by_node[name]

    def row_sums(self) -> dict[str, Sequence[int | None]]:
        """Return the sums that a column can name as its source, each as a list indexed by row.

        A counter's sums are None for a row none of whose spans carried the counter.
        """
        sums: dict[str, Sequence[int | None]] = {
            name: self._by_row(name, inclusive=name in ("total_ns", "compile_ns")).tolist()
            for name in _NODE_SUMS
        }
        for counter in fmt.COUNTERS:
            total_name, self_name, spans_name = _counter_sum_names(counter)
            is_known = (self._by_row(spans_name) > 0).tolist()
            for name in (total_name, self_name):
                # A sum is negative if spans claim to have counted less than their children.
                amounts = self._by_row(name, inclusive=name == total_name).clip(0).tolist()
                sums[name] = [
                    amount if known else None
                    for amount, known in zip(amounts, is_known, strict=True)
                ]
        return sums

    def discount_workers(self, processes: Iterable[ByThread]) -> None:
        """Take the time of its busiest worker out of each launching span's self time.

        Call this once, after the last file. Counters are left alone, because what a worker counts
        on its own thread is not part of what the launching thread counts.
        """
        self_ns = self.node_sums("self_ns")
        busiest_ns = np.zeros_like(self_ns)
        for process in processes:  # a process's spans wait only for that process's workers
            keys, amounts = process.workers.result()
            if len(keys):
                nodes, starts = np.unique(keys >> THREAD_BITS, return_index=True)
                busiest_ns[nodes] += np.maximum.reduceat(amounts, starts)
        self.by_node["self_ns"] = (self_ns - busiest_ns).clip(0)

    def _by_row(self, name: str, inclusive: bool = False) -> IntArray:
        """Add up a sum over the nodes of each row.

        An `inclusive` sum covers nested spans, so a node that has an ancestor of the same row is
        left out: that ancestor has counted it.
        """
        nodes = slice(OUTSIDE + 1, len(self.tree.row_of))
        amounts = self.node_sums(name)[nodes]
        if inclusive:
            amounts = amounts * ~self.tree.is_recursive[nodes]
        by_row = np.zeros(len(self.tree.rows), np.int64)
        np.add.at(by_row, np.array(self.tree.row_of[nodes], np.int64), amounts)
        return by_row

    def _add_extremes(self, rows: IntArray, min_ns: IntArray, max_ns: IntArray) -> None:
        self.min_ns = padded_to(self.min_ns, len(self.tree.rows), _NO_MINIMUM)
        self.max_ns = padded_to(self.max_ns, len(self.tree.rows))
        np.minimum.at(self.min_ns, rows, min_ns)
        np.maximum.at(self.max_ns, rows, max_ns)

    def _count_fault(
        self, fault: str, label_ids: IntArray, counts: IntArray | int, file: FileContext
    ) -> None:
        for label, count in file.count_labels(label_ids, counts):
            self.faults[fault, label] += count
