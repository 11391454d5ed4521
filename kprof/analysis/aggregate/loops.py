"""The aggregator of parallel loops, which splits each loop's elapsed time into its parts.

A launch is one LOOP_END record, followed on the same track by a LOOP_WORKER record for each worker
that ran. Its elapsed time is the sum of:

    work        the mean of its workers' times, where a worker that never ran counts as 0
    imbalance   how much longer the slowest worker's time is than that mean
    preempted   how much longer the launch took because workers lost their cores in the body
    launch      the rest, which is starting and joining the workers

A worker's time is its busy time, less the time for which it was preempted.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import THREAD_BITS, Aggregator, FileContext, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.aggregate.sections import without_pauses
from kprof.analysis.aggregate.spans import SpanAggregator, loop_overhead_ns
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.sections import Sections
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray, concatenate, empty_batch
from kprof.tracefile.read.checkpoint import make_records

# `slowest` is the longest busy time, and `slowest_work` the longest without preemption.
_SUMS = ("idle", "slowest", "slowest_work", "mean_work")
# Extra fields of a record that stands for the folded part of a launch. Its other fields are sums
# over those workers, and these two are the maxima.
_SLOWEST, _SLOWEST_WORK = -30, -31


class _LatestLaunches:
    """The records of the latest launch on each track, whose workers may continue in a new batch."""

    def __init__(self) -> None:
        self.records = empty_batch()


class LoopAggregator(Aggregator):
    """Adds up parallel loops.

    A loop's row has the elapsed time of its launches and the parts of that. In place of a time for
    each thread, it has the time for which each worker was busy.
    """

    kinds = frozenset({fmt.LOOP_END, fmt.LOOP_WORKER})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._sums = {name: KeyedSums() for name in _SUMS}  # by row

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        checkpoint = folded.checkpoint
        loops, workers = checkpoint[fold.LOOP], checkpoint.tallies(fmt.LOOP_WORKER)
        for name, sums in self._sums.items():
            sums.add(folded.rows[loops["node"]], loops[f"{name}_ns"])
        threads = workers["value"] & (1 << THREAD_BITS) - 1
        keys = folded.rows[workers["node"]] << THREAD_BITS | threads
        file.by_thread.rows.add(keys, workers["sum_low"].clip(0))

        launches = checkpoint[fold.OPEN_LAUNCH]
        labels = checkpoint.label_of[launches["node"]]
        latest = make_records(fmt.LOOP_END, 0, labels, np.zeros_like(labels))
        latest.context = launches["track"]
        latest.fields = {
            fmt.FIELD_IDLE: launches["idle_ns"],
            fmt.FIELD_BUSY: launches["busy_ns"],
            fmt.FIELD_PREEMPTED: launches["busy_ns"] - launches["work_ns"],
            _SLOWEST: launches["slowest_ns"],
            _SLOWEST_WORK: launches["slowest_work_ns"],
        }
        file.state(_LatestLaunches).records = self._add_launches(latest, file, sign=1)

    def add(self, records: Records, file: FileContext) -> None:
        if len(loops := records.select(fmt.LOOP_END)):
            spans = file.state(Sections, self.tree).finished(loops, file.labels.rows)
            spans = without_pauses(spans, file)
            file.totals[SpanAggregator].accumulate(spans, loop_overhead_ns(spans, file), None, file)
        if len(workers := records.select(fmt.LOOP_WORKER)):
            threads = workers.field(fmt.FIELD_THREAD) & (1 << THREAD_BITS) - 1
            keys = file.labels.rows[workers.label] << THREAD_BITS | threads
            file.by_thread.rows.add(keys, workers.field(fmt.FIELD_BUSY).clip(0))
        # The latest launches are counted again with the new records, so first subtract them.
        latest = file.state(_LatestLaunches)
        self._add_launches(latest.records, file, sign=-1)
        batch = concatenate([latest.records, records.select(*self.kinds)])
        latest.records = self._add_launches(batch, file, sign=1)

    def _add_launches(self, batch: Batch, file: FileContext, sign: int) -> Batch:
        """Add or subtract the launches in `batch`. Return the records of each track's last one."""
        if not len(batch):
            return batch
        batch = batch[np.argsort(batch.track, kind="stable")]
        is_new_track = np.append(True, batch.track[1:] != batch.track[:-1])
        is_first = is_new_track | (batch.kind == fmt.LOOP_END)
        firsts = np.flatnonzero(is_first)
        busy_ns = batch.field(fmt.FIELD_BUSY).clip(0)
        work_ns = (busy_ns - batch.field(fmt.FIELD_PREEMPTED).clip(0)).clip(0)
        idle_ns = batch.field(fmt.FIELD_IDLE).clip(0)[firsts]
        slowest_ns = np.maximum.reduceat(_field_or(batch, _SLOWEST, busy_ns), firsts)
        # The idle time tells the size of the team, which counts the workers that never ran.
        team_size = (idle_ns + np.add.reduceat(busy_ns, firsts)) // slowest_ns.clip(1)
        amounts = {
            "idle": idle_ns,
            "slowest": slowest_ns,
            "slowest_work": np.maximum.reduceat(_field_or(batch, _SLOWEST_WORK, work_ns), firsts),
            "mean_work": np.add.reduceat(work_ns, firsts) // team_size.clip(1),
        }
        rows = file.labels.rows[batch.label[firsts]]
        for name, amount in amounts.items():
            self._sums[name].add(rows, sign * amount)
        is_last_of_track = np.append(is_new_track[firsts[1:]], True)
        return batch[is_last_of_track[is_first.cumsum() - 1]]

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        for name, sums in self._sums.items():
            sums.merge(other._sums[name], rows)

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        sums = {name: self._sums[name].as_dict() for name in _SUMS}
        for number, idle_ns in sums["idle"].items():
            if (row := rows.get(number)) is None:
                continue
            # The total leaves out compilation in the body, and the busy times do not.
            slowest_ns = min(max(sums["slowest"][number], 0), row["total_ns"])
            slowest_work_ns = min(max(sums["slowest_work"][number], 0), slowest_ns)
            row["idle_ns"] = idle_ns
            row["launch_ns"] = row["total_ns"] - slowest_ns
            row["preempted_ns"] = slowest_ns - slowest_work_ns
            row["imbalance_ns"] = max(slowest_work_ns - max(sums["mean_work"][number], 0), 0)


def _field_or(batch: Batch, tag: int, defaults: IntArray) -> IntArray:
    """Return a field's column, with the values of `defaults` for the records that lack it."""
    column = batch.fields.get(tag)
    return defaults if column is None else np.where(column < 0, defaults, column)
