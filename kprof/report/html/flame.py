"""The data for the page's flame graph."""

from collections.abc import Mapping
from typing import Any

from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.resolver import ACTIVITY_FRAMES, UNKNOWN_FRAME
from kprof.analysis.lines.stack_tree import MERGED, StackTree
from kprof.analysis.schema import SummaryData
from kprof.common import units
from kprof.common.text import short_path
from kprof.report.html.content import display_text

MAX_FRAMES = 40_000
_SAMPLED_DEPTH = 256  # the most Python frames that a sample has


def flame_data(
    summary: SummaryData, stacks: StackTree, source_ids: Mapping[str, int]
) -> dict[str, Any]:
    """Return a table of functions, and a column for each property of the tree's nodes.

    Node 0 is the root. `source_ids` numbers the files that the page has the source of.
    """
    functions: dict[Frame, int] = {}
    indexes = [
        functions.setdefault(frame._replace(line=0), len(functions)) for frame in stacks.frames
    ]
    return {
        "functions": [
            {
                "name": display_text(function.function),
                "kind": _kind(function) if index else "other",
                "file": display_text(short_path(function.file)),
                "library": display_text("" if function.file else function.library),
                "first_line": function.first_line,
                "source_id": source_ids.get(function.file),
            }
            for function, index in functions.items()
        ],
        "parent": stacks.parents,
        "function": indexes,
        "line": [frame.line for frame in stacks.frames],
        "cpu_ns": stacks.cpu_ns,
        "waiting_ns": stacks.waiting_ns,
        "note": _note(summary, stacks),
    }


def _kind(frame: Frame) -> str:
    """Return the key of a frame's colour. flame.js has the legend."""
    if frame == MERGED:
        return "merged"
    if frame == UNKNOWN_FRAME or frame in ACTIVITY_FRAMES.values():
        return "other"
    if frame.compiled:
        return "compiled"
    if frame.file:
        return "python" if frame.own else "library"
    return "native"


def _note(summary: SummaryData, stacks: StackTree) -> str:
    processes = f" of all {summary['processes']:,} processes" if summary["processes"] > 1 else ""
    notes = [
        f"Callers are above their callees. The samples of all threads{processes} are added up."
    ]
    if summary["sampling"] is None:
        notes.append("This run was sampled without lines, so numba's compiled code has no names.")
    if stacks.merged_frames:
        merged = [node for node, frame in enumerate(stacks.frames) if frame == MERGED]
        shares = [
            f"{units.percent(ns / sum(times))} of the {name}"
            for name, times in (("CPU time", stacks.cpu_ns), ("waiting", stacks.waiting_ns))
            if (ns := sum(times[node] for node in merged))
        ]
        notes.append(
            f"To keep this file small, the narrowest frames ({stacks.merged_frames:,}, with "
            f'{" and ".join(shares)}) are shown as "{MERGED.function}" under their callers, and a '
            "search cannot find them."
        )
    if max(stacks.depths()) >= _SAMPLED_DEPTH:
        notes.append(
            f"A stack over {_SAMPLED_DEPTH} frames deep has lost its outer frames, so it starts at "
            "the top without its callers."
        )
    return " ".join(notes)
