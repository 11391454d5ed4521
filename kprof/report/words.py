"""Phrases and colours that the report and the live viewer share."""

import os
import shlex

from kprof.analysis.schema import KERNEL_KINDS, Block, Memory, Row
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
