"""The aggregator of marks."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import Mark, Row, SummaryData
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import IntArray


class MarkAggregator(Aggregator):
    """Counts the marks of each name, and adds up the overhead of recording them."""

    kinds = frozenset({fmt.MARK})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._counts: Counter[str] = Counter()
        self._span_costs_ns = 0  # the overhead that as many spans would have

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        marks = folded.checkpoint.tallies(fmt.MARK)
        costs_ns = file.span_costs.take((marks["tag"] & fmt.ORIGIN_MASK) >> fmt.ORIGIN_SHIFT)
        self._span_costs_ns += int(costs_ns.dot(marks["count"]))
        for label, count in file.count_labels(marks["value"], marks["count"]):
            self._counts[label.name] += count

    def add(self, records: Records, file: FileContext) -> None:
        marks = records.select(fmt.MARK)
        self._span_costs_ns += int(file.overhead_ns(marks).sum())
        for label, count in file.count_labels(marks.label):
            self._counts[label.name] += count

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        self._counts.update(other._counts)
        self._span_costs_ns += other._span_costs_ns

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        names = sorted(self._counts, key=lambda name: (-self._counts[name], name))
        summary["marks"] = [Mark(name=name, count=self._counts[name]) for name in names]
        if summary["overhead_ns"] is not None:
            # A mark is one record, so it costs half as much as a span.
            summary["overhead_ns"] += self._span_costs_ns // 2
