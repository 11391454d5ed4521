"""Phrases and colours that the text report, the HTML page and the live viewer share."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from kprof.analysis.schema import (
    KERNEL_KINDS,
    Block,
    Finding,
    Mark,
    Memory,
    Narrowing,
    RecordedSelection,
    Row,
    SampleGroup,
    SummaryData,
    drops_calls,
)
from kprof.common import cutting, units
from kprof.common.text import location_text
from kprof.tracefile.read.missing_timeline import MissingTimeline
from kprof.tracefile.selection import Selection

#: The terminal colour for each kind of row or event.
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

_MAX_LEFT_OUT_NAMES = 4
_MAX_NAME_LENGTH = 40
_MAX_KERNEL_WORDS = 5  # of a notebook kernel's command line, up to its module's name
_SAMPLE_TITLES = {
    "untracked": "(main thread, in no span)",
    "background": "(other threads and workers, in no span)",
}


def comma_separated(texts: Iterable[str]) -> str:
    """Join the texts that are not empty."""
    return ", ".join(text for text in texts if text)


def notable_overhead_ns(summary: SummaryData) -> int:
    """Return the overhead of recording if it is at least 0.1% of the wall time, and else 0."""
    overhead_ns = summary["overhead_ns"] or 0
    return overhead_ns if overhead_ns * 1000 >= summary["wall_ns"] else 0


def filter_sentence(narrowing: Narrowing) -> str:
    """Describe the filter: its window, `--within` and `--skip-first`."""
    sentences = [_calls_sentence(narrowing)] if drops_calls(narrowing) else []
    if "from_ns" in narrowing:
        to_ns = narrowing.get("to_ns")
        end = "the end" if to_ns is None else units.exact_duration(to_ns)
        start = units.exact_duration(narrowing["from_ns"])
        sentences.insert(0, f"From {start} to {end} of the run, with spans clipped to that.")
    return " ".join(sentences)


def _calls_sentence(narrowing: Narrowing) -> str:
    region, skipped = narrowing["within"], narrowing["skip_first"]
    calls = "call" if skipped == 1 else f"{skipped:,} calls"
    if region is None:
        return f"Without the first {calls} of each row."
    return f'Within "{region}", without its first {calls}.' if skipped else f'Within "{region}".'


def selection_flags(selection: RecordedSelection | None) -> str:
    """Return the `--only` and `--exclude` flags that a run was recorded with, or ""."""
    if selection is None:
        return ""
    return Selection(tuple(selection["only"]), tuple(selection["exclude"])).as_flags()


def selection_sentence(selection: RecordedSelection) -> str:
    """Say which patterns a run was recorded with, and which names those left out."""
    flags = selection_flags(selection)
    if not (names := selection["left_out"]):
        return f"Recorded with {flags}, which left nothing out."
    listed = ", ".join(f'"{_shortened(name)}"' for name in names[:_MAX_LEFT_OUT_NAMES])
    others = " and others" if len(names) > _MAX_LEFT_OUT_NAMES else ""
    return (
        f"Recorded with {flags}, which left out {listed}{others}. That time counts for the span "
        "around it, or as untracked."
    )


def _shortened(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{cutting.head(name, _MAX_NAME_LENGTH)}..."


def scope_sentences(summary: SummaryData) -> list[str]:
    """Return sentences that say which repeat and which part of it the summary describes."""
    sentences = []
    narrowing, repeats = summary["narrowing"], summary["repeats"]
    for repeat in repeats:
        if repeat["shown"]:
            sentence = f"Results are from one run: repeat {repeat['number']} of {len(repeats)}"
            if repeat["exit_status"] == 0:
                wall_time = "the whole run's wall time" if narrowing else "wall time"
                sentence += f", the median by {wall_time}"
            sentences.append(f"{sentence}.")
    if selection := summary["selection"]:
        sentences.append(selection_sentence(selection))
    if narrowing:
        sentences.append(f"{filter_sentence(narrowing)} Wall time and shares are of that part.")
    return sentences


def folding_sentence(summary: SummaryData) -> str:
    """Say which part of the timeline has been folded into totals, or return "" if none has."""
    folding = summary["folding"]
    if folding is None or folding["timeline_from_ns"] == 0:
        return ""
    missing = MissingTimeline(folding["totals_only"], folding["timeline_from_ns"])
    if missing.totals_only:
        return f"{missing.message}."
    spans = units.plural(summary["folded_spans"], "folded span")
    return f"{missing.message}. This report includes the {spans}."


def sample_title(group: SampleGroup) -> str:
    return _SAMPLE_TITLES.get(group["kind"], group["region"] or "")


def command_text(command: list[str]) -> str:
    """Return a command as a shell would take it, without the program's folder."""
    if "ipykernel_launcher" in " ".join(command[:_MAX_KERNEL_WORDS]):  # its arguments say nothing
        return "a Jupyter notebook"
    return shlex.join([os.path.basename(program) for program in command[:1]] + command[1:])


def row_title(row: Row) -> str:
    """Return a row's name, followed by its kind or space unless it is a kernel on the CPU."""
    if row["kind"] not in (*KERNEL_KINDS, "loop"):
        return f"{row['name']} ({row['kind']})"
    if row["space"] not in ("Serial", "Threads"):
        return f"{row['name']} ({row['space']})"
    return row["name"]


def rates_text(row: Row) -> str:
    """Return a row's GB/s and GFLOP/s, or "" if it has neither."""
    rates = ((row["gb_per_s"], "GB/s"), (row["gflop_per_s"], "GFLOP/s"))
    text = ", ".join(units.rate(value, unit) for value, unit in rates if value)
    if text and row["device_ns"] is not None:
        return f"{text} on the device"
    if text and row["threads"] > 1:
        return f"{text} for each thread"
    return text


def exit_status_text(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"ended by signal {-status}"


def finding_text(finding: Finding) -> str:
    """Return a finding's message, followed by its place and its saving if it has them."""
    text = finding["message"]
    place = location_text(finding["file"], finding["line"])
    is_in_message = re.search(rf"(?<!\w){re.escape(place)}(?!\d)", text)
    notes = ["" if is_in_message else place, saving_text(finding)]
    return f"{text} ({comma_separated(notes)})" if any(notes) else text


def saving_text(finding: Finding) -> str:
    saving_ns = finding["saving_ns"]
    return f"could save up to {units.duration(saving_ns)}" if saving_ns else ""


def marks_text(marks: Sequence[Mark], limit: int, fit: Callable[[str], str]) -> str:
    """List the first `limit` marks with their counts. `fit` shortens a name."""
    text = ", ".join(
        f"{fit(mark['name'])} ({units.plural(mark['count'], 'time')})" for mark in marks[:limit]
    )
    return f"{text}, and {len(marks) - limit:,} more" if len(marks) > limit else text


def loop_split_text(row: Row, name: str = "loop") -> str:
    """Say how much of a parallel loop's elapsed time its workers were idle, and why.

    `name` is what to call the loop, such as "loop at line 19".
    """
    total_ns = row["total_ns"]
    if not total_ns or row["launch_ns"] is None:
        return ""
    parts = {
        "imbalance": row["imbalance_ns"] or 0,
        "preempted": row["preempted_ns"] or 0,
        "launching and joining": row["launch_ns"],
    }
    causes = comma_separated(
        f"{ns / total_ns:.0%} {cause}"
        for cause, ns in sorted(parts.items(), key=lambda part: -part[1])
        if ns * 100 >= total_ns
    )
    idle = f"workers idle for {sum(parts.values()) / total_ns:.0%} of the {name}"
    return f"{idle}: {causes}" if causes else idle


def memory_text(memory: Memory, running: bool) -> str:
    """Describe one memory space. `running` says whether the program is still running."""
    peak = f"peak {units.size(memory['peak_bytes'])}"
    if memory["processes"] > 1:
        peak += " in one process"
    when = "now" if running else "at the end"
    if memory["live_bytes"] is None:
        return (
            f"{peak} and {units.size(memory['allocated_bytes'])} in "
            f"{units.plural(memory['allocations'], 'allocation')} before recording stopped; what "
            f"is alive {when} is unknown"
        )
    live = f"{units.size(memory['live_bytes'])} alive {when}"
    if memory["processes"] > 1:
        live += " in all"
    allocations = units.plural(memory["allocations"], "allocation")
    return f"{peak}, {live}, {units.size(memory['allocated_bytes'])} in {allocations}"


def block_text(block: Block, label: str = "at the peak") -> str:
    """Describe memory that was live at the peak, or with another `label`, an allocation site."""
    origin = f", from {block['region']}" if block["region"] else ""
    return f"{units.size(block['bytes']):>7} {label}: {block['name'] or '(no name)'}{origin}"
