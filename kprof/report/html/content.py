"""The content that the HTML page and the notebook fragment share.

All text that comes from the profiled program passes through `display_text`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Finding, Node, SampledFunction, SampleGroup, SummaryData
from kprof.common import cutting, units
from kprof.common.text import visible
from kprof.report import hot_lines, loop_verdicts, overview, usage
from kprof.report.canvas import TAB_WIDTH
from kprof.report.phrases import (
    exit_status_text,
    notable_overhead_ns,
)
from kprof.report.tables import longest_nodes

MAX_NAME_LENGTH = 300
MAX_MESSAGE_LENGTH = 2000
_MAX_HEADLINE_SPACES = 2


class Headline(NamedTuple):
    """One of the values at the top of the report, such as the wall time."""

    label: str
    value: str
    is_error: bool = False


class TreeLine(NamedTuple):
    """A line of the call tree. `kind` is "" if it is for no single row, like "(untracked)"."""

    depth: int
    name: str
    kind: str
    calls: int | None
    unfinished: int
    total_ns: int
    self_ns: int | None
    key: RowKey | None = None  # of its row


class HotLine(NamedTuple):
    """One of the hottest lines, with its text ready to display."""

    location: str
    function: str
    source: str  # "" if it is unknown, or was left out
    details: str
    self_ns: int
    total_ns: int
    waiting_ns: int
    share: float  # of the sampled CPU time
    share_text: str


def display_text(value: object, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return `value` as text, truncated and with control characters escaped, but not HTML."""
    text = visible(str(value)[: 2 * max_length])
    return text if len(text) <= max_length else cutting.head(text, max_length - 1) + "…"


def display_fields(item: Any, *keys: str) -> dict[str, Any]:
    """Return the `display_text` of some of a dictionary's values, by key."""
    return {key: display_text(item[key]) for key in keys}


def headlines(summary: SummaryData) -> list[Headline]:
    """Return the values at the top of the report."""
    wall_ns, rows = summary["wall_ns"], summary["rows"]
    wall_label = "Time of this part" if summary["narrowing"] else "Wall time"
    items = [Headline(wall_label, units.duration(wall_ns))]
    if summary["running"]:
        items.append(Headline("Status", "still running"))
    if wall_ns and summary["unrecorded_ns"]:
        share = units.percent(summary["unrecorded_ns"] / wall_ns)
        items.append(Headline("Not recorded", share, is_error=True))
    if wall_ns and overview.untracked_title(summary) and has_tree(summary):
        items.append(Headline("Untracked", units.percent(summary["untracked_ns"] / wall_ns)))
    whole_run = ", whole run" if summary["narrowing"] else ""
    labels = ("CPU time", "Waiting for a core", "Peak RSS")
    for label, figure in zip(labels, usage.usage_totals(summary["meta"]["processes"]), strict=True):
        if figure.text:
            items.append(Headline(label + whole_run, figure.text))
    if has_tree(summary):
        items.append(Headline("Calls", f"{sum(row['calls'] for row in rows):,}"))
    if compile_ns := overview.compilation_ns(summary):
        items.append(Headline("Compiling", units.duration(compile_ns)))
    for memory in summary["memory"][:_MAX_HEADLINE_SPACES]:
        space = display_text(memory["space"], 24)
        scope = " in one process" if memory["processes"] > 1 else ""
        items.append(Headline(f"{space} peak{scope}", units.size(memory["peak_bytes"])))
    if summary["processes"] > 1:
        items.append(Headline("Processes", f"{summary['processes']:,}"))
    if len(summary["ranks"]) > 1:
        items.append(Headline("Ranks", f"{len(summary['ranks']):,}"))
    if overhead_ns := notable_overhead_ns(summary):
        items.append(Headline("Added by kprof", f"about {units.duration(overhead_ns)}"))
    if summary["dropped_events"]:
        items.append(Headline("Events dropped", f"{summary['dropped_events']:,}", is_error=True))
    if status := summary["meta"]["exit_status"]:
        items.append(Headline("Failed", exit_status_text(status), is_error=True))
    return items


def has_tree(summary: SummaryData) -> bool:
    """Whether to show the call tree. With lines and no spans, it would only say "untracked"."""
    return bool(summary["rows"] or summary["unrecorded_ns"] or not summary["lines"])


def tree_lines(summary: SummaryData, limit: int) -> list[TreeLine]:
    """Return up to `limit` of the longest nodes, depth first, then the time outside the tree."""
    roots = overview.roots(summary)
    parts = overview.compilation_parts(summary) + overview.parts_outside_tree(summary)
    return [
        *_walk(roots, longest_nodes(roots, limit)),
        *(TreeLine(0, part.name, "", part.calls, part.unfinished, part.ns, None) for part in parts),
    ]


def tree_note(summary: SummaryData) -> str:
    """Return the note under the call tree, or "" if it needs none."""
    notes = []
    if any(row["device_ns"] is not None for row in summary["rows"]):
        notes.append("These are the host's times; the device's are in the table.")
    if overview.has_overlap(summary):
        notes.append(overview.OVERLAP_NOTE)
    is_empty = not (summary["rows"] or summary["marks"] or summary["memory"] or summary["samples"])
    is_empty = is_empty and not (summary["lines"] or summary["functions"])
    if is_empty and summary["meta"]["exit_status"]:
        notes.append("No events were recorded before the program failed.")
    elif is_empty and summary["complete"]:
        advice = hot_lines.no_lines_sentence if summary["sampling"] else hot_lines.sampling_advice
        notes.append(
            f"No events were recorded. {advice(summary)} To time the program's parts exactly, "
            "annotate it with @kprof.kernel and kprof.region."
        )
    return " ".join(notes)


def hot_line(summary: SummaryData, spot: hot_lines.HotSpot) -> HotLine:
    file, colon, number = spot.location.rpartition(":")
    return HotLine(
        location=display_text(file) + colon + display_text(number),
        function=display_text(spot.function),
        source=display_text((spot.source or "")[: 2 * MAX_NAME_LENGTH].expandtabs(TAB_WIDTH)),
        details=display_text(loop_verdicts.details_with_verdict(summary, spot, with_reasons=True)),
        self_ns=spot.self_ns,
        total_ns=spot.total_ns,
        waiting_ns=spot.waiting_ns,
        share=spot.self_ns / (hot_lines.sampled_cpu_ns(summary) or 1),
        share_text=hot_lines.share_text(summary, spot.self_ns, spot.uncertain),
    )


def lines_note(summary: SummaryData, shown: Sequence[hot_lines.HotSpot]) -> str:
    """Return the note under a table of the lines `shown`."""
    notes = [hot_lines.shares_sentence(summary)]
    if any(spot.uncertain for spot in shown):
        notes.append(hot_lines.UNCERTAIN_NOTE)
    if summary["lines"] and all(line["source"] is None for line in summary["lines"]):
        notes.append(
            "This report holds no source code. To include what the trace has, use kprof report "
            "--source, or write_html(path, source=True)."
        )
    return " ".join(notes)


def notable_functions(group: SampleGroup) -> list[SampledFunction]:
    """Return the functions whose total time is at least 1% of the group's."""
    return [
        function
        for function in group["functions"]
        if function["total_ns"] * 100 >= group["sampled_ns"]
    ]


def _total_line(name: str, total_ns: int, calls: int, depth: int) -> TreeLine:
    return TreeLine(
        depth, name, kind="", calls=calls, unfinished=0, total_ns=total_ns, self_ns=None
    )


def _walk(roots: list[Node], chosen_ids: set[int]) -> Iterator[TreeLine]:
    """Yield the lines of the chosen nodes, depth first, without using Python's limited stack."""
    stack = [_sibling_lines(roots, chosen_ids, 0)]
    while stack:
        if line_and_children := next(stack[-1], None):
            line, children = line_and_children
            yield line
            stack.append(_sibling_lines(children, chosen_ids, len(stack)))
        else:
            stack.pop()


def _sibling_lines(
    nodes: list[Node], chosen_ids: set[int], depth: int
) -> Iterator[tuple[TreeLine, list[Node]]]:
    """Yield the line and the children of each chosen node, then one line for the other nodes."""
    for node in nodes:
        if id(node) in chosen_ids:
            line = TreeLine(
                depth=depth,
                name=display_text(node["name"]),
                kind=node["kind"],
                calls=node["calls"],
                unfinished=node["unfinished"],
                total_ns=node["total_ns"],
                self_ns=node["self_ns"],
                key=RowKey(node["name"], node["kind"], node["space"]),
            )
            yield line, node["children"]
    if others := [node for node in nodes if id(node) not in chosen_ids]:
        calls = sum(node["calls"] for node in others)
        total_ns = sum(node["total_ns"] for node in others)
        yield _total_line(f"({len(others):,} more)", total_ns, calls, depth), []


def suggestion_text(finding: Finding) -> str:
    """Return a finding's code, with its line breaks, or "" if it has none."""
    lines = (finding["suggestion"] or "")[:MAX_MESSAGE_LENGTH].splitlines()
    return "\n".join(display_text(line, MAX_MESSAGE_LENGTH) for line in lines)
