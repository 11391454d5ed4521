"""The pass over one trace file: it pairs the spans, and gives each batch to the aggregators."""

import copy
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.aggregator import ByThread, FileContext, FileEnd, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.memory import memory_of
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.intervals import Coverage, PauseClock
from kprof.analysis.memory.leak_candidates import LeakCandidate, find_leak_candidates
from kprof.analysis.memory.totals import ProcessMemory
from kprof.analysis.pairing.call_tree import ROOT
from kprof.analysis.pairing.nested import Instants, PairedSpans, fastest_pairer
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, has_kind
from kprof.tracefile.read.checkpoint import Checkpoint
from kprof.tracefile.read.folded import Folding
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process

_NO_NODES = np.zeros(0, np.int64)


class ProcessResult(NamedTuple):
    """What a pass found out about one process as a whole. Times are on the trace's clock."""

    process: Process
    end_ns: int
    covered_ns: int  # the time inside at least one span
    section_only_ns: int  # the part of that in which only sections were open
    paused_ns: int
    unrecorded_ns: int  # the time after its file stopped taking records, or after damage to it
    interrupted: bool  # its file ends inside a span that would have ended had the process lived
    by_thread: ByThread
    leak_candidates: list[LeakCandidate]
    array_allocations: int  # the number of blocks that NumPy and numba allocated
    metadata: dict[str, str]  # the metadata in its META records
    damage: str | None  # what is wrong with its file, worded to follow the file's name
    worked_after_recording: bool  # so its resource usage includes work that is not in the trace
    folding: Folding | None  # what its file lacks of its timeline, if it is folded
    folded_after_recording_ns: int  # how far its totals go past the end of the recording


class Ending(NamedTuple):
    """How a process ended. Times are on its file's clock."""

    end_ns: int
    recorded_until_ns: int  # its file says all that it did up to this time
    open_until_ns: IntArray  # for each span with no end, the last time at which it is known open
    interrupted: bool  # as in `ProcessResult`
    had_time_to_pop: bool  # it exited normally, so it should have popped every pushed region


def find_ending(
    reader: Reader, still_open: Batch, last_ns: int, exit_ns: int | None, running: bool = False
) -> Ending:
    """Work out when and how the process of a file that has been read ended.

    `still_open` has the begins of the spans with no end, and `last_ns` is the time of the last
    record other than a stack sample. `exit_ns` is as `run.exit_times` gives it, on the
    trace's clock. For a snapshot of a file that is still `running`, it is the present time instead.
    """
    process, header = reader.process, reader.process.header
    end_ns = header.start_ns if running and exit_ns is None else header.end_ns
    if header.ending == fmt.RUNNING and exit_ns is not None:
        end_ns = exit_ns - process.shift_ns
    is_cut = reader.outlived_recording or (process.running and process.until_ns < MAX_TIME_NS)
    if is_cut:  # it ran on past the time up to which its file is read
        end_ns = process.until_ns
    # A process that was killed ran at least until its last sample, and its last heartbeat. Pools
    # kill idle workers, though, and a worker's waiting must not lengthen the run.
    if header.ending == fmt.RUNNING and (len(still_open) or not process.is_worker):
        end_ns = max(end_ns, reader.last_sample_ns or 0)
        if exit_ns is None and not running:
            end_ns = max(end_ns, header.heartbeat_ns or 0)
    late_ns = reader.last_ns_after_loss
    end_ns = min(max(end_ns, last_ns, header.loss_ns, 0, *late_ns.values()), process.until_ns)

    recorded_until_ns = last_ns if reader.damage else end_ns
    if header.lost_from_ns is not None:
        recorded_until_ns = min(recorded_until_ns, header.lost_from_ns)
    open_until_ns = np.array(
        [late_ns.get(track, 0) for track in still_open.track.tolist()], np.int64
    )
    lost_the_end = bool(reader.damage) or header.lost_from_ns is not None
    # A `with` block or a decorated call always ends its span, unless the process dies inside it.
    in_scoped_span = bool((still_open.flags & fmt.BEGIN_PUSHED == 0).any())
    return Ending(
        end_ns=end_ns,
        recorded_until_ns=recorded_until_ns,
        open_until_ns=open_until_ns.clip(recorded_until_ns),
        interrupted=in_scoped_span and not is_cut,
        had_time_to_pop=header.ending == fmt.EXITED and not (lost_the_end or is_cut),
    )


def until_loss(times: IntArray, reader: Reader) -> IntArray:
    """Limit times to when the file began to drop events. All later time counts as unrecorded."""
    lost_from_ns = reader.process.header.lost_from_ns
    return times if lost_from_ns is None else times.clip(max=lost_from_ns)


def new_coverage(process: Process) -> Coverage:
    """Return a `Coverage` for a process. Give it times that its `PauseClock` shows."""
    start_ns = PauseClock(process.pauses).reading_at(process.header.start_ns)
    return Coverage(start_ns, bool(process.header.flags & fmt.FILE_PAUSED))


def finish_coverage(
    coverage: Coverage,
    reader: Reader,
    still_open: Batch,
    exit_ns: int | None,
    running: bool = False,
) -> Ending:
    """Call `find_ending`, and account for all of the process's time up to the end that it finds."""
    clock, start_ns = PauseClock(reader.process.pauses), reader.process.header.start_ns
    last_ns = max(int(clock.file_time(np.array([coverage.last_ns]))[0]), start_ns)
    ending = find_ending(reader, still_open, last_ns, exit_ns, running)
    coverage.finish(clock.reading_at(ending.recorded_until_ns))
    until_ns = max(ending.recorded_until_ns, start_ns)
    coverage.paused_ns += int(clock.paused_ns(np.array([start_ns]), np.array([until_ns]))[0])
    return ending


class FilePass:
    """Adds one trace file to `totals`. Call `add` with each of the reader's batches, then `finish`.

    `process_index` is the position of the file's process in its run. With `history_from_ns`, which
    is the run's start, the pass also keeps each row's history and slowest calls. That is slower.
    With `keeps_stacks`, it keeps the time of each whole sampled stack.
    """

    def __init__(
        self,
        reader: Reader,
        totals: Totals,
        process_index: int,
        history_from_ns: int | None = None,
        keeps_stacks: bool = False,
    ) -> None:
        self.reader = reader
        self._file = FileContext(reader, totals, process_index, history_from_ns, keeps_stacks)
        needs_times = totals.recent is not None or history_from_ns is not None  # of each span
        self.pairer = fastest_pairer(totals.tree, aggregate=not needs_times)
        self.coverage = new_coverage(reader.process)
        if reader.from_totals and reader.checkpoint:
            self._restore(reader.checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Add a folded file's totals, and continue from the state in which they leave it."""
        file, clock = self._file, PauseClock(self.reader.process.pauses)
        file.labels.update()
        folded = FoldedTotals(checkpoint, self.reader.labels, file.labels, file.totals.tree)
        folded.restore_open_spans(self.pairer, clock)
        state = checkpoint.process
        self.coverage.restore(state | {"last_ns": clock.reading_at(state["last_ns"])})
        for aggregator in file.totals.aggregators:
            aggregator.restore(folded, file)

    @property
    def open_spans(self) -> Batch:
        """The begins of the spans that are still open, outermost first."""
        begins = self.pairer.open
        times = PauseClock(self.reader.process.pauses).file_time(begins.time)
        return Batch(begins.head, times, begins.context, begins.fields)

    @property
    def memory(self) -> ProcessMemory:
        """The ledgers of the process's memory spaces."""
        return memory_of(self._file)

    def add(self, batch: Batch) -> None:
        """Add the file's next batch of records."""
        file = self._file
        self._set_clock_shift()
        file.labels.update()
        kinds = batch.kind
        nests = has_kind(kinds, fmt.NESTING_KINDS)
        present = _kinds_present(kinds, nests)
        active = [each for each in file.totals.aggregators if each.wants(present, file)]
        need_nodes = {kind for each in active if each.needs_nodes for kind in each.kinds}

        clock = PauseClock(self.reader.process.pauses)  # a followed file may have new pauses
        spans, orphans, nodes = self._pair(batch, nests, present, need_nodes, clock)
        if len(orphans):
            kinds[np.flatnonzero(nests)[orphans]] = 0  # an end with no begin closes nothing
        self.coverage.add(kinds, clock.reading(until_loss(batch.time, self.reader)))
        records = Records(batch, present, spans, nodes)
        for aggregator in active:
            aggregator.add(records, file)

    def finish(self, exit_ns: int | None, running: bool = False) -> ProcessResult:
        """End the spans that are still open, and add the rest of the file's results to the totals.

        `exit_ns` and `running` are as for `find_ending`.
        """
        file, coverage = self._file, self.coverage
        self._set_clock_shift()
        ending = finish_coverage(coverage, self.reader, self.pairer.open, exit_ns, running)
        abandoned = None
        if len(self.pairer.open):
            # Use a copy: the viewer shows this pairer's open spans, to say where the process is.
            pairer = copy.copy(self.pairer)
            clock = PauseClock(self.reader.process.pauses)
            ends = pairer.ends_at(clock.reading(ending.open_until_ns))
            abandoned = _with_file_times(pairer.pair(ends, file.labels.rows).spans, clock)
        running = running or self.reader.process.running
        end = FileEnd(ending.recorded_until_ns, abandoned, ending.had_time_to_pop, running)
        for aggregator in file.totals.aggregators:
            aggregator.finish(end, file)
        return ProcessResult(
            self.reader.process,
            ending.end_ns + self.reader.process.shift_ns,
            coverage.covered_ns,
            coverage.section_only_ns,
            coverage.paused_ns,
            ending.end_ns - ending.recorded_until_ns,
            ending.interrupted,
            file.by_thread,
            list(find_leak_candidates(self.memory, file.totals.tree)),
            self.memory.array_allocations,
            self.reader.metadata,
            self.reader.damage,
            self.reader.worked_after_recording,
            self.reader.folded,
            self.reader.folded_after_recording_ns,
        )

    def result_so_far(self, totals: Totals, now_ns: int | None) -> ProcessResult:
        """Finish a copy of this pass, as if the process ended at `now_ns`. This one can continue.

        `totals` must be a copy of the totals that this pass adds to.
        """
        other = copy.copy(self)
        other.coverage = copy.copy(self.coverage)
        other._file = copy.copy(self._file)
        other._file.totals = totals
        other._file.by_thread = self._file.by_thread.copy()
        return other.finish(now_ns, running=True)

    def _set_clock_shift(self) -> None:
        """Tell the recent history, which all files share, how to convert this file's times."""
        if self._file.totals.recent is not None:
            self._file.totals.recent.shift_ns = self.reader.process.shift_ns

    def _pair(
        self,
        batch: Batch,
        nests: IntArray,
        present: frozenset[int],
        need_nodes: set[int],
        clock: PauseClock,
    ) -> tuple[PairedSpans | None, IntArray, IntArray]:
        """Pair the begins and ends, selected by `nests`, of a batch that has the kinds `present`.

        Return the spans that end, the indexes among the begins and ends of the ends that have no
        begin, and `Records.nodes` for the kinds in `need_nodes`.
        """
        if not need_nodes and present.isdisjoint(fmt.NESTING_KINDS):
            return None, _NO_NODES, _NO_NODES
        instants = None
        if need_nodes:
            located = np.flatnonzero(has_kind(batch.kind, need_nodes))
            instants = Instants(batch.track[located], nests.cumsum()[located] - nests[located])
        labels = self._file.labels
        nesting = batch if present == fmt.NESTING_KINDS else batch[nests]
        nesting = Batch(nesting.head, clock.reading(nesting.time), nesting.context, nesting.fields)
        paths = nesting.fields.get(PARENT)
        launching_nodes = None if paths is None else labels.nodes_of_paths(paths)
        paired = self.pairer.pair(nesting, labels.rows, launching_nodes, instants)
        nodes = _NO_NODES
        if need_nodes:
            nodes = np.full(len(batch), ROOT)
            nodes[located] = paired.enclosing_nodes
        return _with_file_times(paired.spans, clock), paired.orphans, nodes


def _with_file_times(spans: PairedSpans, clock: PauseClock) -> PairedSpans:
    """Convert the begin and end times of spans that were paired on `clock`. Durations stay."""
    if not clock:
        return spans
    begin = spans.begin
    begin = Batch(begin.head, clock.file_time(begin.time), begin.context, begin.fields)
    return spans._replace(begin=begin, end_ns=clock.file_time(spans.end_ns))


def _kinds_present(kinds: IntArray, nests: IntArray) -> frozenset[int]:
    """Return `Records.kinds` for a batch, given the mask of its begins and ends."""
    if nests.all():  # the usual case, which needs no counting
        return fmt.NESTING_KINDS
    others = frozenset(np.flatnonzero(np.bincount(kinds[~nests])).tolist())
    return others | fmt.NESTING_KINDS if nests.any() else others
