"""The last minute of a run, in tenths of a second, by the times that its events carry."""

import copy
from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import KeyedSums, distinct
from kprof.tracefile.read.batch import Column

TICK_NS = 10**8
TICKS = 600
_ROW_BITS = 26  # a key is tick << _ROW_BITS | row


class Window(NamedTuple):
    """Amounts by row and by tick. The last tick is the one that holds the present."""

    row: Column
    age: Column  # in ticks
    amount: Column

    def sums(self, ticks: int) -> dict[int, int]:
        """Return each row's amount over the latest ticks."""
        tally, chosen = KeyedSums(), self.age < ticks
        tally.add(self.row[chosen], self.amount[chosen])
        return tally.as_dict()

    def series(self, row: int, cells: int, ticks_each: int) -> list[int]:
        """Return one row's amounts, oldest first."""
        chosen = (self.row == row) & (self.age < cells * ticks_each)
        sums = np.bincount(self.age[chosen] // ticks_each, self.amount[chosen], cells)
        return [round(amount) for amount in sums[::-1].tolist()]


class Recent:
    def __init__(self) -> None:
        #: Added to the times given: that of the process being read.
        self.shift_ns = 0
        self._tallies = {name: KeyedSums() for name in ("calls", "busy", "device", "events")}
        self._latest = -TICKS

    def copy(self) -> "Recent":
        other = copy.copy(self)
        other._tallies = {name: tally.copy() for name, tally in self._tallies.items()}
        return other

    def add_events(self, times: Column) -> None:
        if len(times):
            self._add("events", np.zeros_like(times), (times + self.shift_ns) // TICK_NS, 1)

    def add_spans(
        self, rows: Column, start_ns: Column, end_ns: Column, busy_ns: Column, is_call: Column
    ) -> None:
        self._add("calls", rows, (end_ns + self.shift_ns) // TICK_NS, is_call.astype(np.int64))
        self._spread("busy", rows, start_ns, end_ns, busy_ns)

    def add_device_times(self, rows: Column, start_ns: Column, device_ns: Column) -> None:
        self._spread("device", rows, start_ns, start_ns + device_ns, device_ns)

    def window(self, name: str, now_ns: int) -> Window:
        keys, amounts = self._tallies[name].result()
        age = now_ns // TICK_NS - (keys >> _ROW_BITS)
        return Window(keys & (1 << _ROW_BITS) - 1, age.clip(0), amounts)

    def _spread(self, name: str, rows: Column, start: Column, end: Column, amounts: Column) -> None:
        """Share out each amount among the ticks that its span covers."""
        start, end = start + self.shift_ns, end + self.shift_ns
        first, last = start // TICK_NS, end // TICK_NS
        # Each of these takes up to TICKS entries, so leave out those that would show nothing.
        long = (first != last) & (amounts != 0) & (last >= last.max() - TICKS)
        self._add(name, rows, last, amounts * ~long)
        if long.any():
            counts = (last - first + 1)[long].clip(1, TICKS)
            span = np.repeat(np.flatnonzero(long), counts)
            tick = last[span] - (np.arange(len(span)) - np.repeat(counts.cumsum() - counts, counts))
            inside = np.minimum(end[span], (tick + 1) * TICK_NS)
            inside -= np.maximum(start[span], tick * TICK_NS)
            parts = amounts[span] * (inside / (end - start)[span])
            self._add(name, rows[span], tick, np.rint(parts).astype(np.int64))

    def _add(self, name: str, rows: Column, ticks: Column, amounts: Column | int) -> None:
        low, high = int(ticks.min()), int(ticks.max())
        if high > self._latest:
            self._latest = high
            for tally in self._tallies.values():
                tally.drop_below(high - TICKS << _ROW_BITS)
        low = max(low, self._latest - TICKS)  # older ones share a tick that no window shows
        spread = max(high - low, 0) + 1
        pairs, index = distinct(rows * spread + (ticks - low).clip(0))
        sums = np.zeros(len(pairs), np.int64)
        np.add.at(sums, index, amounts)
        self._tallies[name].add(pairs % spread + low << _ROW_BITS | pairs // spread, sums)
