"""One pass over one process's file, into totals."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.devices import Kept
from kprof.analysis.aggregate.samples import Samples
from kprof.analysis.aggregate.totals import THREAD_BITS, ByThread, Totals
from kprof.analysis.intervals import Coverage
from kprof.analysis.memory.leak_candidates import LeakCandidate, piles_of
from kprof.analysis.memory.totals import Ledgers
from kprof.analysis.pairing.call_tree import ROOT
from kprof.analysis.pairing.nested import Instants, PairedSpans, fastest_pairer
from kprof.analysis.pairing.sections import Sections
from kprof.analysis.sums import KeyedSums, exact_sums, grown
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import PARENT, Batch, Column
from kprof.tracefile.read.decode import labels_after
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process, span_costs

# What can go wrong with a pair: the keys of `Totals.faults`.
STRAY_POP = "stray-pop"
FORCED = "closed-by-parent"
NEVER_POPPED = "never-popped"
UNFINISHED = "unfinished"

_IS_BLOCK = np.isin(np.arange(256), (fmt.ALLOCATE, fmt.DEALLOCATE, fmt.RENAME))


class ProcessResult(NamedTuple):
    """What a pass found of a process as a whole. Times are the trace's."""

    process: Process
    end_ns: int
    covered_ns: int
    paused_ns: int
    blind_ns: int  # after its file could take no more
    interrupted: bool  # its file ends inside a span that had to end
    by_thread: ByThread
    piles: list[LeakCandidate]
    native_blocks: int  # those that NumPy and numba allocated
    notes: dict[str, str]
    damage: str | None


class Ending(NamedTuple):
    """How a process ended. Times are its file's."""

    end_ns: int
    seen_ns: int  # up to when its file tells what it did
    interrupted: bool
    had_time_to_pop: bool


def ending_of(
    reader: Reader, still_open: Batch, last_ns: int, exit_ns: int | None, running: bool = False
) -> Ending:
    process, header, outlived = reader.process, reader.process.header, reader.outlived
    end_ns = header.start_ns if running and exit_ns is None else header.end_ns
    if header.ending == fmt.RUNNING and exit_ns is not None:
        end_ns = exit_ns - process.shift_ns
    end_ns = min(max(end_ns, last_ns, header.loss_ns, MAX_TIME_NS * outlived), process.until_ns)
    lost_the_end = bool(
        reader.damage or header.loss_causes & (fmt.LOSS_SIZE_LIMIT | fmt.LOSS_WRITE_FAILED)
    )
    return Ending(
        end_ns,
        last_ns if lost_the_end else end_ns,
        not outlived and bool((still_open.flags & fmt.BEGIN_PUSHED == 0).any()),
        header.ending == fmt.EXITED and not (lost_the_end or outlived),
    )


class FilePass:
    """Give it each of its reader's batches, then finish it."""

    def __init__(self, reader: Reader, totals: Totals, place: int) -> None:
        """`place` is the process's in its run. Where processes tie, the first has the word."""
        self.reader, self._totals, self._place = reader, totals, place
        header = reader.process.header
        self.pairer = fastest_pairer(totals.tree, fold=totals.recent is None)
        self.sections = Sections(totals.tree)
        self.coverage = Coverage(header.start_ns, bool(header.flags & fmt.FILE_PAUSED))
        self._by_thread = ByThread(KeyedSums(), KeyedSums())
        self.memory = Ledgers(reader.labels)
        self._samples = Samples(reader.labels, reader.process.is_worker)
        self._row_of_label = np.zeros(0, np.int64)
        self._node_of_path = np.zeros(1, np.int64)  # by label; ROOT for any that is no path
        self._labels_seen = 0
        self._kept: Kept = {}
        self._span_ns = np.array(span_costs(reader.process) or [0] * len(fmt.ORIGINS))

    def so_far(self, totals: Totals, now_ns: int | None) -> ProcessResult:
        """Finish a copy, into `totals`, as if the process ended at `now_ns`. This pass goes on."""
        other = copy.copy(self)
        other._totals, other._by_thread = totals, ByThread(*map(KeyedSums.copy, self._by_thread))
        other.coverage = copy.copy(self.coverage)
        return other.finish(now_ns, running=True)

    def finish(self, exit_ns: int | None, running: bool = False) -> ProcessResult:
        """`exit_ns` is when a launcher saw the process end, in the trace's time."""
        process, coverage = self.reader.process, self.coverage
        self._enter()
        end_ns, seen_ns, interrupted, had_time_to_pop = ending_of(
            self.reader, self.pairer.open, coverage.last_ns, exit_ns, running
        )
        coverage.finish(seen_ns)
        if len(self.pairer.open):
            pairer = copy.copy(self.pairer)  # ours keeps them, to say where the process ended
            spans = pairer.pair(pairer.ends_at(seen_ns), self._row_of_label).spans
            self._count(spans, had_time_to_pop, running)
        self._count(self.sections.abandon(seen_ns, self._row_of_label), False, running)
        tree = self._totals.tree
        self._totals.memory.add(self.memory, tree, self._place)
        self._totals.samples.add(self._samples, tree)
        return ProcessResult(
            process,
            end_ns + process.shift_ns,
            coverage.covered_ns,
            coverage.paused_ns,
            end_ns - seen_ns,
            interrupted,
            self._by_thread,
            list(piles_of(self.memory, tree)),
            self.memory.native_blocks,
            self.reader.notes,
            self.reader.damage,
        )

    def add(self, batch: Batch) -> None:
        self._enter()
        self._learn_labels()
        totals, kinds = self._totals, batch.kind
        nests = kinds <= fmt.END
        only_nesting = bool(nests.all())
        blocks = np.zeros(0, np.int64) if only_nesting else np.flatnonzero(_IS_BLOCK[kinds])
        if self._samples.wants(kinds):
            around = self._pair(batch[nests], kinds, Instants(batch.track, nests.cumsum() - nests))
            self._samples.add(batch, around)
            if len(blocks):
                self._add_blocks(batch[blocks], around[blocks])
        elif len(blocks):
            instants = Instants(batch.track[blocks], nests.cumsum()[blocks])
            self._add_blocks(batch[blocks], self._pair(batch[nests], kinds, instants))
        elif nests.any():
            self._pair(batch if only_nesting else batch[nests], kinds, None)
        self.coverage.add(kinds, batch.time)

        for tag in totals.declared.keys() & batch.fields.keys():
            totals.declare(tag, batch, self._row_of_label)
        totals.device.add_begins(batch, self._row_of_label, self.reader.labels, self._kept)
        if only_nesting:
            return
        marks = batch[kinds == fmt.MARK]
        totals.marks_ns += int(self._cost_of(marks).sum()) // 2
        for label, count in self._by_label(marks.label):
            totals.marks[label.name] += count
        self._fault(STRAY_POP, batch.label[kinds == fmt.STRAY_POP])
        if (switches := (kinds == fmt.SECTION_START) | (kinds == fmt.SECTION_STOP)).any():
            self._count(self.sections.add(batch[switches], self._row_of_label), False)
        if (kinds >= fmt.LOOP_END).any():
            self._add_loops(batch[kinds == fmt.LOOP_END], batch[kinds == fmt.LOOP_WORKER])
            self._add_device_times(batch[kinds == fmt.DEVICE_TIME])

    def _enter(self) -> None:
        if self._totals.recent:
            self._totals.recent.shift_ns = self.reader.process.shift_ns

    def _pair(self, nesting: Batch, kinds: Column, instants: Instants | None) -> Column:
        """Count spans, and clear the kinds of ends that have no begin. Return instants' nodes."""
        paths = nesting.fields.get(PARENT)
        launchers = None if paths is None else self._node_of_path.take(paths, mode="clip")
        spans, orphans, around = self.pairer.pair(nesting, self._row_of_label, launchers, instants)
        self.sections.note_compilations(spans)
        self._count(spans, had_time_to_pop=True)
        if len(orphans):
            kinds[np.flatnonzero(kinds <= fmt.END)[orphans]] = 0
        return around

    def _add_blocks(self, blocks: Batch, nodes: Column) -> None:
        if (paths := blocks.fields.get(PARENT)) is not None:  # workers act for their launcher
            nodes = np.where(nodes == ROOT, self._node_of_path.take(paths, mode="clip"), nodes)
        self.memory.add(blocks, nodes)
        made = (blocks.kind == fmt.ALLOCATE) & (nodes != ROOT)
        for node, size in exact_sums(nodes[made], blocks.field(fmt.FIELD_BYTES)[made]).items():
            self._totals.allocated[self._totals.tree.row_of[node]] += max(size, 0)

    def _add_loops(self, loops: Batch, workers: Batch) -> None:
        """A loop's row has its elapsed time, and for each thread that thread's busy time."""
        totals = self._totals
        if len(loops):
            spans = self.sections.finished(loops, self._row_of_label)
            totals.add(spans, None, np.full(len(loops), self._span_ns[-1]))
            totals.idle_ns.add(spans.row, loops.field(fmt.FIELD_IDLE).clip(0))
        if len(workers):
            threads = workers.field(fmt.FIELD_THREAD) & 0xFFFFFFFF
            keys = self._row_of_label[workers.label] << THREAD_BITS | threads
            self._by_thread.rows.add(keys, workers.field(fmt.FIELD_BUSY).clip(0))

    def _add_device_times(self, batch: Batch) -> None:
        if len(batch):
            tags = (fmt.FIELD_STARTED, fmt.FIELD_BUSY)
            start_ns, device_ns = (batch.field(tag).clip(0, batch.time) for tag in tags)
            rows = self._row_of_label[batch.label]
            self._totals.device.add_times(rows, batch.field(fmt.FIELD_BUSY).clip(0))
            if self._totals.recent:
                self._totals.recent.add_device_times(rows, start_ns, device_ns)

    def _cost_of(self, records: Batch) -> Column:
        return self._span_ns.take(records.flags >> 2 & 3)

    def _count(self, spans: PairedSpans, had_time_to_pop: bool, running: bool = False) -> None:
        if not len(spans.row):
            return
        self._totals.add(spans, self._by_thread, self._cost_of(spans.begin))
        if spans.end_flags.any() and not running:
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
        return zip(map(self.reader.labels.__getitem__, ids.tolist()), counts.tolist(), strict=True)

    def _learn_labels(self) -> None:
        labels = self.reader.labels
        new = labels_after(labels, self._labels_seen)
        self._labels_seen = len(labels)
        tree = self._totals.tree
        for label_id, label in new:
            self._row_of_label = grown(self._row_of_label, label_id + 1)
            if label.category == fmt.FRAME and tree.rows:
                continue  # there are many, and none is a row
            self._row_of_label[label_id] = tree.row(label, self._place)
            if label.category == fmt.PATH and label.line in labels:
                self._node_of_path = nodes = grown(self._node_of_path, label_id + 2, ROOT)
                above = int(nodes.take(label.dev_id, mode="clip"))
                nodes[label_id] = tree.node(above, tree.row(labels[label.line], self._place))
