"""The last minute of a run, for the live viewer: amounts by row and by tick.

A tick is a tenth of a second on the trace's clock. An amount is put in the tick in which it
happened, not the one in which it was read.
"""

import copy
from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import KeyedSums, distinct_with_index
from kprof.tracefile.read.batch import IntArray

TICK_NS = 10**8
TICKS = 600
_ROW_BITS = 26  # a key is tick << _ROW_BITS | row


class RecentSeries(NamedTuple):
    """One series of amounts, as columns with an entry for each row and tick."""

    row: IntArray
    age: IntArray  # in ticks before the one that holds the present
    amount: IntArray

    def sums(self, ticks: int) -> dict[int, int]:
        """Return each row's amount over the latest `ticks` ticks."""
        sums, in_range = KeyedSums(), self.age < ticks
        sums.add(self.row[in_range], self.amount[in_range])
        return sums.as_dict()

    def series(self, row: int, cells: int, ticks_each: int) -> list[int]:
        """Return one row's amounts in `cells` intervals of `ticks_each` ticks, oldest first."""
        in_range = (self.row == row) & (self.age < cells * ticks_each)
        sums = np.bincount(self.age[in_range] // ticks_each, self.amount[in_range], cells)
        return [round(amount) for amount in sums[::-1].tolist()]


class RecentHistory:
    """The series "calls", "busy" (ns in spans), "device" (ns on a device) and "events".

    Only the latest TICKS ticks are kept. Events have no row, so they are all put in row 0.
    """

    def __init__(self) -> None:
        #: Converts the times of the file that is being read to the trace's clock.
        self.shift_ns = 0
        self._series = {name: KeyedSums() for name in ("calls", "busy", "device", "events")}
        self._latest_tick = -TICKS

    def copy(self) -> "RecentHistory":
        other = copy.copy(self)
        other._series = {name: sums.copy() for name, sums in self._series.items()}
        return other

    def add_events(self, times: IntArray) -> None:
        if len(times):
            self._add("events", np.zeros_like(times), (times + self.shift_ns) // TICK_NS, 1)

    def add_spans(
        self,
        rows: IntArray,
        start_ns: IntArray,
        end_ns: IntArray,
        busy_ns: IntArray,
        is_call: IntArray,
    ) -> None:
        """Count each call in the tick in which it ended, and spread its time over its ticks."""
        self._add("calls", rows, (end_ns + self.shift_ns) // TICK_NS, is_call.astype(np.int64))
        self._spread("busy", rows, start_ns, end_ns, busy_ns)

    def add_device_times(self, rows: IntArray, start_ns: IntArray, device_ns: IntArray) -> None:
        self._spread("device", rows, start_ns, start_ns + device_ns, device_ns)

    def add_evenly(
        self, name: str, rows: IntArray, amounts: IntArray, start_ns: int, end_ns: int
    ) -> None:
        """Spread amounts of the series `name` over an interval, which is in trace time."""
        end = np.full(len(rows), end_ns - self.shift_ns)
        self._spread(name, rows, end - max(end_ns - start_ns, 0), end, amounts)

    def window(self, name: str, now_ns: int) -> RecentSeries:
        """Return the series called `name`, with ages counted back from `now_ns`."""
        keys, amounts = self._series[name].result()
        age = now_ns // TICK_NS - (keys >> _ROW_BITS)
        return RecentSeries(keys & (1 << _ROW_BITS) - 1, age.clip(0), amounts)

    def _spread(
        self, name: str, rows: IntArray, start: IntArray, end: IntArray, amounts: IntArray
    ) -> None:
        """Divide each amount among the ticks that its span covers, in proportion to the overlap."""
        start, end = start + self.shift_ns, end + self.shift_ns
        first, last = start // TICK_NS, end // TICK_NS
        # A divided span takes up to TICKS entries, so do not divide those that would not be shown.
        is_long = (first != last) & (amounts != 0) & (last >= last.max() - TICKS)
        self._add(name, rows, last, amounts * ~is_long)
        if is_long.any():
            counts = (last - first + 1)[is_long].clip(1, TICKS)
            span = np.repeat(np.flatnonzero(is_long), counts)
            # Each span is repeated once for each of its ticks, counting back from its last.
            tick = last[span] - (np.arange(len(span)) - np.repeat(counts.cumsum() - counts, counts))
            # Round the running totals, and not the shares, so that a small count is not lost.
            edges = (np.stack([tick, tick + 1]) * TICK_NS).clip(start[span], end[span])
            before, after = np.rint(amounts[span] * ((edges - start[span]) / (end - start)[span]))
            self._add(name, rows[span], tick, (after - before).astype(np.int64))

    def _add(self, name: str, rows: IntArray, ticks: IntArray, amounts: IntArray | int) -> None:
        """Add amounts to the series called `name`, and drop the ticks that are now too old."""
        first_tick, last_tick = int(ticks.min()), int(ticks.max())
        if last_tick > self._latest_tick:
            self._latest_tick = last_tick
            for series in self._series.values():
                series.drop_below((last_tick - TICKS) << _ROW_BITS)
        # Older amounts are all put in one tick, which no window shows.
        first_tick = max(first_tick, self._latest_tick - TICKS)
        tick_count = max(last_tick - first_tick, 0) + 1
        # Sum by dense keys first, for which `distinct_with_index` needs no sort.
        pairs, index = distinct_with_index(rows * tick_count + (ticks - first_tick).clip(0))
        sums = np.zeros(len(pairs), np.int64)
        np.add.at(sums, index, amounts)
        pair_rows, pair_ticks = np.divmod(pairs, tick_count)
        self._series[name].add((pair_ticks + first_tick) << _ROW_BITS | pair_rows, sums)
