"""Turning sections and parallel loops into spans.

The record that ends one carries its start time, so it does not have to be paired with a start.
"""

import numpy as np

from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, CallTree
from kprof.analysis.pairing.nested import PairedSpans
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray, concatenate, empty_batch, last_of_each


class Sections:
    """Makes the spans of one process's sections and loops, leaving compilation out of each."""

    def __init__(self, tree: CallTree) -> None:
        self._tree = tree
        #: The start records of the sections that are running.
        self.running = empty_batch()
        # For each thread: the end time and the self time of each of its compilations.
        self._compilations: dict[int, list[tuple[int, int]]] = {}

    def add_compilations(self, spans: PairedSpans) -> None:
        """Remember the compilations among some nested spans that have ended."""
        indexes = np.flatnonzero(self._tree.is_compile[spans.row])
        columns = (spans.begin[indexes].thread, spans.end_ns[indexes], spans.self_ns[indexes])
        for thread, end_ns, self_ns in zip(*(column.tolist() for column in columns), strict=True):
            self.add_compilation(thread, end_ns, self_ns)

    def add_compilation(self, thread: int, end_ns: int, self_ns: int) -> None:
        self._compilations.setdefault(thread, []).append((end_ns, self_ns))

    def add(self, batch: Batch, row_of_label: IntArray) -> PairedSpans:
        """Add the starts and stops of sections, and return a span for each stop."""
        switches = concatenate([self.running, batch])
        latest = switches[last_of_each(switches.field(fmt.FIELD_SECTION))]
        self.running = latest[latest.kind == fmt.SECTION_START]
        return self.finished(batch[batch.kind == fmt.SECTION_STOP], row_of_label)

    def finished(self, stops: Batch, row_of_label: IntArray) -> PairedSpans:
        """Return a span for each record in `stops`, from its FIELD_STARTED to its own time."""
        started = stops.field(fmt.FIELD_STARTED)
        started = np.where(started < 0, stops.time, np.minimum(started, stops.time))
        begin = Batch(stops.head, started, stops.context, {})
        return self._spans(begin, stops.time, 0, row_of_label)

    def abandon(self, end_ns: int, row_of_label: IntArray) -> PairedSpans:
        """Return an abandoned span, up to `end_ns`, for each section that is running."""
        ends = self.running.time.clip(end_ns)
        return self._spans(self.running, ends, fmt.END_ABANDONED, row_of_label)

    def _spans(
        self, begin: Batch, end_ns: IntArray, flags: int, row_of_label: IntArray
    ) -> PairedSpans:
        count = len(begin)
        row = row_of_label[begin.label]
        node = self._tree.nodes(np.full(count, OUTSIDE), row) if count else row
        compile_ns = np.zeros(count, np.int64)
        for thread, compilations in self._compilations.items():
            # A compilation is left out of the spans of its thread during which it ended.
            ended_ns, self_ns = np.array(sorted(compilations)).T
            cumulative_ns = np.append(0, self_ns.cumsum())
            before = cumulative_ns[ended_ns.searchsorted(begin.time, "right")]
            after = cumulative_ns[ended_ns.searchsorted(end_ns, "right")]
            compile_ns += (after - before) * (begin.thread == thread)
        compile_ns = np.minimum(compile_ns, end_ns - begin.time)
        total_ns = end_ns - begin.time - compile_ns
        return PairedSpans(
            begin=begin,
            end_flags=np.full(count, flags, np.uint8),
            end_ns=end_ns,
            row=row,
            node=node,
            total_ns=total_ns,
            self_ns=total_ns,
            compile_ns=compile_ns,
            is_self_call=np.zeros(count, bool),
            launching_node=np.full(count, ROOT),
        )
