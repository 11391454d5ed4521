"""Sections and parallel loops as spans. An end carries its start time, so none needs pairing."""

import numpy as np

from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, CallTree
from kprof.analysis.pairing.nested import PairedSpans
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, Column, concatenate


class Sections:
    """The sections of one process."""

    def __init__(self, tree: CallTree) -> None:
        self._tree = tree
        none = np.zeros(0, np.int64)
        self.running = Batch(none, none, none, {})  # their starts
        # For each thread: when its compilations ended, and how long they took.
        self._compilations: dict[int, list[tuple[int, int]]] = {}

    def note_compilations(self, spans: PairedSpans) -> None:
        chosen = np.flatnonzero(self._tree.is_compile[spans.row])
        columns = (spans.begin[chosen].thread, spans.end_ns[chosen], spans.self_ns[chosen])
        for thread, end_ns, self_ns in zip(*(column.tolist() for column in columns), strict=True):
            self._compilations.setdefault(thread, []).append((end_ns, self_ns))

    def add(self, batch: Batch, row_of_label: Column) -> PairedSpans:
        """Take starts and stops, and return the stretches that they finish."""
        both = concatenate([self.running, batch])
        _, from_end = np.unique(both.field(fmt.FIELD_SECTION)[::-1], return_index=True)
        latest = both[len(both) - 1 - from_end]
        self.running = latest[latest.kind == fmt.SECTION_START]
        return self.finished(batch[batch.kind == fmt.SECTION_STOP], row_of_label)

    def finished(self, stops: Batch, row_of_label: Column) -> PairedSpans:
        started = stops.field(fmt.FIELD_STARTED)
        started = np.where(started < 0, stops.time, np.minimum(started, stops.time))
        begin = Batch(stops.head, started, stops.context, {})
        return self._spans(begin, stops.time, 0, row_of_label)

    def abandon(self, end_ns: int, row_of_label: Column) -> PairedSpans:
        ends = np.full(len(self.running), end_ns)
        return self._spans(self.running, ends, fmt.END_ABANDONED, row_of_label)

    def _spans(self, begin: Batch, end_ns: Column, flags: int, row_of_label: Column) -> PairedSpans:
        count = len(begin)
        row = row_of_label[begin.label]
        node = self._tree.nodes(np.full(count, OUTSIDE), row) if count else row
        compile_ns = np.zeros(count, np.int64)
        for thread, compilations in self._compilations.items():
            ended, took = np.array(sorted(compilations)).T
            running = np.append(0, took.cumsum())
            before, after = (running[ended.searchsorted(t, "right")] for t in (begin.time, end_ns))
            compile_ns += (after - before) * (begin.thread == thread)
        compile_ns = np.minimum(compile_ns, end_ns - begin.time)
        total_ns = end_ns - begin.time - compile_ns
        end_flags, is_repeat = np.full(count, flags, np.uint8), np.zeros(count, bool)
        return PairedSpans(
            begin,
            end_flags,
            end_ns,
            row,
            node,
            total_ns,
            total_ns,
            compile_ns,
            is_repeat,
            np.full(count, ROOT),
        )
