"""The text report that `kprof run` and `kprof report` print."""

from kprof.analysis.names.shorten import short_names_for_rows, with_names_replaced
from kprof.analysis.schema import SummaryData
from kprof.common import units
from kprof.report import hot_lines, usage
from kprof.report.canvas import Canvas
from kprof.report.phrases import (
    comma_separated,
    command_text,
    exit_status_text,
    folding_sentence,
    notable_overhead_ns,
    scope_sentences,
)
from kprof.report.text.full_report import draw_full_report
from kprof.report.text.short_report import draw_short_report

SEE_MORE_IN_PYTHON = "For more: `print(summary.text(full=True))`."
_VALUES_WIDTH = 50  # what a table needs beside a name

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


def draw_report(
    summary: SummaryData,
    canvas: Canvas,
    top: int | None = None,
    full: bool = False,
    *,
    title: str | None = None,
    how_to_see_more: str | None = None,
) -> Canvas:
    """Draw the report on `canvas`, and return it. By default it fits about one screen.

    `full` asks for every table, and so does `top`, which is the number of rows in each. `title`
    replaces the command in the heading. `how_to_see_more` replaces the default's last line.
    """
    summary = _with_names_that_fit(summary, canvas.width - _VALUES_WIDTH)
    rows = summary["rows"]
    canvas.names = {row["name"] for row in rows} | {mark["name"] for mark in summary["marks"]}
    _draw_heading(summary, title or command_text(summary["meta"]["command"]), canvas)
    has_table = bool(rows or summary["samples"] or summary["unrecorded_ns"])
    has_content = has_table or summary["marks"] or summary["memory"] or hot_lines.hot_spots(summary)
    if summary["complete"] and not has_content:
        _explain_empty_trace(summary, canvas)
    if full or top:
        draw_full_report(summary, canvas, has_table, top)
    else:
        draw_short_report(summary, canvas, has_table, how_to_see_more or _more_commands(summary))
    return canvas


def _with_names_that_fit(summary: SummaryData, width: int) -> SummaryData:
    """Shorten the C++ names that are mangled, or longer than `width`."""
    names = {
        name: short
        for name, short in short_names_for_rows(summary["rows"]).items()
        if len(name) > width or not ("::" in name or "<" in name)
    }
    return with_names_replaced(summary, names) if names else summary


def _more_commands(summary: SummaryData) -> str:
    source = ", or `kprof lines TRACE` for the source" if summary["lines"] else ""
    return f"For more: `kprof report TRACE --full`{source}."


def _draw_heading(summary: SummaryData, title: str, canvas: Canvas) -> None:
    """Draw the title, the wall time, and anything unusual about the run."""
    meta = summary["meta"]
    canvas.add(("kprof: ", "bold"), (canvas.fit(title, canvas.width - len("kprof: ")), "bold"))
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
    texts = [", ".join(details), usage.run_usage_text(summary)]
    is_one_line = len(comma_separated(texts)) <= canvas.text_width and not summary["narrowing"]
    for text in [comma_separated(texts)] if is_one_line else texts:
        canvas.paragraph(text)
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
