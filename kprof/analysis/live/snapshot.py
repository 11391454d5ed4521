"""All that a viewer shows of one moment. Nothing in it changes as the run goes on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.rolling import TICK_NS, Recent, Window
from kprof.analysis.live.threads import Activity, Tail, latest_entries
from kprof.analysis.memory.ledger import History
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Row, SummaryData, mean_ns
from kprof.analysis.sums import KeyedSums, durations_of
from kprof.tracefile.read.batch import Column
from kprof.tracefile.read.events import Entry
from kprof.tracefile.read.run import Run

_SECOND = 10  # ticks


class Rate(NamedTuple):
    calls: float  # a second
    busy: float  # the share of the time, added up over threads


@dataclass(frozen=True)
class Snapshot:
    run: Run
    summary: SummaryData
    running: bool
    ended: bool  # and is read to its end
    recording_paused: bool
    notice: str | None  # why the trace can be followed no further
    start_ns: int
    now_ns: int  # the run is known up to here
    progress: float | None  # the share of the trace that is read, while much is not
    events: int
    activities: list[Activity]
    histories: dict[str, list[History]]  # by memory space, in the trace's time
    output: tuple[str, int] | None  # the path and size of the program's output
    row_numbers: dict[RowKey, int]
    recent: Recent
    histogram: KeyedSums
    tails: list[Tail]

    @cached_property
    def stream(self) -> list[Entry]:
        return latest_entries(self.tails)

    @cached_property
    def events_a_second(self) -> float:
        return self._last_second["events"].get(0, 0) * 1e9 / self._last_second_ns

    def rate(self, row: Row) -> Rate:
        """Return what a row did in the last second. Spans that are still open count as busy."""
        number, sums = self._number(row), self._last_second
        calls, busy_ns = sums["calls"].get(number, 0), sums[_time_of(row)].get(number, 0)
        return Rate(calls * 1e9 / self._last_second_ns, busy_ns / self._last_second_ns)

    def busy_series(self, row: Row, cells: int, ticks_each: int) -> list[float]:
        """Return the share of each stretch, up to now, that a row was busy for."""
        amounts = self._windows[_time_of(row)].series(self._number(row), cells, ticks_each)
        lengths = [ticks_each * TICK_NS] * (cells - 1) + [self._length_of_latest(ticks_each)]
        return [amount / length for amount, length in zip(amounts, lengths, strict=True)]

    def mean_ns(self, row: Row) -> float | None:
        """Return the mean of the finished calls. While one is open, it is within 1%."""
        if (exact := mean_ns(row)) is not None or not row["calls"]:
            return exact
        durations, counts = self.durations(row)
        return float(np.average(durations, weights=counts))

    def durations(self, row: Row) -> tuple[Column, Column]:
        return durations_of(self.histogram, self._number(row))

    @cached_property
    def _windows(self) -> dict[str, Window]:
        names = ("calls", "busy", "device", "events")
        return {name: self.recent.window(name, self.now_ns) for name in names}

    @cached_property
    def _last_second(self) -> dict[str, dict[int, int]]:
        return {name: window.sums(_SECOND) for name, window in self._windows.items()}

    @cached_property
    def _last_second_ns(self) -> int:
        return self._length_of_latest(_SECOND)

    def _length_of_latest(self, ticks: int) -> int:
        length_ns = (ticks - 1) * TICK_NS + self.now_ns % TICK_NS
        return max(min(length_ns, self.now_ns - self.start_ns), 1)

    def _number(self, row: Row) -> int:
        return self.row_numbers[RowKey(row["name"], row["kind"], row["space"])]


def _time_of(row: Row) -> str:
    return "busy" if row["device_ns"] is None else "device"
