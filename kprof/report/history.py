"""How each row's calls changed during a run. For a folded run, this stands in for the timeline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kprof.analysis.schema import Row, SummaryData
from kprof.common import units
from kprof.report import tables
from kprof.report.canvas import Canvas
from kprof.tracefile.fold_layout import HISTORY_INTERVALS

TITLE = "Mean call over the run"
MAX_BARS = 32
_CALLS_AT_EACH_END = 0.1  # the least share of a row's calls in the columns "first" and "last"
# A part sets a chart's scale only if it has this share of the row's time in an average part.
_MIN_TIME_FOR_SCALE = 0.1


class HistoryTable(NamedTuple):
    """A chart of the mean call for each of some rows, with a note on its slowest calls."""

    table: tables.ValueTable
    notes: list[str]  # one for each line


class _Part(NamedTuple):
    """The calls of a row that ended in one part of the run."""

    calls: int
    total_ns: int

    @property
    def mean_ns(self) -> float:
        return self.total_ns / self.calls


def history_table(summary: SummaryData, limit: int, canvas: Canvas | None = None) -> HistoryTable:
    """Return the table for up to `limit` of the longest rows. Its charts are made to fit `canvas`.

    A chart has a bar for each part of the run, or a gap if no call ended in that part. The other
    columns are the means of about the first and the last tenth of the calls.
    """
    max_bars = min(canvas.width * 3 // 10, MAX_BARS) if canvas else MAX_BARS
    canvas = canvas or Canvas()
    rows = list(filter(has_history, summary["rows"]))
    lines = []
    for row in rows[:limit]:
        first_ns, last_ns = first_and_last_mean_ns(row)
        cells = [chart_of(row, max_bars, canvas), units.duration(first_ns), units.duration(last_ns)]
        lines.append(tables.TableLine(row["name"], row["kind"], cells))
    table = tables.ValueTable(
        TITLE, ("start to end", "first 10%", "last 10%"), lines, len(rows[limit:])
    )
    return HistoryTable(
        table, [slowest_calls_text(row, summary["processes"] > 1) for row in rows[:limit]]
    )


def has_history(row: Row) -> bool:
    """Whether a row has a history that is worth showing."""
    return bool(row["history"]) and row["calls"] > 1 and row["kind"] != "compile"


def first_and_last_mean_ns(row: Row) -> tuple[float | None, float | None]:
    """Return the means of about the first and the last tenth of a row's calls."""
    intervals = _parts(row, HISTORY_INTERVALS)
    return _first_mean_ns(intervals), _first_mean_ns(intervals[::-1])


def chart_top_ns(row: Row, max_bars: int = HISTORY_INTERVALS) -> float:
    """Return the mean call at the top of a row's chart, or 0 if it has no calls.

    A bar that stands for very little time, such as that of a slow first call, may be cut off at the
    top. Otherwise it would flatten all the others.
    """
    used = [part for part in _parts(row, max_bars) if part.calls]
    min_ns = _MIN_TIME_FOR_SCALE * sum(part.total_ns for part in used) / max(len(used), 1)
    return max((part.mean_ns for part in used if part.total_ns >= min_ns), default=0)


def chart_of(row: Row, max_bars: int, canvas: Canvas) -> str:
    """Return bars for a row's mean call in equal parts of the run, or "" if it has no calls."""
    parts, top_ns = _parts(row, max_bars), chart_top_ns(row, max_bars)
    if not any(part.calls for part in parts):
        return ""
    # A call that took no measurable time still gets the lowest bar.
    heights = [max(min(part.mean_ns, top_ns), 1) if part.calls else 0 for part in parts]
    (chart,) = canvas.bar_chart(heights, 1)
    return chart


def _parts(row: Row, max_parts: int) -> list[_Part]:
    """Divide a row's history into at most `max_parts` equal parts."""
    history = row["history"]
    if not history:
        return []
    step = math.ceil(len(history["calls"]) / max_parts)
    calls, totals = (_group_sums(history[key], step) for key in ("calls", "total_ns"))
    return list(map(_Part, calls, totals))


def _first_mean_ns(parts: Sequence[_Part]) -> float | None:
    """Return the mean call of the fewest parts, from the first on, that have enough calls."""
    enough = _CALLS_AT_EACH_END * sum(part.calls for part in parts)
    calls = total_ns = 0
    for part in parts:
        calls += part.calls
        total_ns += part.total_ns
        if calls and calls >= enough:
            return total_ns / calls
    return None


def _group_sums(values: Sequence[int], step: int) -> list[int]:
    return [sum(values[start : start + step]) for start in range(0, len(values), step)]


def slowest_calls_text(row: Row, with_pids: bool, limit: int | None = None) -> str:
    """List a row's slowest calls, at most `limit`, each with the time at which it began."""
    calls = [
        f"{units.duration(call['duration_ns'])} at {units.duration(call['start_ns'])}"
        + (f" (pid {call['pid']})" if with_pids else "")
        for call in (row["slowest_calls"] or [])[:limit]
    ]
    whose = "" if row["device_ns"] is None else "the host's times; "
    return f"{whose}slowest: {', '.join(calls)}"
