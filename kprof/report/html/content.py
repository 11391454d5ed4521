"""What the page and the notebook's fragment both say. Users' text leaves here visible and short."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kprof.analysis.schema import Node, SampledFunction, SampleGroup, SummaryData
from kprof.common import units
from kprof.common.text import visible
from kprof.report.text.ranks import rank_lines
from kprof.report.text.repeats import spread_lines
from kprof.report.text.tree import longest_nodes
from kprof.report.words import ADDED_UP, ending_text, is_added_up, sample_title, untracked_title

LONGEST_NAME = 300
LONGEST_MESSAGE = 2000


class Fact(NamedTuple):
    label: str
    value: str
    is_bad: bool = False


class Branch(NamedTuple):
    """A line of the tree. One with no kind stands for no single row."""

    depth: int
    name: str
    kind: str
    calls: int | None
    unfinished: int
    total_ns: int
    self_ns: int | None


def shown(text: object, longest: int = LONGEST_NAME) -> str:
    text = visible(str(text)[: longest + 1])
    return text if len(text) <= longest else text[: longest - 1] + "…"


def shown_fields(item: Any, *keys: str) -> dict[str, Any]:
    return {key: shown(item[key]) for key in keys}


def facts(summary: SummaryData) -> list[Fact]:
    wall_ns, meta = summary["wall_ns"], summary["meta"]
    found = [
        Fact("Time of this part" if summary["narrowing"] else "Wall time", units.duration(wall_ns))
    ]
    if wall_ns and untracked_title(summary):
        found.append(Fact("Untracked", units.percent(summary["untracked_ns"] / wall_ns)))
    found.append(Fact("Calls", f"{sum(row['calls'] for row in summary['rows']):,}"))
    if compile_ns := sum(row["self_ns"] for row in summary["rows"] if row["kind"] == "compile"):
        found.append(Fact("Compiling", units.duration(compile_ns)))
    for memory in summary["memory"][:2]:
        found.append(Fact(f"{shown(memory['space'], 24)} peak", units.size(memory["peak_bytes"])))
    if summary["processes"] > 1:
        found.append(Fact("Processes", f"{summary['processes']:,}"))
    if len(summary["ranks"]) > 1:
        found.append(Fact("Ranks", f"{len(summary['ranks']):,}"))
    if summary["overhead_ns"] and summary["overhead_ns"] * 1000 >= wall_ns:
        found.append(Fact("Added by kprof", f"about {units.duration(summary['overhead_ns'])}"))
    if summary["dropped_events"]:
        found.append(Fact("Events dropped", f"{summary['dropped_events']:,}", True))
    if meta["exit_status"]:
        found.append(Fact("Failed", ending_text(meta["exit_status"]), True))
    return found


def branches(summary: SummaryData, most: int) -> list[Branch]:
    """Return the longest nodes, each before its children, and then the time outside the tree."""
    roots = [node for node in summary["tree"] if node["kind"] != "compile"]
    found = list(_walk(roots, longest_nodes(roots, most)))
    if compiled := [row for row in summary["rows"] if row["kind"] == "compile"]:
        calls, self_ns = (sum(row[key] for row in compiled) for key in ("calls", "self_ns"))
        found.append(Branch(0, "(compilation)", "", calls, 0, self_ns, None))
    if summary["paused_ns"]:
        found.append(Branch(0, "(paused)", "", None, 0, summary["paused_ns"], None))
    if name := untracked_title(summary):
        found.append(Branch(0, name, "", None, 0, summary["untracked_ns"], None))
    return found


def tree_note(summary: SummaryData) -> str:
    notes = []
    if any(row["device_ns"] is not None for row in summary["rows"]):
        notes.append("These are the host's times; the device's are in the table.")
    if is_added_up(summary):
        notes.append(ADDED_UP)
    is_empty = not (summary["rows"] or summary["marks"] or summary["memory"] or summary["samples"])
    if is_empty and summary["meta"]["exit_status"]:
        notes.append("No events were recorded before the program failed.")
    elif is_empty and summary["complete"]:
        notes.append(
            "No events were recorded. To see where the time goes, name the program's parts with "
            "@kprof.kernel and kprof.region, or add --sample."
        )
    return " ".join(notes)


def sampled(group: SampleGroup) -> tuple[str, list[SampledFunction]]:
    """Return a group's title, and the functions that have a hundredth of its time."""
    functions = [one for one in group["functions"] if one["total_ns"] * 100 >= group["sampled_ns"]]
    return shown(sample_title(group)), functions


def spread(summary: SummaryData, most: int) -> list[tuple[str, list[str]]]:
    return [(shown(name), figures) for name, figures in spread_lines(summary, most)]


def over_ranks(summary: SummaryData, most: int) -> list[tuple[str, list[str]]]:
    return [(shown(row["name"]), figures) for row, figures in rank_lines(summary)[:most]]


def _walk(roots: list[Node], kept: set[int]) -> Iterator[Branch]:
    """With a stack of its own, since a tree can be deeper than Python's."""

    def level(nodes: list[Node], depth: int) -> Iterator[tuple[Branch, list[Node]]]:
        for node in nodes:
            if id(node) in kept:
                figures = (node["calls"], node["unfinished"], node["total_ns"], node["self_ns"])
                yield Branch(depth, shown(node["name"]), node["kind"], *figures), node["children"]
        if rest := [node for node in nodes if id(node) not in kept]:
            calls, total_ns = (sum(node[key] for node in rest) for key in ("calls", "total_ns"))
            yield Branch(depth, f"({len(rest):,} more)", "", calls, 0, total_ns, None), []

    stack = [level(roots, 0)]
    while stack:
        if found := next(stack[-1], None):
            yield found[0]
            stack.append(level(found[1], len(stack)))
        else:
            stack.pop()
