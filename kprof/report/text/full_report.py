"""The text report with every table, which `--full` and `--top` print."""

from kprof.analysis.columns import Column
from kprof.analysis.schema import KERNEL_KINDS, Row, SummaryData, ranked_ns
from kprof.report import compilations, history, hot_lines, overview, tables
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, marks_text
from kprof.report.text.findings import draw_findings
from kprof.report.text.lines import draw_hottest_lines
from kprof.report.text.memory import draw_memory
from kprof.report.text.row_notes import row_notes
from kprof.report.text.samples import draw_samples
from kprof.report.text.spans import TITLE
from kprof.report.text.table import (
    ROW_HEADINGS,
    TimeLine,
    draw_time_table,
    draw_value_table,
    more_rows_line,
    part_line,
    value_width,
)
from kprof.report.text.tree import tree_lines

_MIN_NAME_WIDTH = 24  # in the table of other metrics
_MAX_MARK_WIDTH = 40
_MIN_TREE_NODES = 20


def draw_full_report(
    summary: SummaryData, canvas: Canvas, has_table: bool, top: int | None
) -> None:
    """Draw what follows the heading, with `top` rows in each table. `has_table` adds the tree."""
    limit = top or tables.FULL_ROWS
    if has_table:
        _draw_overview(summary, canvas, max(limit, _MIN_TREE_NODES))
    for title, kinds, _ in tables.RANKINGS:
        if ranked := tables.rows_to_rank(kinds, summary["rows"]):
            _draw_ranking(title, ranked, summary, canvas, limit)
    draw_value_table(compilations.signature_table(summary, limit), canvas)
    reasons = list(map(compilations.reason_text, summary["compilations"][:limit]))
    draw_value_table(compilations.compilation_table(summary, limit), canvas, notes=reasons)
    draw_extra_metrics(summary, canvas, limit)
    draw_history(summary, canvas, limit)
    draw_ranks(summary, canvas, limit)
    draw_repeats(summary, canvas, limit)
    draw_value_table(tables.process_table(summary, limit), canvas, coloured=False)
    draw_samples(summary["samples"], canvas, limit)
    draw_memory(summary, canvas, limit)
    draw_marks(summary, canvas, limit)
    draw_hottest_lines(summary, canvas, top or hot_lines.FULL_LINES)
    draw_findings(summary["findings"], canvas, limit)


def _draw_overview(summary: SummaryData, canvas: Canvas, max_nodes: int) -> None:
    """Draw the call tree, followed by the time that is outside it."""
    lines = [line for line, _ in tree_lines(overview.roots(summary), max_nodes, canvas.glyphs)]
    for part in overview.compilation_parts(summary):
        split = compilations.split_text(summary) if part.name == overview.COMPILATION else ""
        lines.append(part_line(part, "yellow")._replace(notes=[split] if split else []))
    lines += map(part_line, overview.parts_outside_tree(summary))
    draw_time_table(canvas, summary["wall_ns"], TITLE, tables.TREE_HEADINGS, lines)
    if any(row["device_ns"] is not None for row in summary["rows"]):
        canvas.paragraph(
            "These are the host's times; the device's are below.", "dim", ("  ", ""), 2
        )
    if overview.has_overlap(summary):
        canvas.paragraph(overview.OVERLAP_NOTE, "dim", ("  ", ""), 2)


def _draw_ranking(
    title: str, rows: list[Row], summary: SummaryData, canvas: Canvas, limit: int
) -> None:
    """Draw a table of the first `limit` rows, and one line for all the others."""
    columns, compile_rows = tables.main_columns(), tables.rows_to_rank(["compile"], summary["rows"])
    lines = []
    for row in rows[:limit]:
        notes = [*row_notes(row, compile_rows), *compilations.signature_notes(row)]
        if row["kind"] == "compile":
            notes += compilations.compilation_notes(summary, row["name"])
        if row["kind"] in KERNEL_KINDS:
            notes += filter(None, [hot_lines.native_functions_text(summary, row)])
        cells, colour = tables.format_cells(row, columns), COLOURS.get(row["kind"], "")
        lines.append(
            TimeLine(tables.distinct_name(row), cells, ranked_ns(row), colour, notes=notes)
        )
    if others := rows[limit:]:
        lines.append(more_rows_line(others))
    draw_time_table(canvas, summary["wall_ns"], title, ROW_HEADINGS, lines)


def draw_extra_metrics(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the `ShownIn.EXTRA` columns, in several tables if they do not fit side by side."""
    groups: list[list[Column]] = []
    remaining_width = 0
    for column in tables.extra_columns(summary["rows"]):
        width = value_width(column.heading) + 1  # a count can be one cell wider than other values
        if width > remaining_width:
            groups.append([])
            remaining_width = canvas.width - _MIN_NAME_WIDTH
        groups[-1].append(column)
        remaining_width -= width
    for columns in groups:
        draw_value_table(tables.extra_table(summary, columns, limit), canvas)


def draw_history(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    histories, notes = history.history_table(summary, limit, canvas)
    notes = [canvas.fit_details(note, canvas.width - 2) for note in notes]
    draw_value_table(histories, canvas, notes=notes)


def draw_ranks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    draw_value_table(tables.rank_table(summary, limit), canvas)
    rows = tables.rows_with_rank_statistics(summary)[:limit]
    if any(row["device_ns"] is not None for row in rows):
        canvas.add(("  These are the host's times.", "dim"))


def draw_repeats(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    draw_value_table(tables.spread_table(summary, limit), canvas, coloured=False)


def draw_marks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if marks := summary["marks"]:
        width = max(_MAX_MARK_WIDTH, canvas.text_width // 2)
        text = marks_text(marks, min(limit, tables.MAX_MARKS), lambda name: canvas.fit(name, width))
        canvas.add()
        canvas.paragraph(text, prefix=("Marks: ", "bold"), indent=2)
