"""Each kernel's whole run beside its last second, and the durations of the selected one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kprof.analysis.aggregate.rolling import TICK_NS, TICKS
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Row, ranked_ns
from kprof.common import units
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.text.table import calls_text
from kprof.report.words import COLOURS, place_text, row_title

_WHOLE_RUN = (10, 9, 9)
_LAST_SECOND = (11, 6)
_CHART_HEIGHT = 3


class KernelsView(View):
    title = "Kernels"
    sorts = ("total", "last second", "calls", "mean", "name")

    def __init__(self) -> None:
        super().__init__()
        self.with_regions = False
        self._cursor = 0
        self._chosen: tuple[str, str, str] | None = None  # stays selected as the rows move
        self._rows: list[Row] = []

    def move(self, lines: int) -> None:
        if self._rows:
            self._cursor = min(max(self._cursor + lines, 0), len(self._rows) - 1)
            self._chosen = _key(self._rows[self._cursor])

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        settings = self.filter, self.sort, self.with_regions
        rows = self._rows = self._kept.get(picture, self._in_order, *settings)
        if not rows:
            text = "No numba function has been called, and no annotation reached."
            return self.say_empty(canvas, text)
        if self._chosen and (self._cursor >= len(rows) or _key(rows[self._cursor]) != self._chosen):
            self._cursor = next((n for n, row in enumerate(rows) if _key(row) == self._chosen), 0)

        below = Canvas(canvas.width, canvas.encoding)
        if height >= 14:
            _histogram(picture, rows[self._cursor], below)
        room = max(height - 2 - len(below.lines), 1)
        self._top = min(max(self._top, self._cursor - room + 1), self._cursor)
        layout = _Layout(picture, canvas)
        layout.headings()
        for row in (shown := self.window(rows, room)):
            layout.row(row, selected=row is rows[self._cursor])
        canvas.lines += [[]] * (room - len(shown)) + below.lines
        return None

    def _in_order(self, picture: Snapshot) -> list[Row]:
        rows = picture.summary["rows"]
        if not self.with_regions:
            rows = [row for row in rows if row["kind"] != "region"] or rows
        keys: dict[str, Callable[[Row], Any]] = {
            "total": lambda row: -ranked_ns(row),
            "last second": lambda row: -picture.rate(row).busy,
            "calls": lambda row: -row["calls"],
            "mean": lambda row: -(picture.mean_ns(row) or 0),
            "name": lambda row: row["name"].casefold(),
        }
        chosen = (row for row in rows if not self.filter or self.matches(row_title(row)))
        return sorted(chosen, key=keys[self.sort])


def _key(row: Row) -> tuple[str, str, str]:
    return row["name"], row["kind"], row["space"]


class _Layout:
    def __init__(self, picture: Snapshot, canvas: Canvas) -> None:
        self._picture, self._canvas = picture, canvas
        self._cells = min(canvas.width // 4 - 8, 40) if canvas.width >= 76 else 0
        self._name = max(canvas.width - sum(_WHOLE_RUN + _LAST_SECOND) - self._cells - 2, 8)
        ticks = min((picture.now_ns - picture.start_ns) // TICK_NS + 1, TICKS)
        cells = max(self._cells, 1)
        self._ticks_each = min(math.ceil(ticks / cells), TICKS // cells)

    def headings(self) -> None:
        seconds = self._cells * self._ticks_each * TICK_NS / 1e9
        last = "final second" if self._picture.ended else "last second"
        groups = "whole run".rjust(self._name + sum(_WHOLE_RUN)) + last.rjust(sum(_LAST_SECOND))
        self._canvas.add((groups, "dim"))
        figures = _figures("calls", "total", "mean", "calls/s", "busy")
        span = f"  last {seconds:.3g} s" * bool(self._cells)
        self._canvas.add((" " * self._name + figures + span, "bold"))

    def row(self, row: Row, selected: bool) -> None:
        picture, canvas, colour = self._picture, self._canvas, COLOURS.get(row["kind"], "")
        calls, busy = picture.rate(row)
        latest = [units.count(round(calls)), f"{busy:.0%}"] if calls or busy else ["", ""]
        figures = _figures(
            calls_text(row["calls"], row["unfinished"]),
            units.duration(ranked_ns(row)),
            units.duration(picture.mean_ns(row)),
            *(latest if picture.progress is None else ["-", "-"]),
        )
        spark = ""
        if self._cells:
            series = picture.busy_series(row, self._cells, self._ticks_each)
            (spark,) = canvas.columns(series, 1, full=max(series) * 1.2)  # a gap between rows
        mark = " reverse" * selected
        name = canvas.pad(row_title(row), self._name)
        canvas.add((name, colour + mark), (figures, ""), ("  " + spark, colour))


def _figures(*texts: str) -> str:
    widths = _WHOLE_RUN + _LAST_SECOND
    return "".join(text.rjust(width) for text, width in zip(texts, widths, strict=True))


def _histogram(picture: Snapshot, row: Row, canvas: Canvas) -> None:
    """Draw the calls by duration, on a logarithmic axis."""
    facts = [place_text(row["file"], row["line"]), row["space"]]
    facts += ["launch times only"] * bool(row["launch_only"])
    facts += ["times on the host"] * (row["device_ns"] is not None)
    about = canvas.clean(", ".join(filter(None, facts)))
    canvas.add()
    canvas.add((canvas.fit(row_title(row), canvas.width // 2), "bold"), ("  " + about, "dim"))
    least, most = row["min_ns"], row["max_ns"]
    if least is None or most is None:
        canvas.lines += [[]] * _CHART_HEIGHT + [[("No call has finished.", "dim")]]
        return
    durations, counts = picture.durations(row)
    low, high = math.log1p(least), math.log1p(most)
    # No finer than the buckets, which are up to 1.6% apart, or some columns would be empty.
    bins = min(max(int((high - low) / 0.035), 1), canvas.width // 2)
    places = (np.log1p(durations) - low) / (high - low or 1) * bins
    calls = np.bincount(places.astype(int).clip(0, bins - 1), counts, bins)
    stretched = calls[np.arange(canvas.width) * bins // canvas.width]
    for line in canvas.columns(stretched.tolist(), _CHART_HEIGHT):
        canvas.add((line, COLOURS.get(row["kind"], "")))
    left, right = f"min {units.duration(least)}", f"max {units.duration(most)}"
    middle = f"median {units.duration(row['p50_ns'])}, p99 {units.duration(row['p99_ns'])}"
    canvas.add((left + middle.center(canvas.width - len(left + right)) + right, "dim"))
