"""The Kernels tab: each row's totals and recent activity, and a histogram of the selected row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kprof.analysis.aggregate.rolling import TICK_NS, TICKS
from kprof.analysis.columns import Column, Unit
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Row
from kprof.common import units
from kprof.common.text import location_text
from kprof.live.views.view import View
from kprof.report import compilations, history, tables
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, comma_separated, row_title
from kprof.report.text.table import value_width

_DEFAULT_SORTS = ("total", "last second", "calls", "mean", "name")
_COUNT_WIDTH = 10
_RECENT_HEADINGS = ("calls/s", "busy")
_RECENT_WIDTHS = (11, 6)
_MIN_NAME_WIDTH = 8
_MIN_NAME_WIDTH_WITH_EXTRAS = 20  # extra columns do not make the names narrower than this
_MIN_SPARKLINE_WIDTH = 11  # which its heading needs
_MAX_SPARKLINE_WIDTH = 40
_SPARKLINE_GAP = "  "
_HISTOGRAM_HEIGHT = 3
_MIN_HEIGHT_FOR_HISTOGRAM = 14
# As a difference of natural logarithms. Durations are stored in buckets up to 1.6% wide, so much
# narrower bins would leave false gaps.
_MIN_BIN_WIDTH = 0.035


class _Listing(NamedTuple):
    """The rows to list, filtered and sorted, and the extra columns that have values."""

    rows: list[Row]
    extra_columns: list[Column]


class KernelsView(View):
    title = "Kernels"
    sorts: Sequence[str] = _DEFAULT_SORTS

    def __init__(self) -> None:
        super().__init__()
        self.with_regions = False
        self._cursor = 0  # the index of the selected row
        # Once the user selects a row, the cursor follows it as the order changes.
        self._selected_key: tuple[str, str, str] | None = None
        self._rows: list[Row] = []

    @property
    def selected_row(self) -> Row | None:
        """The row under the cursor, or None if no row is listed."""
        return self._rows[self._cursor] if self._rows else None

    def move(self, lines: int) -> None:
        if self._rows:
            self._cursor = min(max(self._cursor + lines, 0), len(self._rows) - 1)
            self._selected_key = _row_key(self._rows[self._cursor])

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        settings = self.filter, self.sort, self.with_regions
        rows, extra_columns = self._cache.get(snapshot, self._list_rows, *settings)
        self._rows = rows
        if not rows:
            message = "No numba function has been called, and no annotation reached."
            if snapshot.summary["lines"]:
                message += " The Lines view shows where the time goes."
            self.draw_empty(canvas, message)
            return
        self._follow_selection()
        selected = rows[self._cursor]

        histogram = Canvas(canvas.width, canvas.encoding)
        if height >= _MIN_HEIGHT_FOR_HISTOGRAM:
            _draw_histogram(snapshot, selected, histogram)
            if snapshot.summary["folding"]:
                _draw_history(snapshot, selected, histogram)
        list_height = max(height - 2 - len(histogram.lines), 1)  # 2 for the headings
        self._top = min(max(self._top, self._cursor - list_height + 1), self._cursor)
        table = _KernelTable(snapshot, canvas, extra_columns, self.sort)
        table.draw_headings()
        visible_rows = self.visible_items(rows, list_height)
        for row in visible_rows:
            table.draw_row(row, is_selected=row is selected)
        canvas.lines += [[]] * (list_height - len(visible_rows)) + histogram.lines

    def _follow_selection(self) -> None:
        """Move the cursor to the selected row, or to the top if that row is no longer listed."""
        rows, key = self._rows, self._selected_key
        if key and (self._cursor >= len(rows) or _row_key(rows[self._cursor]) != key):
            self._cursor = next((i for i, row in enumerate(rows) if _row_key(row) == key), 0)

    def _list_rows(self, snapshot: Snapshot) -> _Listing:
        """Filter and sort the rows. This also offers a sort order for each extra column."""
        rows = snapshot.summary["rows"]
        if not self.with_regions:
            rows = [row for row in rows if row["kind"] != "region"] or rows
        extra_columns = tables.extra_columns(rows)
        self.sorts = (*_DEFAULT_SORTS, *(column.heading for column in extra_columns))
        if self.sort not in self.sorts:  # its column no longer has a value in any listed row
            self.sort = self.sorts[0]
        sort_keys: dict[str, Callable[[Row], Any]] = {
            "last second": lambda row: -snapshot.rate(row).busy,
            "name": lambda row: row["name"].casefold(),
        }
        for column in (*tables.main_columns(), *extra_columns):
            sort_keys[column.heading] = partial(_sort_key, snapshot, column)
        if self.filter:
            rows = [row for row in rows if self.matches(row_title(row))]
        return _Listing(sorted(rows, key=sort_keys[self.sort]), extra_columns)


def _sort_key(snapshot: Snapshot, column: Column, row: Row) -> float | str:
    """Sort numbers from the largest down, counting None as zero, and other values as text."""
    value = tables.displayed_value(row, column, snapshot.mean_ns)
    if column.unit.is_number:
        return -float(value or 0)
    return tables.format_value(value, column.unit)


def _row_key(row: Row) -> tuple[str, str, str]:
    return row["name"], row["kind"], row["space"]


def _column_width(column: Column) -> int:
    width = value_width(column.heading)
    return max(width, _COUNT_WIDTH) if column.unit is Unit.COUNT else width


class _KernelTable:
    """Draws the list of rows: a name, whole-run columns, the last second, and a sparkline.

    Extra columns take their room from the name, and then from the sparkline. Those that still do
    not fit are left out, except the one that the rows are sorted by.
    """

    def __init__(
        self, snapshot: Snapshot, canvas: Canvas, extra_columns: list[Column], sort: str
    ) -> None:
        self._snapshot = snapshot
        self._canvas = canvas
        main_columns = tables.main_columns()
        fixed_width = sum(map(_column_width, main_columns)) + sum(_RECENT_WIDTHS)
        available = canvas.width - fixed_width - len(_SPARKLINE_GAP)
        extra_columns = _columns_that_fit(
            extra_columns, available - _MIN_NAME_WIDTH_WITH_EXTRAS, sort
        )
        available -= sum(map(_column_width, extra_columns))
        self._columns = main_columns + extra_columns
        self._widths = [*map(_column_width, self._columns), *_RECENT_WIDTHS]

        sparkline_width = min(canvas.width // 4 - 8, _MAX_SPARKLINE_WIDTH)
        if extra_columns:
            sparkline_width = min(sparkline_width, available - _MIN_NAME_WIDTH_WITH_EXTRAS)
        self._sparkline_width = sparkline_width if sparkline_width >= _MIN_SPARKLINE_WIDTH else 0
        self._name_width = max(available - self._sparkline_width, _MIN_NAME_WIDTH)
        # The sparkline covers the whole run, until that is longer than the history that is kept.
        ticks = min((snapshot.now_ns - snapshot.start_ns) // TICK_NS + 1, TICKS)
        cells = max(self._sparkline_width, 1)
        self._ticks_per_cell = min(math.ceil(ticks / cells), TICKS // cells)

    def draw_headings(self) -> None:
        recent_width = sum(_RECENT_WIDTHS)
        whole_run_width = self._name_width + sum(self._widths) - recent_width
        recent = "final second" if self._snapshot.ended else "last second"
        self._canvas.add(("whole run".rjust(whole_run_width) + recent.rjust(recent_width), "dim"))
        headings = [*(column.heading for column in self._columns), *_RECENT_HEADINGS]
        line = " " * self._name_width + self._aligned(headings)
        if self._sparkline_width:
            seconds = self._sparkline_width * self._ticks_per_cell * TICK_NS / 1e9
            period = f"last {seconds:.3g} s"
            has_room = len(f"busy, {period}") <= self._sparkline_width
            line += _SPARKLINE_GAP + (f"busy, {period}" if has_room else period)
        self._canvas.add((line, "bold"))

    def draw_row(self, row: Row, is_selected: bool) -> None:
        colour = COLOURS.get(row["kind"], "")
        name_style = f"{colour} reverse" if is_selected else colour
        cells = tables.format_cells(row, self._columns, self._snapshot.mean_ns)
        self._canvas.add(
            (self._canvas.pad(row_title(row), self._name_width), name_style),
            (self._canvas.clean(self._aligned(cells + self._recent_cells(row))), ""),
            (_SPARKLINE_GAP + self._sparkline(row), colour),
        )

    def _recent_cells(self, row: Row) -> list[str]:
        # Reading has not caught up with the program, or has only just begun.
        if self._snapshot.progress is not None or not self._snapshot.has_rates:
            return ["-", "-"]
        calls, busy = self._snapshot.rate(row)
        return [units.count(round(calls)), f"{busy:.0%}"] if calls or busy else ["", ""]

    def _sparkline(self, row: Row) -> str:
        if not self._sparkline_width:
            return ""
        series = self._snapshot.busy_series(row, self._sparkline_width, self._ticks_per_cell)
        # The headroom leaves a gap between this sparkline and the one above.
        (sparkline,) = self._canvas.bar_chart(series, 1, full_scale=max(series) * 1.2)
        return sparkline

    def _aligned(self, texts: list[str]) -> str:
        return "".join(text.rjust(width) for text, width in zip(texts, self._widths, strict=True))


def _columns_that_fit(columns: list[Column], width: int, sort: str) -> list[Column]:
    """Return the column whose heading is `sort`, and as many others as fit in `width`."""
    kept = [column for column in columns if column.heading == sort]
    for column in columns:
        if column not in kept and sum(map(_column_width, [*kept, column])) <= width:
            kept.append(column)
    return [column for column in columns if column in kept]


def _draw_histogram(snapshot: Snapshot, row: Row, canvas: Canvas) -> None:
    """Draw a row's details, and a histogram of its calls' durations on a logarithmic axis."""
    details = [location_text(row["file"], row["line"]), row["space"]]
    if row["launch_only"]:
        details.append("launch times only")
    if row["device_ns"] is not None:
        details.append("times on the host")
    details.append(compilations.row_note(snapshot.summary, row))
    canvas.add()
    canvas.add(
        (canvas.fit(row_title(row), canvas.width // 2), "bold"),
        ("  " + canvas.clean(comma_separated(details)), "dim"),
    )
    min_ns, max_ns = row["min_ns"], row["max_ns"]
    if min_ns is None or max_ns is None:
        canvas.lines += [[]] * _HISTOGRAM_HEIGHT + [[("No call has finished.", "dim")]]
        return
    durations, counts = snapshot.durations(row)
    low, high = math.log1p(min_ns), math.log1p(max_ns)
    bin_count = min(max(int((high - low) / _MIN_BIN_WIDTH), 1), canvas.width // 2)
    positions = (np.log1p(durations) - low) / (high - low or 1) * bin_count
    calls_by_bin = np.bincount(positions.astype(int).clip(0, bin_count - 1), counts, bin_count)
    calls_by_cell = calls_by_bin[np.arange(canvas.width) * bin_count // canvas.width]
    for line in canvas.bar_chart(calls_by_cell.tolist(), _HISTOGRAM_HEIGHT):
        canvas.add((line, COLOURS.get(row["kind"], "")))
    left, right = f"fastest call {units.duration(min_ns)}", f"slowest {units.duration(max_ns)}"
    middle = f"median {units.duration(row['p50_ns'])}, p99 {units.duration(row['p99_ns'])}"
    available = canvas.width - len(left + right)
    middle = middle if len(middle) + 2 <= available else " "
    canvas.add((left + middle.center(available) + right, "dim"))


def _draw_history(snapshot: Snapshot, row: Row, canvas: Canvas) -> None:
    """Draw one line with a chart of a row's mean call over a folded run, and its slowest call."""
    chart = history.chart_of(row, min(canvas.width // 4, history.MAX_BARS), canvas)
    if not chart:
        canvas.add()
        return
    title = "mean over the run "
    note = history.slowest_calls_text(row, snapshot.summary["processes"] > 1, limit=1)
    note = canvas.fit(f"  {note}", canvas.width - len(title + chart))
    canvas.add((title, "dim"), (chart, COLOURS.get(row["kind"], "")), (note, "dim"))
