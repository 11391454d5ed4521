"""One pass over one process's file, into the run's totals."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.coverage import Coverage
from kprof.analysis.pairing import Pairer, Spans
from kprof.analysis.sections import Sections
from kprof.analysis.tally import grown
from kprof.analysis.totals import THREAD_BITS, Totals
from kprof.analysis.tree import ROOT
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import PARENT, Batch, Column
from kprof.tracefile.header import MAX_TIME_NS, typed
from kprof.tracefile.reader import Reader
from kprof.tracefile.run import Process
from kprof.tracefile.writer import Label

# What can go wrong with a pair: the keys of `Totals.faults`.
STRAY_POP = "stray-pop"
FORCED = "closed-by-parent"
NEVER_POPPED = "never-popped"
UNFINISHED = "unfinished"


class Life(NamedTuple):
    """What a pass found of a process as a whole. Times are the trace's."""

    process: Process
    end_ns: int
    covered_ns: int
    paused_ns: int
    blind_ns: int  # after its file could take no more
    interrupted: bool  # its file ends inside a span that had to end
    first_thread: int
    thread_limit: int
    notes: dict[str, str]
    damage: str | None


def span_costs(process: Process) -> list[int] | None:
    """Return what a span of each origin cost in this process, if that was measured."""
    measured = typed(process.header.meta, "span_ns", dict) or {}
    costs = [typed(measured, origin, int) for origin in fmt.ORIGINS]
    return None if None in costs else [min(max(cost, 0), 10**9) for cost in costs]


class ProcessPass:
    def __init__(self, process: Process, totals: Totals, first_thread: int) -> None:
        self._process, self._totals = process, totals
        self._first_thread = self._thread_limit = first_thread
        header = process.header
        self._reader = Reader(process)
        self._pairer, self._sections = Pairer(totals.tree), Sections(totals.tree)
        self._coverage = Coverage(header.start_ns, bool(header.flags & fmt.FILE_PAUSED))
        self._row_of_label = np.zeros(0, np.int64)
        self._node_of_path = np.zeros(1, np.int64)  # by label; ROOT for any that is no path
        self._labels_seen = 0
        self._span_ns = np.array(span_costs(process) or [0] * len(fmt.ORIGINS))

    def run(self, exit_ns: int | None, advance: Callable[[int], None] | None) -> Life:
        """Read the file. `exit_ns` is when a launcher saw the process end, in the trace's time."""
        for batch in self._reader.batches(advance=advance):
            self._add(batch)

        header, coverage = self._process.header, self._coverage
        end_ns = header.end_ns
        if header.ending == fmt.RUNNING and exit_ns is not None:
            end_ns = exit_ns - self._process.shift_ns
        outlived = self._reader.outlived
        end_ns = max(end_ns, coverage.last_ns, header.loss_ns, MAX_TIME_NS * outlived)
        end_ns = seen_ns = min(end_ns, self._process.until_ns)
        lost_the_end = bool(
            self._reader.damage
            or header.loss_causes & (fmt.LOSS_SIZE_LIMIT | fmt.LOSS_WRITE_FAILED)
        )
        if lost_the_end:
            seen_ns = coverage.last_ns
        coverage.finish(seen_ns)

        interrupted = not outlived and bool((self._pairer.open.flags & fmt.BEGIN_PUSHED == 0).any())
        if len(self._pairer.open):
            ends = self._pairer.ends_at(seen_ns)
            spans, _ = self._pairer.pair(ends, self._row_of_label)
            self._count(
                spans,
                had_time_to_pop=header.ending == fmt.EXITED and not (lost_the_end or outlived),
            )
        self._count(self._sections.abandon(seen_ns, self._row_of_label), had_time_to_pop=False)
        return Life(
            self._process,
            end_ns + self._process.shift_ns,
            coverage.covered_ns,
            coverage.paused_ns,
            end_ns - seen_ns,
            interrupted,
            self._first_thread,
            self._thread_limit,
            self._reader.notes,
            self._reader.damage,
        )

    def _add(self, batch: Batch) -> None:
        self._learn_labels()
        kinds = batch.kind
        nests = kinds <= fmt.END
        only_nesting = bool(nests.all())
        if nests.any():
            nesting = batch if only_nesting else batch[nests]
            paths = nesting.fields.get(PARENT)
            launchers = None if paths is None else self._node_of_path.take(paths, mode="clip")
            spans, orphans = self._pairer.pair(nesting, self._row_of_label, launchers)
            self._sections.note_compilations(spans)
            self._count(spans, had_time_to_pop=True)
            if len(orphans):
                kinds[np.flatnonzero(nests)[orphans]] = 0
        self._coverage.add(kinds, batch.time)

        for tag in self._totals.declared.keys() & batch.fields.keys():
            declaring = batch[(batch.fields[tag] >= 0) & (kinds == fmt.BEGIN)]
            self._totals.declare(tag, self._row_of_label[declaring.label], declaring.fields[tag])
        if only_nesting:
            return
        marks = batch[kinds == fmt.MARK]
        self._totals.marks_ns += int(self._cost_of(marks).sum()) // 2
        for label, count in self._by_label(marks.label):
            self._totals.marks[label.name] += count
        self._fault(STRAY_POP, batch.label[kinds == fmt.STRAY_POP])
        if (switches := (kinds == fmt.SECTION_START) | (kinds == fmt.SECTION_STOP)).any():
            self._count(self._sections.add(batch[switches], self._row_of_label), False)
        if (kinds >= fmt.LOOP_END).any():
            self._add_loops(batch[kinds == fmt.LOOP_END], batch[kinds == fmt.LOOP_WORKER])

    def _add_loops(self, loops: Batch, workers: Batch) -> None:
        """A loop's row has its elapsed time, and for each thread that thread's busy time."""
        totals = self._totals
        if len(loops):
            spans = self._sections.finished(loops, self._row_of_label)
            totals.add(spans, None, np.full(len(loops), self._span_ns[-1]))
            totals.idle_ns.add(spans.row, loops.field(fmt.FIELD_IDLE).clip(0))
        if len(workers):
            threads = self._numbered(workers.field(fmt.FIELD_THREAD) & 0xFFFFFFFF)
            keys = self._row_of_label[workers.label] << THREAD_BITS | threads
            totals.by_thread.add(keys, workers.field(fmt.FIELD_BUSY).clip(0))

    def _numbered(self, threads: Column) -> Column:
        """Return this process's threads as numbers that are unique in the run."""
        numbers = threads + self._first_thread
        self._thread_limit = max(self._thread_limit, int(numbers.max()) + 1)
        return numbers

    def _cost_of(self, records: Batch) -> Column:
        return self._span_ns.take(records.flags >> 2 & 3)

    def _count(self, spans: Spans, had_time_to_pop: bool) -> None:
        if not len(spans.row):
            return
        self._totals.add(spans, self._numbered(spans.begin.thread), self._cost_of(spans.begin))
        if spans.end_flags.any():
            labels = spans.begin.label
            abandoned = spans.end_flags & fmt.END_ABANDONED > 0
            forgotten = (spans.begin.flags & fmt.BEGIN_PUSHED > 0) & had_time_to_pop
            self._fault(FORCED, labels[spans.end_flags & fmt.END_FORCED > 0])
            self._fault(NEVER_POPPED, labels[abandoned & forgotten])
            self._fault(UNFINISHED, labels[abandoned & ~forgotten])

    def _fault(self, what: str, labels: Column) -> None:
        for label, count in self._by_label(labels):
            self._totals.faults[what, label] += count

    def _by_label(self, labels: Column) -> Iterator[tuple[Label, int]]:
        ids, counts = np.unique(labels, return_counts=True)
        return zip(map(self._reader.labels.__getitem__, ids.tolist()), counts.tolist(), strict=True)

    def _learn_labels(self) -> None:
        labels = self._reader.labels
        new = list(itertools.islice(reversed(labels.items()), len(labels) - self._labels_seen))
        self._labels_seen = len(labels)
        tree = self._totals.tree
        for label_id, label in reversed(new):
            self._row_of_label = grown(self._row_of_label, label_id + 1)
            self._row_of_label[label_id] = tree.row(label)
            if label.category == fmt.PATH and label.line in labels:
                self._node_of_path = nodes = grown(self._node_of_path, label_id + 2, ROOT)
                above = int(nodes.take(label.dev_id, mode="clip"))
                nodes[label_id] = tree.node(above, tree.row(labels[label.line]))
