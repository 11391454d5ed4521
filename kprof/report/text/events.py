"""A trace's events as lines of text."""

import os
from collections.abc import Iterable, Iterator

from kprof.common.text import visible
from kprof.tracefile.read.events import Entry
from kprof.tracefile.read.run import Process, Run

_DEEPEST_INDENT = 40


def event_lines(run: Run, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each event's seconds since the start, its track, and its text, indented by nesting."""
    origin_ns, labels = run.start_ns, process_labels(run)
    for entry in entries:
        seconds, ns = divmod(max(entry.event.time_ns - origin_ns, 0), 10**9)
        yield f"{seconds:4}.{ns:09}  {track_and_indent(entry, labels)}{entry.event}"


def track_and_indent(entry: Entry, labels: dict[str, str]) -> str:
    indent = "  " * min(entry.depth, _DEEPEST_INDENT)
    return f"{labels[entry.process.path]}t{entry.event.track_id:<3} {indent}"


def process_labels(run: Run) -> dict[str, str]:
    """Return, by path, what tells each process from the others. All have one width."""
    labels = {process.path: _process_label(run, process) for process in run.processes}
    if len(traces := {process.trace for process in run.processes}) > 1:  # ranks and pids recur
        above = os.path.commonpath(list(map(os.path.dirname, traces)))
        names = {trace: visible(os.path.relpath(trace, above)) for trace in traces}
        labels = {one.path: f"{names[one.trace]} {labels[one.path]}" for one in run.processes}
    width = max(map(len, labels.values()), default=0)
    return {path: label.ljust(width) for path, label in labels.items()}


def _process_label(run: Run, process: Process) -> str:
    if process.rank is not None and not process.is_worker:
        return f"rank {process.rank} "
    if len(run.processes) == 1:
        return ""
    host = f"{visible(process.host)} " if process.host != run.processes[0].host else ""
    rank = "" if process.rank is None else f"rank {process.rank} "
    return f"{rank}{host}pid {process.header.pid} "
