"""The text report."""

from collections.abc import Callable

from kprof.analysis.names.shorten import shortened
from kprof.analysis.schema import (
    KERNEL_KINDS,
    Finding,
    Row,
    SummaryData,
    mean_ns,
    ranked_ns,
)
from kprof.common import units
from kprof.report.canvas import Canvas
from kprof.report.text.memory import draw_memory
from kprof.report.text.notes import (
    compile_notes,
    copy_notes,
    device_notes,
    fence_notes,
    kernel_notes,
    loop_notes,
    rate_notes,
)
from kprof.report.text.ranks import draw_ranks
from kprof.report.text.repeats import draw_spread, scope_sentences
from kprof.report.text.samples import draw_samples
from kprof.report.text.table import Table, calls_text
from kprof.report.text.tree import draw_tree
from kprof.report.words import (
    ADDED_UP,
    COLOURS,
    command_text,
    ending_text,
    is_added_up,
    untracked_title,
)

TOP_KERNELS = 10
TOP_OTHERS = 5
_SEVERITY_COLOURS = {"error": "bold red", "warning": "yellow"}

_NO_PROCESS = (
    "No Python process with kprof installed was started. Install kprof in the environment that "
    "runs the program, and do not start Python with -I, -E or -S. "
    "Nor did Kokkos load kprof: an old one may need KOKKOS_PROFILE_LIBRARY set, if "
    "only to nothing."
)
_NO_EVENTS = "No events were recorded: the program called no numba function and no annotation."
_ONLY_PAUSED = "No events were recorded, and recording was paused: call kprof.resume()."
_ADVICE = (
    "To see where its time goes, name its parts:",
    "",
    "    @kprof.kernel                  # on a function that is a compute loop",
    '    with kprof.region("solve"):    # round a phase of the program',
    "",
    "Or add --sample, which finds the Python functions that spent it.",
)


def draw_report(summary: SummaryData, canvas: Canvas, top: int | None = None) -> Canvas:
    """Draw the report. `top` is the number of rows in each table."""
    summary = shortened(summary)
    rows = summary["rows"]
    canvas.names = {item["name"] for item in rows} | {mark["name"] for mark in summary["marks"]}
    _heading(summary, canvas)
    if rows or summary["samples"]:
        _overview(summary, canvas)
    elif not (summary["marks"] or summary["memory"]) and summary["complete"]:
        _explain_emptiness(summary, canvas)

    def table(title: str, kinds: tuple[str, ...], limit: int, notes: Callable[[Row], str]) -> None:
        if chosen := [row for row in rows if row["kind"] in kinds]:
            _ranking(Table(canvas, summary["wall_ns"], title, "mean"), chosen, top or limit, notes)

    table("Top kernels", KERNEL_KINDS, TOP_KERNELS, kernel_notes)
    table("Copies", ("copy",), TOP_OTHERS, copy_notes)
    table("Fences", ("fence",), TOP_OTHERS, fence_notes)
    table("Parallel loops", ("loop",), TOP_OTHERS, loop_notes)
    table("Compilation", ("compile",), TOP_OTHERS, compile_notes)
    table("Sections", ("section",), TOP_OTHERS, lambda row: "")
    draw_ranks(summary, canvas, top or TOP_KERNELS)
    draw_spread(summary, canvas, top or TOP_OTHERS)
    draw_samples(summary["samples"], canvas, top or TOP_OTHERS)
    draw_memory(summary, canvas, top or TOP_OTHERS)
    _marks(summary, canvas, top or TOP_OTHERS)
    _findings(summary["findings"], canvas, top or TOP_OTHERS)
    return canvas


def _heading(summary: SummaryData, canvas: Canvas) -> None:
    meta = summary["meta"]
    command = canvas.fit(command_text(meta["command"]), canvas.width - 7)
    canvas.add(("kprof: ", "bold"), (command, "bold"))
    facts = [f"{units.duration(summary['wall_ns'])} wall"]
    if summary["processes"] > 1:
        facts.append(f"{summary['processes']:,} processes")
    if ranks := {process["rank"] for process in meta["processes"]} - {None}:
        facts.append(units.plural(len(ranks), "rank"))
    if meta["exit_status"]:
        facts.append(ending_text(meta["exit_status"]))
    if summary["overhead_ns"] and summary["overhead_ns"] * 1000 >= summary["wall_ns"]:
        facts.append(f"kprof added about {units.duration(summary['overhead_ns'])}")
    if summary["dropped_events"]:
        facts.append(f"{summary['dropped_events']:,} events dropped")
    canvas.paragraph(", ".join(facts))
    for sentence in scope_sentences(summary):
        canvas.paragraph(sentence, "cyan")
    if not summary["complete"]:
        canvas.add(("This trace is incomplete: see the findings.", "bold red"))


def _overview(summary: SummaryData, canvas: Canvas) -> None:
    table = Table(canvas, summary["wall_ns"], "Where the time went", "self")
    roots = [node for node in summary["tree"] if node["kind"] != "compile"]
    if any(node["children"] or node["kind"] not in KERNEL_KINDS for node in roots):
        draw_tree(canvas, table, roots)
    elif roots:  # the table of kernels is about to list them
        calls = calls_text(sum(n["calls"] for n in roots), sum(n["unfinished"] for n in roots))
        table.row("(kernels)", calls, sum(node["total_ns"] for node in roots), colour="green")
    if compiled := [row for row in summary["rows"] if row["kind"] == "compile"]:
        calls = units.count(sum(row["calls"] for row in compiled))
        table.row("(compilation)", calls, sum(row["self_ns"] for row in compiled), colour="yellow")
    if summary["paused_ns"]:
        table.row("(paused)", "", summary["paused_ns"], colour="dim")
    if name := untracked_title(summary):
        table.row(name, "", summary["untracked_ns"], colour="dim")

    if any(row["device_ns"] is not None for row in summary["rows"]):
        table.note("These are the host's times; the device's are below.")
    if is_added_up(summary):
        table.note(ADDED_UP)


def _ranking(table: Table, rows: list[Row], limit: int, notes: Callable[[Row], str]) -> None:
    for row in rows[:limit]:
        colour = COLOURS.get(row["kind"], "")
        calls = calls_text(row["calls"], row["unfinished"])
        table.row(row["name"], calls, ranked_ns(row), units.duration(mean_ns(row)), colour)
        for note in filter(None, (notes(row), device_notes(row), rate_notes(row))):
            table.note(note)
    if rest := rows[limit:]:
        calls = units.count(sum(row["calls"] for row in rest))
        table.row(f"({len(rest):,} more)", calls, sum(map(ranked_ns, rest)), colour="dim")


def _marks(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if marks := summary["marks"]:
        shown = [f"{canvas.fit(mark['name'], 40)} ({mark['count']:,})" for mark in marks[:limit]]
        more = f", and {len(marks) - limit:,} more" if len(marks) > limit else ""
        canvas.add()
        canvas.paragraph(", ".join(shown) + more, lead=("Marks: ", "bold"), indent=2)


def draw_finding(finding: Finding, canvas: Canvas) -> None:
    lead = (f"{finding['code']}: ", _SEVERITY_COLOURS.get(finding["severity"], "cyan"))
    canvas.paragraph(finding["message"], lead=lead, indent=2)


def _findings(findings: list[Finding], canvas: Canvas, limit: int) -> None:
    if not findings:
        return
    canvas.add()
    canvas.add(("Findings", "bold"))
    for finding in findings[:limit]:
        draw_finding(finding, canvas)
    if len(findings) > limit:
        canvas.add((f"({len(findings) - limit:,} more: use --top or --format json)", "dim"))


def _explain_emptiness(summary: SummaryData, canvas: Canvas) -> None:
    canvas.add()
    if not summary["processes"]:
        canvas.paragraph(_NO_PROCESS)
    elif summary["paused_ns"]:
        canvas.paragraph(_ONLY_PAUSED)
    elif summary["meta"]["exit_status"]:
        canvas.paragraph("No events were recorded before the program failed.")
    else:
        canvas.paragraph(_NO_EVENTS)
        for line in _ADVICE:
            canvas.add((line, ""))
