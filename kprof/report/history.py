"""How each row's calls changed during a run. For a folded run, this stands in for the timeline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kprof.analysis.schema import Row, SummaryData
from kprof.common import units
from kprof.report import tables
from kprof.report.canvas import Canvas

TITLE = "Mean call over the run"
MAX_BARS = 32


class HistoryTable(NamedTuple):
    """A chart of the mean call for each of some rows, with a note on its slowest calls."""

    table: tables.ValueTable
    notes: list[str]  # one for each line


def history_table(summary: SummaryData, limit: int, canvas: Canvas | None = None) -> HistoryTable:
    """Return the table for up to `limit` of the longest rows. Its charts are made to fit `canvas`.

    A chart has a bar for each part of the run, or a gap if no call ended in that part. "first" and
    "last" are the values of its first and last bars.
    """
    max_bars = min(canvas.width * 3 // 10, MAX_BARS) if canvas else MAX_BARS
    canvas = canvas or Canvas()
    rows = [
        row
        for row in summary["rows"]
        if row["history"] and row["calls"] > 1 and row["kind"] != "compile"
    ]
    lines = []
    for row in rows[:limit]:
        means = mean_calls_ns(row, max_bars)
        known: list[float | None] = [mean for mean in means if mean is not None] or [None]
        cells = [chart_of(means, canvas), units.duration(known[0]), units.duration(known[-1])]
        lines.append(tables.TableLine(row["name"], row["kind"], cells))
    table = tables.ValueTable(TITLE, ("start to end", "first", "last"), lines, len(rows[limit:]))
    return HistoryTable(
        table, [slowest_calls_text(row, summary["processes"] > 1) for row in rows[:limit]]
    )


def mean_calls_ns(row: Row, max_parts: int) -> list[float | None]:
    """Return a row's mean call in each of at most `max_parts` equal parts of the run.

    The value is None for a part in which no call ended.
    """
    history = row["history"]
    if not history:
        return []
    step = math.ceil(len(history["calls"]) / max_parts)
    calls, totals = (_group_sums(history[key], step) for key in ("calls", "total_ns"))
    return [ns / count if count else None for ns, count in zip(totals, calls, strict=True)]


def chart_of(means: Sequence[float | None], canvas: Canvas) -> str:
    """Return one line of bars for the result of `mean_calls_ns`."""
    # A call that took no measurable time still gets the lowest bar.
    (chart,) = canvas.bar_chart([0 if mean is None else max(mean, 1) for mean in means], 1)
    return chart


def _group_sums(values: Sequence[int], step: int) -> list[int]:
    return [sum(values[start : start + step]) for start in range(0, len(values), step)]


def slowest_calls_text(row: Row, with_pids: bool) -> str:
    """List a row's slowest calls, each with the time at which it began."""
    calls = [
        f"{units.duration(call['duration_ns'])} at {units.duration(call['start_ns'])}"
        + (f" (pid {call['pid']})" if with_pids else "")
        for call in row["slowest_calls"] or ()
    ]
    whose = "" if row["device_ns"] is None else "the host's times; "
    return f"{whose}slowest: {', '.join(calls)}"
