"""The aggregators of sections and of parallel loops, whose spans do not nest on a track."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import (
    THREAD_BITS,
    Aggregator,
    FileContext,
    FileEnd,
    Records,
)
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.sections import Sections
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import IntArray


class SectionAggregator(Aggregator):
    """Turns the starts and stops of sections into spans, whose sums `SpanAggregator` keeps."""

    # It reads ends to learn of compilations, whose time is left out of sections and loops.
    kinds = frozenset({fmt.SECTION_START, fmt.SECTION_STOP, fmt.END})

    def add(self, records: Records, file: FileContext) -> None:
        sections = file.state(Sections, self.tree)
        if records.spans is not None:
            sections.add_compilations(records.spans)
        if fmt.SECTION_START in records.kinds or fmt.SECTION_STOP in records.kinds:
            switches = records.select(fmt.SECTION_START, fmt.SECTION_STOP)
            file.totals[SpanAggregator].add_spans(sections.add(switches, file.labels.rows), file)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        sections = file.state(Sections, self.tree)
        if not len(sections.running):
            return
        spans = sections.abandon(end.time_ns, file.labels.rows)
        file.totals[SpanAggregator].add_spans(spans, file)
        if not end.running:
            file.totals[SpanAggregator].add_faults(spans, file, had_time_to_pop=False)


class LoopAggregator(Aggregator):
    """Adds up parallel loops.

    A loop's row has the elapsed time of its launches, the time for which each worker was busy in
    place of a time for each thread, and the time for which the workers were idle.
    """

    kinds = frozenset({fmt.LOOP_END, fmt.LOOP_WORKER})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._idle_ns = KeyedSums()  # by row

    def add(self, records: Records, file: FileContext) -> None:
        if len(loops := records.select(fmt.LOOP_END)):
            spans = file.state(Sections, self.tree).finished(loops, file.labels.rows)
            overhead_ns = np.full(len(loops), file.span_costs[fmt.ORIGINS.index("native")])
            file.totals[SpanAggregator].accumulate(spans, overhead_ns, None, file.totals.recent)
            self._idle_ns.add(spans.row, loops.field(fmt.FIELD_IDLE).clip(0))
        if len(workers := records.select(fmt.LOOP_WORKER)):
            threads = workers.field(fmt.FIELD_THREAD) & (1 << THREAD_BITS) - 1
            keys = file.labels.rows[workers.label] << THREAD_BITS | threads
            file.by_thread.rows.add(keys, workers.field(fmt.FIELD_BUSY).clip(0))

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        self._idle_ns.merge(other._idle_ns, rows)

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        idle_ns = self._idle_ns.as_dict()
        for number, row in rows.items():
            row["idle_ns"] = idle_ns.get(number)
