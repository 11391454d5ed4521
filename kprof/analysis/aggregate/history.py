"""The aggregator of each row's history and slowest calls, which stand in for a folded timeline.

A history has the number and the time of a row's calls in each interval of the run. The intervals'
length is a power of two nanoseconds, which doubles whenever the run outgrows HISTORY_INTERVALS.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, FileEnd, Records
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import History, Row, SlowCall
from kprof.analysis.sums import KeyedSums, padded_to
from kprof.tracefile import fold_layout as fold
from kprof.tracefile.read.batch import IntArray

_INTERVAL_BITS = (fold.HISTORY_INTERVALS - 1).bit_length()


class _Intervals:
    """Calls and their time, by row and by interval. Times count from the start of the first."""

    def __init__(self) -> None:
        self.shift = fold.MIN_HISTORY_SHIFT  # an interval is 2**shift nanoseconds long
        self.length_ns = 0  # the latest time that the intervals must cover
        # The key of both is `row << _INTERVAL_BITS | interval`.
        self._calls, self._total_ns = KeyedSums(), KeyedSums()

    def add(self, rows: IntArray, times: IntArray, calls: IntArray | int, ns: IntArray) -> None:
        """Add calls that ended at `times`, and took `ns`."""
        self.extend_to(int(times.max(initial=0)))
        keys = rows << _INTERVAL_BITS | times.clip(0) >> self.shift
        self._calls.add(keys, calls)
        self._total_ns.add(keys, ns)

    def extend_to(self, time_ns: int) -> None:
        """Cover the time up to `time_ns`, with longer intervals if necessary."""
        self.length_ns = max(self.length_ns, time_ns)
        shift = fold.history_shift(self.length_ns)
        if shift > self.shift:
            entries = self.entries()
            self.shift, self._calls, self._total_ns = shift, KeyedSums(), KeyedSums()
            self.add(*entries)

    def entries(self) -> tuple[IntArray, IntArray, IntArray, IntArray]:
        """Return the row, the interval's start, the calls and the time of each entry."""
        (keys, calls), (_, total_ns) = self._calls.result(), self._total_ns.result()
        starts = (keys & fold.HISTORY_INTERVALS - 1) << self.shift
        return keys >> _INTERVAL_BITS, starts, calls, total_ns


class _SlowestCalls:
    """The few slowest calls of each row. Of equally slow ones, the earliest are kept."""

    def __init__(self) -> None:
        #: The rows, durations, start times and pids of the calls, by row and then slowest first.
        self.columns = np.zeros((4, 0), np.int64)
        self._to_beat_ns = np.zeros(0, np.int64)  # by row; a faster call cannot be among them

    def add(self, rows: IntArray, ns: IntArray, starts: IntArray, pids: IntArray | int) -> None:
        self._to_beat_ns = padded_to(self._to_beat_ns, int(rows.max(initial=0)) + 1)
        may_enter = np.flatnonzero(ns >= self._to_beat_ns[rows])
        if not len(may_enter):
            return
        new = [column[may_enter] for column in np.broadcast_arrays(rows, ns, starts, pids)]
        calls = np.concatenate([self.columns, new], axis=1)
        calls = calls[:, np.lexsort((calls[3], calls[2], -calls[1], calls[0]))]
        rank_in_row = np.arange(calls.shape[1]) - calls[0].searchsorted(calls[0])
        self.columns = calls[:, rank_in_row < fold.SLOWEST_CALLS]
        last = calls[:, rank_in_row == fold.SLOWEST_CALLS - 1]
        self._to_beat_ns[last[0]] = last[1]


class FileHistory:
    """The history and the slowest calls of one file, which began at `start_ns` on its clock."""

    def __init__(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self.intervals, self.slowest = _Intervals(), _SlowestCalls()

    def add_calls(self, rows: IntArray, starts: IntArray, ends: IntArray, ns: IntArray) -> None:
        """Add finished calls, given their rows, their begin and end times, and their totals."""
        self.intervals.add(rows, ends - self._start_ns, 1, ns)
        self.slowest.add(rows, ns, starts - self._start_ns, 0)


def history_of(file: FileContext) -> FileHistory:
    """Return the history of the file that is being read."""
    return file.state(FileHistory, file.reader.process.header.start_ns)


class HistoryAggregator(Aggregator):
    """Puts the files' histories on the run's clock. `SpanAggregator` adds the calls to those."""

    kinds = frozenset()

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._intervals, self._slowest = _Intervals(), _SlowestCalls()

    @property
    def interval_ns(self) -> int:
        return 1 << self._intervals.shift

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        history = history_of(file)
        sums, slowest = folded.checkpoint[fold.HISTORY], folded.checkpoint[fold.SLOW_CALL]
        sums = sums.where(sums["shift"] < 63 - _INTERVAL_BITS)  # or the times would overflow
        times = sums["interval"] << sums["shift"]
        history.intervals.add(folded.rows[sums["node"]], times, sums["calls"], sums["total_ns"])
        starts = slowest["start_ns"] - file.reader.process.header.start_ns
        history.slowest.add(folded.rows[slowest["node"]], slowest["total_ns"], starts, 0)

    def add(self, records: Records, file: FileContext) -> None:
        """Do nothing: it reads no kind of record."""

    def finish(self, end: FileEnd, file: FileContext) -> None:
        if file.history_from_ns is None:
            return
        process, history = file.reader.process, history_of(file)
        offset_ns = process.start_ns - file.history_from_ns
        length_ns = end.time_ns - process.header.start_ns
        rows, starts, calls, total_ns = history.intervals.entries()
        # A process that began later has intervals that are offset from the run's. Each of them
        # counts for the run's interval in which its middle lies.
        middles = (starts + (1 << history.intervals.shift - 1)).clip(max=max(length_ns, 0))
        self._intervals.extend_to(offset_ns + length_ns)
        self._intervals.add(rows, offset_ns + middles, calls, total_ns)
        rows, durations_ns, starts, _ = history.slowest.columns
        self._slowest.add(rows, durations_ns, offset_ns + starts, process.header.pid)

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        other_rows, *amounts = other._intervals.entries()
        self._intervals.extend_to(other._intervals.length_ns)
        self._intervals.add(rows[other_rows], *amounts)
        other_rows, *columns = other._slowest.columns
        self._slowest.add(rows[other_rows], *columns)

    def add_to_rows(self, rows: Mapping[int, Row]) -> None:
        """Write each row's `history` and `slowest_calls`. The rows are given by number."""
        shift = self._intervals.shift
        count = (self._intervals.length_ns >> shift) + 1
        histories = {number: History(calls=[0] * count, total_ns=[0] * count) for number in rows}
        slowest: dict[int, list[SlowCall]] = {number: [] for number in rows}
        for number, start_ns, calls, total_ns in np.stack(self._intervals.entries(), 1).tolist():
            if history := histories.get(number):
                history["calls"][start_ns >> shift] = calls
                history["total_ns"][start_ns >> shift] = total_ns
        for number, duration_ns, start_ns, pid in self._slowest.columns.T.tolist():
            if number in slowest:
                slowest[number].append(
                    SlowCall(start_ns=start_ns, duration_ns=duration_ns, pid=pid)
                )
        for number, row in rows.items():
            row["history"], row["slowest_calls"] = histories[number], slowest[number]
