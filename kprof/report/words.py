"""Phrases and colours that the text report, the page and the live viewer share."""

import os
import shlex

from kprof.analysis.schema import KERNEL_KINDS, Block, Memory, Row, SampleGroup, SummaryData
from kprof.common import units
from kprof.common.text import short_path

#: By the kind of a row, or of an event.
COLOURS = {
    **dict.fromkeys((*KERNEL_KINDS, "loop"), "green"),
    "region": "cyan",
    "fence": "red",
    "copy": "bright_blue",
    "memory": "bright_magenta",
    "compile": "yellow",
    "section": "magenta",
    "mark": "bold",
}


ADDED_UP = "Times are added up over threads, tasks and processes."
_SAMPLE_TITLES = {
    "untracked": "(untracked)",
    "background": "(other threads and workers, in no span)",
}


def is_added_up(summary: SummaryData) -> bool:
    """Whether the tree holds more time than passed, which needs `ADDED_UP` to explain it."""
    summed_ns = sum(node["total_ns"] for node in summary["tree"])
    return summed_ns > (summary["wall_ns"] - summary["untracked_ns"]) * 1.01


def untracked_title(summary: SummaryData) -> str | None:
    """Return None for the summary of one region, which has no time outside it."""
    if summary["narrowing"] and summary["narrowing"]["within"] is not None:
        return None
    has_workers = any(process["worker"] for process in summary["meta"]["processes"])
    return "(untracked, main process)" if has_workers else "(untracked)"


def sample_title(group: SampleGroup) -> str:
    return _SAMPLE_TITLES.get(group["kind"], group["region"] or "")


def command_text(command: list[str]) -> str:
    return shlex.join([os.path.basename(word) for word in command[:1]] + command[1:])


def row_title(row: Row) -> str:
    if row["kind"] not in (*KERNEL_KINDS, "loop"):
        return f"{row['name']} ({row['kind']})"
    return row["name"] + f" ({row['space']})" * (row["space"] not in ("Serial", "Threads"))


def ending_text(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"ended by signal {-status}"


def place_text(file: str | None, line: int | None) -> str:
    return short_path(file or "") + (f":{line}" if line else "")


def memory_text(memory: Memory, when: str) -> str:
    several = memory["processes"] > 1
    return (
        f"peak {units.size(memory['peak_bytes'])}{' in one process' * several}, "
        f"{units.size(memory['live_bytes'])} alive {when}{' in all' * several}, "
        f"{units.size(memory['allocated_bytes'])} in "
        f"{units.plural(memory['allocations'], 'allocation')}"
    )


def block_text(block: Block) -> str:
    origin = f", from {block['region']}" if block["region"] else ""
    return f"{units.size(block['bytes']):>7} at the peak: {block['name'] or '(no name)'}{origin}"
