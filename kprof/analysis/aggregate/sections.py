"""The aggregator of sections, whose spans do not nest on a track."""

from kprof.analysis.aggregate.aggregator import (
    Aggregator,
    FileContext,
    FileEnd,
    Records,
)
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.intervals import PauseClock
from kprof.analysis.pairing.nested import PairedSpans
from kprof.analysis.pairing.sections import Sections
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt


def without_pauses(spans: PairedSpans, file: FileContext) -> PairedSpans:
    """Take the time of `kprof pause` out of the spans of sections or loops."""
    if not (pauses := file.reader.process.pauses):
        return spans
    paused_ns = PauseClock(pauses).paused_ns(spans.begin.time, spans.end_ns)
    total_ns = (spans.total_ns - paused_ns).clip(0)
    return spans._replace(total_ns=total_ns, self_ns=total_ns)


class SectionAggregator(Aggregator):
    """Turns the starts and stops of sections into spans, whose sums `SpanAggregator` keeps."""

    # It reads ends to learn of compilations, whose time is left out of sections and loops.
    kinds = frozenset({fmt.SECTION_START, fmt.SECTION_STOP, fmt.END})

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        sections = file.state(Sections, self.tree)
        compilations = folded.checkpoint[fold.COMPILATION]
        for thread, end_ns, self_ns in compilations.tuples("thread", "end_ns", "self_ns"):
            sections.add_compilation(thread, end_ns, self_ns)
        sections.running = folded.checkpoint.open_section_starts()

    def add(self, records: Records, file: FileContext) -> None:
        sections = file.state(Sections, self.tree)
        if records.spans is not None:
            sections.add_compilations(records.spans)
        if fmt.SECTION_START in records.kinds or fmt.SECTION_STOP in records.kinds:
            switches = records.select(fmt.SECTION_START, fmt.SECTION_STOP)
            spans = without_pauses(sections.add(switches, file.labels.rows), file)
            file.totals[SpanAggregator].add_spans(spans, file)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        sections = file.state(Sections, self.tree)
        if not len(sections.running):
            return
        spans = without_pauses(sections.abandon(end.time_ns, file.labels.rows), file)
        file.totals[SpanAggregator].add_spans(spans, file)
        if not (end.running or file.reader.process.was_detached):
            file.totals[SpanAggregator].add_faults(spans, file, had_time_to_pop=False)
