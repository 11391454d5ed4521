"""An immutable snapshot of a run in progress, with everything that the live viewer draws."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.rolling import TICK_NS, RecentHistory, RecentSeries
from kprof.analysis.live.threads import Activity, Tail, latest_entries
from kprof.analysis.memory.ledger import History
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Row, SummaryData, mean_ns
from kprof.analysis.sums import KeyedSums, row_histogram
from kprof.tracefile.read.batch import IntArray
from kprof.tracefile.read.events import Entry
from kprof.tracefile.read.run import Run

_TICKS_PER_SECOND = 10**9 // TICK_NS


class Rate(NamedTuple):
    """A row's recent activity."""

    calls: float  # per second
    busy: float  # the fraction of the time spent in it, summed over threads, so it can exceed 1


@dataclass(frozen=True)
class Snapshot:
    """The state of a run at one moment. It does not change as more of the trace is read."""

    run: Run
    summary: SummaryData
    running: bool  # whether the program is still running
    ended: bool  # whether the program has ended, and its trace has been read to the end
    recording_paused: bool
    notice: str | None  # why the trace cannot be followed any further
    start_ns: int  # this and all other times are in trace time
    now_ns: int  # the snapshot covers the run up to this time
    progress: float | None  # the fraction of the trace that has been read, if reading is far behind
    events: int  # the number read so far
    activities: list[Activity]
    histories: dict[str, list[History]]  # of live bytes: by memory space, then by process
    output: tuple[str, int] | None  # the path and size of the program's saved output
    row_numbers: dict[RowKey, int]  # each row's index in `recent` and `histogram`
    recent: RecentHistory
    histogram: KeyedSums  # of the rows' durations
    tails: list[Tail]
    has_rates: bool  # False until each folded file has been read twice

    @cached_property
    def latest_events(self) -> list[Entry]:
        """The latest events of all processes, oldest first."""
        return latest_entries(self.tails)

    @cached_property
    def events_per_second(self) -> float:
        """The rate of events over the last second."""
        return self._last_second["events"].get(0, 0) * 1e9 / self._last_second_ns

    def rate(self, row: Row) -> Rate:
        """Return what a row did in the last second. Spans that are still open count as busy."""
        number = self._row_number(row)
        calls = self._last_second["calls"].get(number, 0)
        busy_ns = self._last_second[_busy_series_name(row)].get(number, 0)
        return Rate(calls * 1e9 / self._last_second_ns, busy_ns / self._last_second_ns)

    def busy_series(self, row: Row, cells: int, ticks_each: int) -> list[float]:
        """Return the fraction of time that a row was busy, for the last `cells` intervals.

        Each interval is `ticks_each` ticks long, except the last, which ends now.
        """
        amounts = self._windows[_busy_series_name(row)].series(
            self._row_number(row), cells, ticks_each
        )
        lengths = [ticks_each * TICK_NS] * (cells - 1) + [self._elapsed_ns(ticks_each)]
        return [amount / length for amount, length in zip(amounts, lengths, strict=True)]

    def mean_ns(self, row: Row) -> float | None:
        """Return the mean time of a row's finished calls, or None if there are none.

        While a call is open, this is estimated from the histogram, to within 1%.
        """
        if (exact := mean_ns(row)) is not None or not row["calls"]:
            return exact
        durations, counts = self.durations(row)
        return float(np.average(durations, weights=counts))

    def durations(self, row: Row) -> tuple[IntArray, IntArray]:
        """Return a row's histogram: each bucket's middle in nanoseconds, and its call count."""
        return row_histogram(self.histogram, self._row_number(row))

    @cached_property
    def _windows(self) -> dict[str, RecentSeries]:
        names = ("calls", "busy", "device", "events")
        return {name: self.recent.window(name, self.now_ns) for name in names}

    @cached_property
    def _last_second(self) -> dict[str, dict[int, int]]:
        """The sums over the last second, by series name and then by row number."""
        return {name: window.sums(_TICKS_PER_SECOND) for name, window in self._windows.items()}

    @cached_property
    def _last_second_ns(self) -> int:
        return self._elapsed_ns(_TICKS_PER_SECOND)

    def _elapsed_ns(self, ticks: int) -> int:
        """Return the time that the last `ticks` ticks cover. The current tick is incomplete."""
        length_ns = (ticks - 1) * TICK_NS + self.now_ns % TICK_NS
        return max(min(length_ns, self.now_ns - self.start_ns), 1)

    def _row_number(self, row: Row) -> int:
        return self.row_numbers[RowKey(row["name"], row["kind"], row["space"])]


def _busy_series_name(row: Row) -> str:
    """Return the series that measures a row's work: its device time, or else its host time."""
    return "busy" if row["device_ns"] is None else "device"
