"""The text report that `kprof run` and `kprof report` print."""

from kprof.analysis.columns import Column
from kprof.analysis.names.shorten import shortened
from kprof.analysis.schema import KERNEL_KINDS, Finding, Row, SummaryData, ranked_ns
from kprof.common import units
from kprof.report import compilations, history, hot_lines, overview, tables, usage
from kprof.report.canvas import Canvas
from kprof.report.phrases import (
    COLOURS,
    command_text,
    exit_status_text,
    finding_text,
    folding_sentence,
    notable_overhead_ns,
    scope_sentences,
)
from kprof.report.tables import TOP_KERNELS, TOP_OTHERS
from kprof.report.text.lines import draw_hottest_lines
from kprof.report.text.memory import draw_memory
from kprof.report.text.row_notes import loop_notes, row_notes
from kprof.report.text.samples import draw_samples
from kprof.report.text.table import TimeTable, draw_value_table, value_width
from kprof.report.text.tree import draw_tree

_SEVERITY_COLOURS = {"error": "bold red", "warning": "yellow"}
_MIN_NAME_WIDTH = 24  # in the table of other metrics
_MAX_MARK_WIDTH = 40
_MIN_SPLIT_SHARE = 0.25  # of the wall time, for compilation's phases to be shown without --top
_CODE_INDENT = " " * 6
# Suggested code is there to be copied, so a long line is left to the terminal to wrap.
_MAX_CODE_WIDTH = 400

_NO_PROCESS = (
    "No Python process with kprof installed was started. Install kprof in the environment that "
    "runs the program, and do not start Python with -I, -E or -S. "
    "No Kokkos program loaded kprof either: an old Kokkos may need KOKKOS_PROFILE_LIBRARY to be "
    "set, even to an empty value."
)
_NO_EVENTS = "No events were recorded: the program called no numba function and no annotation."
_ONLY_PAUSED = (
    "No events were recorded, and recording was paused: call kprof.resume(). After `kprof pause`, "
    "run `kprof resume`."
)
_HOW_TO_ANNOTATE = (
    "To time its parts exactly, annotate it:",
    "",
    "    @kprof.kernel                  # on a function that is a compute loop",
    '    with kprof.region("solve"):    # around a phase of the program',
)


def draw_report(summary: SummaryData, canvas: Canvas, top: int | None = None) -> Canvas:
    """Draw the report on `canvas`, and return it. `top` is the number of rows in each table."""
    summary = shortened(summary)
    rows = summary["rows"]
    canvas.names = {row["name"] for row in rows} | {mark["name"] for mark in summary["marks"]}
    _draw_heading(summary, canvas)
    has_lines = bool(hot_lines.hot_spots(summary))
    if rows or summary["samples"] or summary["unrecorded_ns"]:
        _draw_overview(summary, canvas, top)
    elif not (summary["marks"] or summary["memory"] or has_lines) and summary["complete"]:
        _explain_empty_trace(summary, canvas)
    # The hottest lines need room, so tables that repeat the kernels' notes go, unless --top asks.
    merged_kinds = _kinds_shown_under_kernels(summary) if has_lines and not top else set()
    for title, kinds, default_limit in tables.RANKINGS:
        if merged_kinds.isdisjoint(kinds) and (ranked := tables.rows_to_rank(kinds, rows)):
            loops = tables.rows_to_rank(merged_kinds & {"loop"}, rows)
            _draw_ranking(title, ranked, summary, canvas, top or default_limit, loops)
    if top:
        draw_value_table(compilations.signature_table(summary, top), canvas)
        _draw_compilations(summary, canvas, top)
    _draw_extra_metrics(summary, canvas, top or TOP_KERNELS)
    histories, notes = history.history_table(summary, top or TOP_OTHERS, canvas)
    notes = [canvas.fit_details(note, canvas.width - 2) for note in notes]
    draw_value_table(histories, canvas, notes=notes)
    _draw_ranks(summary, canvas, top or TOP_KERNELS)
    draw_value_table(tables.spread_table(summary, top or TOP_OTHERS), canvas, coloured=False)
    if top:
        draw_value_table(tables.process_table(summary, top), canvas, coloured=False)
    draw_samples(summary["samples"], canvas, top or TOP_OTHERS)
    draw_memory(summary, canvas, top or TOP_OTHERS)
    _draw_marks(summary, canvas, top or TOP_OTHERS)
    draw_hottest_lines(summary, canvas, top)
    _draw_findings(summary["findings"], canvas, top or TOP_OTHERS)
    return canvas


def draw_finding(finding: Finding, canvas: Canvas, max_code_width: int = _MAX_CODE_WIDTH) -> None:
    """Draw a finding's message, and its code in lines of at most `max_code_width` cells."""
    prefix = (f"{finding['code']}: ", _SEVERITY_COLOURS.get(finding["severity"], "cyan"))
    canvas.paragraph(finding_text(finding), prefix=prefix, indent=2)
    for line in (finding["suggestion"] or "").splitlines():
        code = canvas.fit_source(line, max_code_width - len(_CODE_INDENT))
        canvas.add((_CODE_INDENT + code, "green"))


def _draw_heading(summary: SummaryData, canvas: Canvas) -> None:
    """Draw the command, the wall time, and anything unusual about the run."""
    meta = summary["meta"]
    command = canvas.fit(command_text(meta["command"]), canvas.width - len("kprof: "))
    canvas.add(("kprof: ", "bold"), (command, "bold"))
    details = [f"{units.duration(summary['wall_ns'])} wall"]
    if summary["processes"] > 1:
        details.append(f"{summary['processes']:,} processes")
    if ranks := {process["rank"] for process in meta["processes"]} - {None}:
        details.append(units.plural(len(ranks), "rank"))
    if meta["exit_status"]:
        details.append(exit_status_text(meta["exit_status"]))
    if overhead_ns := notable_overhead_ns(summary):
        details.append(f"recording events added about {units.duration(overhead_ns)}")
    if summary["dropped_events"]:
        details.append(f"{summary['dropped_events']:,} events dropped")
    canvas.paragraph(", ".join(details))
    if usage_text := usage.run_usage_text(summary):
        canvas.paragraph(usage_text)
    if shortage := usage.shortage_sentence(summary):
        canvas.paragraph(shortage, "yellow")
    for sentence in scope_sentences(summary):
        canvas.paragraph(sentence, "cyan")
    if folding := folding_sentence(summary):
        canvas.paragraph(folding, "cyan")
    if summary["running"]:
        canvas.add(("This run is still going: see the findings.", "bold yellow"))
    elif not summary["complete"]:
        canvas.add(("This trace is incomplete: see the findings.", "bold red"))


def _draw_overview(summary: SummaryData, canvas: Canvas, top: int | None) -> None:
    """Draw the call tree, followed by the time that is outside it."""
    table = TimeTable(canvas, summary["wall_ns"], "Where the time went", tables.TREE_HEADINGS)
    roots = overview.roots(summary)
    if any(node["children"] or node["kind"] not in KERNEL_KINDS for node in roots):
        draw_tree(table, roots, canvas.glyphs)
    elif roots:  # a flat list of kernels, which the next table would only repeat
        calls = tables.calls_text(
            sum(node["calls"] for node in roots), sum(node["unfinished"] for node in roots)
        )
        table.add_total("(kernels)", calls, sum(node["total_ns"] for node in roots), "green")
    for part in overview.compilation_parts(summary):
        calls = "" if part.calls is None else tables.calls_text(part.calls, part.unfinished)
        table.add_total(part.name, calls, part.ns, "yellow")
        is_notable = top or part.ns >= _MIN_SPLIT_SHARE * summary["wall_ns"]
        if part.name == overview.COMPILATION and is_notable and summary["compile_time"]:
            table.add_note(compilations.split_text(summary))
    for part in overview.parts_outside_tree(summary):
        table.add_total(part.name, "", part.ns)

    if any(row["device_ns"] is not None for row in summary["rows"]):
        table.add_note("These are the host's times; the device's are below.")
    if overview.has_overlap(summary):
        table.add_note(overview.OVERLAP_NOTE)


def _kinds_shown_under_kernels(summary: SummaryData) -> set[str]:
    """Return those of "compile" and "loop" whose every row can be a note under a top kernel."""
    rows = summary["rows"]
    kernels = tables.rows_to_rank(KERNEL_KINDS, rows)[:TOP_KERNELS]
    compiled = {kernel["name"] for kernel in kernels if kernel["compile_ns"]}
    kinds = set()
    if all(
        row["name"] in compiled
        and row["cached"] in (None, 0, row["calls"])
        and not compilations.cache_note(summary, row["name"])
        for row in tables.rows_to_rank(["compile"], rows)
    ):
        kinds.add("compile")
    loops = tables.rows_to_rank(["loop"], rows)
    if len(loops) <= TOP_OTHERS and all(
        any(loop_notes(loop, kernel) for kernel in kernels) for loop in loops
    ):
        kinds.add("loop")
    return kinds


def _draw_ranking(
    title: str, rows: list[Row], summary: SummaryData, canvas: Canvas, limit: int, loops: list[Row]
) -> None:
    """Draw a table of the first `limit` rows, and one line for all the others.

    Each of the parallel `loops` becomes a note under its kernel.
    """
    columns, compile_rows = tables.main_columns(), tables.rows_to_rank(["compile"], summary["rows"])
    table = TimeTable(canvas, summary["wall_ns"], title, [column.heading for column in columns])
    for row in rows[:limit]:
        cells = tables.format_cells(row, columns)
        colour = COLOURS.get(row["kind"], "")
        table.add_line(tables.distinct_name(row), cells, ranked_ns(row), colour)
        for note in row_notes(row, compile_rows):
            table.add_note(note)
        for note in compilations.signature_notes(row):
            table.add_note(note)
        if row["kind"] == "compile":
            for note in compilations.compilation_notes(summary, row["name"]):
                table.add_details(note)
        if row["kind"] in KERNEL_KINDS:
            notes = [note for loop in loops for note in loop_notes(loop, row)]
            for note in filter(None, [*notes, hot_lines.native_functions_text(summary, row)]):
                table.add_details(note)
    if others := rows[limit:]:
        calls = units.count(sum(row["calls"] for row in others))
        table.add_total(f"({len(others):,} more)", calls, tables.summed_ns(others))


def _draw_compilations(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the phases of the longest compilations, each with the reason for it."""
    notes = list(map(compilations.reason_text, summary["compilations"][:limit]))
    draw_value_table(compilations.compilation_table(summary, limit), canvas, notes=notes)


def _draw_extra_metrics(summary: SummaryData, canvas: Canvas, limit: int) -> None:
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


def _draw_ranks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    draw_value_table(tables.rank_table(summary, limit), canvas)
    rows = tables.rows_with_rank_statistics(summary)[:limit]
    if any(row["device_ns"] is not None for row in rows):
        canvas.add(("  These are the host's times.", "dim"))


def _draw_marks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if not (marks := summary["marks"]):
        return
    text = ", ".join(
        f"{canvas.fit(mark['name'], _MAX_MARK_WIDTH)} ({mark['count']:,})" for mark in marks[:limit]
    )
    if len(marks) > limit:
        text += f", and {len(marks) - limit:,} more"
    canvas.add()
    canvas.paragraph(text, prefix=("Marks: ", "bold"), indent=2)


def _draw_findings(findings: list[Finding], canvas: Canvas, limit: int) -> None:
    if not findings:
        return
    canvas.add()
    canvas.add(("Findings", "bold"))
    shown = tables.shown_findings(findings, limit)
    for finding in shown:
        draw_finding(finding, canvas)
    if len(findings) > len(shown):
        canvas.add((f"({len(findings) - len(shown):,} more: use --top or --format json)", "dim"))


def _explain_empty_trace(summary: SummaryData, canvas: Canvas) -> None:
    """Say why nothing was recorded, and what to do about it."""
    canvas.add()
    if not summary["processes"]:
        canvas.paragraph(_NO_PROCESS)
    elif summary["paused_ns"]:
        canvas.paragraph(_ONLY_PAUSED)
    elif summary["narrowing"]:
        canvas.paragraph("This part of the run has no events.")
    elif summary["selection"] and summary["selection"]["left_out"]:
        canvas.paragraph("No events were recorded, because the patterns left out every name.")
    elif summary["meta"]["exit_status"]:
        canvas.paragraph("No events were recorded before the program failed.")
    elif summary["sampling"]:
        canvas.paragraph(f"{_NO_EVENTS} {hot_lines.no_lines_sentence(summary)}")
        if summary["sampling"]["cpu_ns"]:
            canvas.paragraph(hot_lines.shares_sentence(summary))
    else:
        canvas.paragraph(f"{_NO_EVENTS} {hot_lines.sampling_advice(summary)}")
        for line in _HOW_TO_ANNOTATE:
            canvas.add((line, ""))
