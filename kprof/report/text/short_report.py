"""The default text report, whose sections share a budget of lines.

Each section can be drawn at several sizes, such as a number of rows. All start at their smallest,
and then grow in order of importance for as long as the report fits. The smallest sizes, which
include every kind of warning, are drawn even if they exceed the budget.
"""

from collections.abc import Callable
from functools import partial

from kprof.analysis.schema import SummaryData
from kprof.report import hot_lines, tables
from kprof.report.canvas import Canvas, Segment
from kprof.report.text import full_report
from kprof.report.text.findings import draw_main_findings, has_another_major_finding
from kprof.report.text.lines import draw_main_lines
from kprof.report.text.memory import draw_memory_briefly
from kprof.report.text.samples import draw_top_functions
from kprof.report.text.spans import SpanTable

MAX_LINES = 40  # of the whole report
_MIN_NODES = 3
_FEW_NODES = 8  # a tree of up to this many is shown whole, even if some are minor
_MAX_NODES = 20


class _Section:
    """A part of the report, and its lines at its current size. At size 0 it may be left out."""

    def __init__(self, draw: Callable[[Canvas, int], None], size: int, canvas: Canvas) -> None:
        self._draw = draw
        self._canvas = canvas
        self._size = size
        self.lines = self._lines_at(size)

    def grow(self, max_size: int, spare_lines: int) -> None:
        """Take the largest size up to `max_size` that needs at most `spare_lines` more lines."""
        for size in range(max_size, self._size, -1):
            lines = self._lines_at(size)
            if len(lines) <= len(self.lines) + max(spare_lines, 0):
                self._size, self.lines = size, lines
                return

    def _lines_at(self, size: int) -> list[list[Segment]]:
        scratch = self._canvas.blank_copy()
        self._draw(scratch, size)
        return scratch.lines


def draw_short_report(summary: SummaryData, canvas: Canvas, has_table: bool, footer: str) -> None:
    """Draw what follows the heading. `has_table` asks for the table of spans."""
    table = SpanTable(summary)

    def section(draw: Callable[[SummaryData, Canvas, int], None], size: int) -> _Section:
        return _Section(partial(draw, summary), size, canvas)

    spans = _Section(table.draw if has_table else lambda *_: None, _MIN_NODES, canvas)
    device = _Section(table.draw_device_rows, 2, canvas)
    metrics = section(full_report.draw_extra_metrics, 1)
    history = section(_optional(full_report.draw_history), 0)
    ranks = section(full_report.draw_ranks, 1)
    repeats = section(full_report.draw_repeats, 0)
    functions = section(draw_top_functions, 2)
    memory = section(draw_memory_briefly, 1)
    marks = section(_optional(full_report.draw_marks), 0)
    lines = section(draw_main_lines, 1)
    findings = section(draw_main_findings, 0)
    sections = [spans, device, metrics, history, ranks, repeats, functions, memory, marks]
    sections += [lines, findings]

    ending = canvas.blank_copy()
    if has_table or any(each.lines for each in sections):
        ending.paragraph(footer, "dim")
    nodes = min(max(table.major_node_count(), _FEW_NODES), _MAX_NODES)
    steps = [
        (spans, 5),
        (findings, 1 if has_another_major_finding(summary) else 0),
        (lines, 2),
        (device, 4),
        (lines, 3),
        (spans, _FEW_NODES),
        *((each, 3) for each in (functions, memory, ranks, repeats, metrics)),
        (history, 2),
        (lines, hot_lines.TOP_LINES),
        (findings, 2),
        (spans, nodes),
        (device, tables.TOP_KERNELS),
        *((each, tables.TOP_OTHERS) for each in sections if each not in (spans, device, lines)),
    ]
    available = MAX_LINES - len(canvas.lines) - len(ending.lines)
    for growing, size in steps:
        growing.grow(size, available - sum(len(each.lines) for each in sections))
    for each in sections:
        canvas.lines += each.lines
    if ending.lines and len(canvas.lines) + len(ending.lines) < MAX_LINES:
        canvas.add()
    canvas.lines += ending.lines


def _optional(
    draw: Callable[[SummaryData, Canvas, int], None],
) -> Callable[[SummaryData, Canvas, int], None]:
    """Return a function that draws as `draw` does, but draws nothing at size 0."""
    return lambda summary, canvas, size: draw(summary, canvas, size) if size else None
