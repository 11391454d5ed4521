"""The contents of the tables that the text report, HTML and the live viewer share.

This module chooses rows and columns, and formats each value as text. The layout is left to each
view. The columns come from `analysis/columns.py`.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from kprof.analysis.columns import Column, ShownIn, Unit, columns_in
from kprof.analysis.schema import KERNEL_KINDS, Finding, Node, Row, SummaryData, mean_ns, ranked_ns
from kprof.analysis.summary.repeats import successful_repeats
from kprof.common import units
from kprof.common.compiled_code import compilation_title
from kprof.report import overview, usage

# The default number of rows in a table of kernels, and in other tables.
TOP_KERNELS = 10
TOP_OTHERS = 5
#: The number of rows in each table of a full report. `--top` can ask for more.
FULL_ROWS = 500
MAX_MARKS = 20  # they share one paragraph
#: The tables of longest rows: the title of each, the kinds that it lists, and its default length.
RANKINGS = (
    ("Top kernels", KERNEL_KINDS, TOP_KERNELS),
    ("Copies", ("copy",), TOP_OTHERS),
    ("Fences", ("fence",), TOP_OTHERS),
    ("Parallel loops", ("loop",), TOP_OTHERS),
    ("Compilation", ("compile",), TOP_OTHERS),
    ("Sections", ("section",), TOP_OTHERS),
)
#: The mean time of a call. The views compute it, so it is not in the table of columns.
MEAN = Column("mean_ns", "Mean", Unit.TIME, views=ShownIn.MAIN | ShownIn.PAGE)
#: The headings of the call tree, which shows nodes and not rows.
TREE_HEADINGS = ("calls", "total", "self")
SPREAD_HEADINGS = ("least", "median", "most", "spread")

_FORMATTERS: dict[Unit, Callable[[Any], str]] = {
    Unit.TIME: units.duration,
    Unit.BYTES: units.size,
    Unit.COUNT: units.count,
    Unit.FRACTION: units.percent,
    Unit.RATE: lambda value: units.rate(value, "").rstrip(),
    Unit.TEXT: str,
    Unit.BOOLEAN: lambda value: "yes" if value else "no",
    Unit.LIST: lambda values: "x".join(map(str, values)),
}


def format_value(value: object, unit: Unit) -> str:
    """Return a value as people read it, or "-" for None."""
    return "-" if value is None else _FORMATTERS[unit](value)


def calls_text(calls: int, unfinished: int) -> str:
    """Return the number of finished calls, with a plus sign if some others did not finish."""
    return units.count(calls) + ("+" if unfinished else "")


def main_columns() -> list[Column]:
    """Return the columns beside every row's name in the text report, notebook and live viewer."""
    return [*columns_in(ShownIn.MAIN), MEAN]


def displayed_value(row: Row, column: Column, mean: Callable[[Row], float | None] = mean_ns) -> Any:
    """Return the value that the text report, notebook and live viewer show in one cell.

    Their "total" is the device time for a row that has one. `mean` computes the mean call.
    """
    if column is MEAN:
        return mean(row)
    if column.key == "total_ns":
        return ranked_ns(row)
    return column.value(row)


def format_cells(
    row: Row, columns: Sequence[Column], mean: Callable[[Row], float | None] = mean_ns
) -> list[str]:
    """Return the text of `displayed_value` for each of `columns`."""
    return [
        calls_text(row["calls"], row["unfinished"])
        if column.key == "calls"
        else format_value(displayed_value(row, column, mean), column.unit)
        for column in columns
    ]


def extra_columns(rows: Sequence[Row]) -> list[Column]:
    """Return the `ShownIn.EXTRA` columns that are neither None nor zero in at least one row."""
    return [column for column in columns_in(ShownIn.EXTRA) if any(map(column.value, rows))]


class TableLine(NamedTuple):
    """One line of a `ValueTable`. `kind` is its row's, or "" if it stands for no row."""

    name: str
    kind: str
    cells: list[str]


class ValueTable(NamedTuple):
    """A table with a name and some formatted values on each line. Skip it if it has no lines."""

    title: str
    headings: Sequence[str]
    lines: list[TableLine]
    omitted: int = 0  # how many more rows there are


def extra_table(summary: SummaryData, columns: Sequence[Column], limit: int) -> ValueTable:
    """Return up to `limit` of the longest rows that have a value in any of `columns`."""
    rows = [
        row for row in summary["rows"] if any(column.value(row) is not None for column in columns)
    ]
    lines = [
        TableLine(distinct_name(row), row["kind"], format_cells(row, columns))
        for row in rows[:limit]
    ]
    headings = [column.heading for column in columns]
    return ValueTable("Other metrics", headings, lines, len(rows) - len(lines))


def distinct_name(row: Row) -> str:
    """Return a row's name. A compilation has its function's name, so it gets "compiling" first."""
    return compilation_title(row["name"]) if row["kind"] == "compile" else row["name"]


def rows_to_rank(kinds: Collection[str], rows: Sequence[Row]) -> list[Row]:
    """Return the rows of these kinds. numba's start-up compiles nothing, so it is not ranked."""
    return [
        row
        for row in rows
        if row["kind"] in kinds
        and (row["kind"] != "compile" or overview.part_name(row) != overview.STARTUP)
    ]


def summed_ns(rows: Sequence[Row]) -> int:
    """Return the time of several rows. A compilation that another includes counts only once."""
    return sum(row["self_ns"] if row["kind"] == "compile" else ranked_ns(row) for row in rows)


def rows_with_rank_statistics(summary: SummaryData) -> list[Row]:
    """Return the rows of the table of ranks, ordered by the time of each one's slowest rank."""
    rows = [
        row
        for row in summary["rows"]
        if row["slowest_rank"] is not None and row["kind"] != "compile"
    ]
    return sorted(rows, key=lambda row: -(row["rank_max_ns"] or 0))


def rank_table(summary: SummaryData, limit: int) -> ValueTable:
    """Return the statistics over ranks of up to `limit` rows."""
    rows, columns = rows_with_rank_statistics(summary), columns_in(ShownIn.RANKS)
    lines = [
        TableLine(row["name"], row["kind"], format_cells(row, columns)) for row in rows[:limit]
    ]
    headings = [column.heading for column in columns]
    title = f"Over {len(summary['ranks']):,} ranks"
    return ValueTable(title, headings, lines, len(rows) - len(lines))


def process_table(summary: SummaryData, limit: int) -> ValueTable:
    """Return the resource usage of up to `limit` processes, if there are several."""
    processes = usage.busiest_processes(summary) if summary["processes"] > 1 else []
    lines = [
        TableLine(usage.process_title(process), "", usage.usage_cells(process))
        for process in processes[:limit]
    ]
    return ValueTable(
        "Processes", ("CPU", "core wait", "peak RSS"), lines, len(processes) - len(lines)
    )


def shown_findings(findings: Sequence[Finding], limit: int) -> list[Finding]:
    """Return the first `limit` findings, and always the one that could save the most time."""
    best = next((finding for finding in findings if finding["saving_ns"]), None)
    return [each for index, each in enumerate(findings) if index < limit or each is best]


def spread_table(summary: SummaryData, limit: int) -> ValueTable:
    """Return how the wall time, and the time of up to `limit` rows, varied over the repeats."""
    repeats = successful_repeats(summary["repeats"])
    table = ValueTable(f"Over {len(repeats):,} repeats", SPREAD_HEADINGS, [])
    if len(repeats) < 2:
        return table
    times_by_repeat = [
        {
            (row["name"], row["kind"], row["space"]): row["device_ns"] or row["total_ns"]
            for row in repeat["rows"]
        }
        for repeat in repeats
    ]
    wall_times = [repeat["wall_ns"] for repeat in repeats]
    table.lines.append(TableLine("(wall)", "", _spread_cells(wall_times)))
    rows = [row for row in summary["rows"] if row["kind"] != "compile"]
    for row in rows[:limit]:
        key = row["name"], row["kind"], row["space"]
        times = [row_times.get(key, 0) for row_times in times_by_repeat]
        table.lines.append(TableLine(row["name"], row["kind"], _spread_cells(times)))
    return table


def _spread_cells(times: list[int]) -> list[str]:
    """Return the minimum, median and maximum, and how far the maximum exceeds the minimum."""
    times = sorted(times)
    minimum, median, maximum = times[0], times[(len(times) - 1) // 2], times[-1]
    spread = maximum / minimum - 1 if minimum else None
    return [*map(units.duration, (minimum, median, maximum)), units.percent(spread)]


def longest_nodes(roots: list[Node], limit: int, max_depth: float = math.inf) -> set[int]:
    """Return the `id` of up to `limit` of the longest tree nodes. Each one's parent is included."""
    tie_breaker = itertools.count()
    heap = sorted((-node["total_ns"], next(tie_breaker), 1, node) for node in roots[:limit])
    chosen: set[int] = set()
    while heap and len(chosen) < limit:
        _, _, depth, node = heapq.heappop(heap)
        chosen.add(id(node))
        if depth < max_depth:
            for child in node["children"][:limit]:
                heapq.heappush(heap, (-child["total_ns"], next(tie_breaker), depth + 1, child))
    return chosen
