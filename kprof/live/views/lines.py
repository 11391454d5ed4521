"""The Lines tab: the sampled lines of the whole run so far, or of one kernel."""

from collections.abc import Callable
from typing import Any

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Row, SummaryData
from kprof.common import units
from kprof.live.views.view import View
from kprof.report import hot_lines, loop_verdicts
from kprof.report.canvas import Canvas
from kprof.report.hot_lines import HotSpot
from kprof.report.phrases import comma_separated
from kprof.report.text.lines import location_width, spot_segments

_SORT_KEYS: dict[str, Callable[[HotSpot], Any]] = {
    "self": lambda spot: -spot.self_ns,
    "total": lambda spot: -spot.total_ns,
    "waiting": lambda spot: -spot.waiting_ns,
    # Padding puts line 9 before line 10.
    "location": lambda spot: [part.casefold().zfill(10) for part in spot.location.split(":")],
}
_SHARE_WIDTH = 7
_TIME_WIDTH = 9
_MIN_WIDTH_FOR_ALL_TIMES = 100  # a narrower screen shows only the time that it is sorted by
_MIN_WIDTH_FOR_LOOPS = 80
_MIN_HEIGHT_FOR_DETAILS = 10


class LinesView(View):
    title = "Lines"
    sorts = tuple(_SORT_KEYS)

    def __init__(self) -> None:
        super().__init__()
        self._row: Row | None = None
        self._cursor = 0  # the index of the selected line

    def show_row(self, row: Row) -> None:
        """List only the time in `row`. Its name becomes the filter, so Esc shows all lines."""
        self._row, self.filter = row, row["name"]
        self._cursor = 0

    def move(self, lines: int) -> None:
        self._cursor = max(self._cursor + lines, 0)

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        summary = snapshot.summary
        if self._row and self.filter != self._row["name"]:
            self._row = None
        spots = self._cache.get(snapshot, self._list_spots, self.filter, self.sort, self._row)
        if not spots:
            self._draw_reason_for_no_lines(snapshot, canvas)
            return
        self._cursor = min(self._cursor, len(spots) - 1)
        details = Canvas(canvas.width, canvas.encoding)
        if height >= _MIN_HEIGHT_FOR_DETAILS:
            _draw_details(summary, spots[self._cursor], details)
        list_height = max(height - 1 - len(details.lines), 1)  # 1 for the headings
        self._top = min(max(self._top, self._cursor - list_height + 1), self._cursor)
        shown = self.visible_items(spots, list_height)

        times = ["self", "total", "waiting"]
        if canvas.width < _MIN_WIDTH_FOR_ALL_TIMES:
            times = [self.sort if self.sort in times else "self"]
        has_loops = canvas.width >= _MIN_WIDTH_FOR_LOOPS and summary["compiled_loops"]
        canvas.add((_numbers("% CPU", [*times, "loop"] if has_loops else times), "bold"))
        width = location_width(shown, canvas)
        for index, spot in enumerate(shown, self._top):
            share = hot_lines.share_text(summary, spot.self_ns, spot.uncertain)
            values = (getattr(spot, f"{name}_ns") for name in times)
            cells = [units.duration(ns) if ns else "" for ns in values]
            if has_loops:
                loop = loop_verdicts.loop_of(summary, spot)
                cells.append(loop_verdicts.verdict(loop) if loop else "")
            numbers = _numbers(share, cells)
            segments = spot_segments(spot, numbers, width, canvas)
            if index == self._cursor:
                segments = [(text, f"{style} reverse") for text, style in segments]
            canvas.add(*segments)
        canvas.lines += [[]] * (list_height - len(shown)) + details.lines

    def _list_spots(self, snapshot: Snapshot) -> list[HotSpot]:
        """Filter and sort the lines."""
        spots = hot_lines.hot_spots(snapshot.summary)
        if self._row:
            spots = [part for spot in spots if (part := _part_in_row(spot, self._row))]
        elif self.filter:
            spots = [spot for spot in spots if self.matches(*_searchable_texts(spot))]
        return sorted(spots, key=_SORT_KEYS[self.sort])

    def _draw_reason_for_no_lines(self, snapshot: Snapshot, canvas: Canvas) -> None:
        message = "No line has been sampled so far. Sampling needs `kprof run` or lines=True."
        if snapshot.ended:
            message = hot_lines.no_lines_sentence(snapshot.summary)
        if snapshot.summary["sampling"] is None:  # clearing the filter would not help
            self.filter = ""
        self.draw_empty(canvas, message)


def _part_in_row(spot: HotSpot, row: Row) -> HotSpot | None:
    """Return `spot` with only the self time that it spent in `row`, or None if it spent none."""
    self_ns = hot_lines.time_in_row(spot.rows, row)
    if not self_ns:
        return None
    if self_ns == spot.self_ns:
        return spot
    # Its other times are known only for the whole run, so they are left out.
    return spot._replace(
        self_ns=self_ns, total_ns=0, waiting_ns=0, waiting_for_workers_ns=0, native=()
    )


def _searchable_texts(spot: HotSpot) -> list[str]:
    names = [item["name"] for item in spot.native] + [row["name"] for row in spot.rows]
    return [spot.location, spot.function, spot.code, *names]


def _numbers(share: str, times: list[str]) -> str:
    return share.rjust(_SHARE_WIDTH) + "".join(time.rjust(_TIME_WIDTH) for time in times)


def _draw_details(summary: SummaryData, spot: HotSpot, canvas: Canvas) -> None:
    """Draw the selected line's function and native functions, and what the shares are of."""
    function = canvas.fit(spot.function, canvas.width // 2)
    rows = comma_separated(row["name"] for row in spot.rows[:3] if row["name"] != spot.function)
    rows_width = canvas.width // 2 - len("  in ")
    canvas.add()
    canvas.add((function, "bold"), (rows and "  in " + canvas.fit(rows, rows_width), "dim"))
    details = loop_verdicts.details_with_verdict(summary, spot, with_reasons=True)
    canvas.add((canvas.fit_details(details, canvas.width), ""))
    cpu_time = units.duration(hot_lines.sampled_cpu_ns(summary))
    legend = f"% CPU is self time, of {cpu_time} in all threads. {hot_lines.UNCERTAIN_NOTE}"
    canvas.add((canvas.fit_source(legend, canvas.width), "dim"))
