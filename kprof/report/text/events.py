"""The text of `kprof events`: one line for each event of a trace."""

import os
from collections.abc import Iterable, Iterator

from kprof.common.text import visible
from kprof.tracefile.read.events import Entry
from kprof.tracefile.read.run import Process, Run

_MAX_INDENT_LEVELS = 40


def event_lines(run: Run, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each event's seconds since the start, its track, and its text, indented by nesting."""
    start_ns = run.start_ns
    prefixes = process_prefixes(run)
    for entry in entries:
        seconds, ns = divmod(max(entry.event.time_ns - start_ns, 0), 10**9)
        yield f"{seconds:4}.{ns:09}  {track_and_indent(entry, prefixes)}{entry.event}"


def track_and_indent(entry: Entry, prefixes: dict[str, str]) -> str:
    """Return an event's process and track, and its indent. `prefixes` is `process_prefixes`."""
    indent = "  " * min(entry.depth, _MAX_INDENT_LEVELS)
    return f"{prefixes[entry.process.path]}t{entry.event.track_id:<3} {indent}"


def process_prefixes(run: Run) -> dict[str, str]:
    """Return text that identifies each process, by its file's path, padded to a common width."""
    prefixes = {process.path: _process_prefix(run, process) for process in run.processes}
    traces = {process.trace for process in run.processes}
    if len(traces) > 1:  # different traces can have the same ranks and pids, so name the trace too
        common_folder = os.path.commonpath(list(map(os.path.dirname, traces)))
        names = {trace: visible(os.path.relpath(trace, common_folder)) for trace in traces}
        prefixes = {
            process.path: f"{names[process.trace]} {prefixes[process.path]}"
            for process in run.processes
        }
    width = max(map(len, prefixes.values()), default=0)
    return {path: prefix.ljust(width) for path, prefix in prefixes.items()}


def _process_prefix(run: Run, process: Process) -> str:
    if process.rank is not None and not process.is_worker:
        return f"rank {process.rank} "
    if len(run.processes) == 1:
        return ""
    host = f"{visible(process.host)} " if process.host != run.processes[0].host else ""
    rank = "" if process.rank is None else f"rank {process.rank} "
    return f"{rank}{host}pid {process.header.pid} "
