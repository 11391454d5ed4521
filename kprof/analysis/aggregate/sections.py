"""The aggregator of sections, whose spans do not nest on a track."""

from kprof.analysis.aggregate.aggregator import (
    Aggregator,
    FileContext,
    FileEnd,
    Records,
)
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.pairing.sections import Sections
from kprof.tracefile import layout as fmt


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
