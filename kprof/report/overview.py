"""The lines that follow the call tree in "Where the time went", in every view.

With the tree's top level, they add up to the wall time.
"""

from typing import NamedTuple

from kprof.analysis.schema import Node, Row, SummaryData, drops_calls
from kprof.common.compiled_code import NUMBA_STARTUP

OVERLAP_NOTE = "Times are added up over threads, tasks and processes, so some of them overlap."
STARTUP, CACHE_LOADS, COMPILATION = f"({NUMBA_STARTUP})", "(loading from cache)", "(compilation)"
_MIN_OVERLAP_SHARE = 0.0005  # of the wall time; any less would be shown as 0.0%


class Part(NamedTuple):
    """A part of the wall time that belongs to no single row."""

    name: str
    ns: int  # negative for the overlap
    calls: int | None = None
    unfinished: int = 0


def roots(summary: SummaryData) -> list[Node]:
    """Return the top level of the call tree, without the compilations."""
    return [node for node in summary["tree"] if node["kind"] != "compile"]


def part_name(row: Row) -> str:
    """Return the part that a row of the kind "compile" counts for.

    A function that was compiled for some calls, and loaded from numba's cache for others, counts as
    a compilation.
    """
    if row["name"] == NUMBA_STARTUP:
        return STARTUP
    is_loaded = bool(row["cached"]) and row["cached"] == row["calls"] and not row["unfinished"]
    return CACHE_LOADS if is_loaded else COMPILATION


def compilation_ns(summary: SummaryData) -> int:
    """Return the time of the part `COMPILATION`, summed over threads."""
    return sum(part.ns for part in compilation_parts(summary) if part.name == COMPILATION)


def compilation_parts(summary: SummaryData) -> list[Part]:
    """Return the parts that stand for the compilations at the top level of the tree."""
    compile_rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    parts = []
    for name in (COMPILATION, CACHE_LOADS, STARTUP):
        if rows := [row for row in compile_rows if part_name(row) == name]:
            calls = None if name == STARTUP else sum(row["calls"] for row in rows)
            unfinished = sum(row["unfinished"] for row in rows)
            parts.append(Part(name, sum(row["self_ns"] for row in rows), calls, unfinished))
    if not parts:
        return []
    # What is left was run by a compiler, with no other span around it.
    rest_ns = summary["wall_ns"] + summary["overlap_ns"]
    rest_ns -= sum(node["total_ns"] for node in roots(summary))
    rest_ns -= sum(part.ns for part in parts + _parts_in_no_nested_span(summary))
    return [*parts, Part("(run by the compiler)", rest_ns)] if rest_ns > 0 else parts


def parts_outside_tree(summary: SummaryData) -> list[Part]:
    """Return the time that is in no node of the tree, and last the time that is in several."""
    parts = _parts_in_no_nested_span(summary)
    return [*parts, Part("(overlap)", -summary["overlap_ns"])] if has_overlap(summary) else parts


def has_overlap(summary: SummaryData) -> bool:
    """Whether the tree's times add up to more than elapsed, which `OVERLAP_NOTE` explains."""
    return summary["overlap_ns"] > summary["wall_ns"] * _MIN_OVERLAP_SHARE


def untracked_title(summary: SummaryData) -> str | None:
    """Return the name of the line for untracked time, or None with `--within`, which has none."""
    narrowing = summary["narrowing"]
    if narrowing and narrowing["within"] is not None:
        return None
    has_workers = any(process["worker"] for process in summary["meta"]["processes"])
    is_main_only = has_workers and not drops_calls(narrowing)
    return "(untracked, main process)" if is_main_only else "(untracked)"


def _parts_in_no_nested_span(summary: SummaryData) -> list[Part]:
    optional = [
        Part("(in sections only)", summary["section_only_ns"]),
        Part("(paused)", summary["paused_ns"]),
        Part("(not recorded)", summary["unrecorded_ns"]),
    ]
    parts = [part for part in optional if part.ns]
    name = untracked_title(summary)
    return [*parts, Part(name, summary["untracked_ns"])] if name else parts
