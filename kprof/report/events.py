"""A trace's events as lines of text."""

from collections.abc import Iterable, Iterator

from kprof.events._text import visible
from kprof.tracefile.entries import Entry
from kprof.tracefile.run import Process, Run

_DEEPEST_INDENT = 40


def event_lines(run: Run, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each event's seconds since the start, its track, and its text, indented by nesting."""
    origin_ns = min((process.start_ns for process in run.processes), default=0)
    labels = {process.path: _process_label(run, process) for process in run.processes}
    width = max(map(len, labels.values()), default=0)
    for event, process, depth, *_ in entries:
        seconds, ns = divmod(event.time_ns - origin_ns, 10**9)
        track = f"{labels[process.path]:{width}}t{event.track_id:<3}"
        yield f"{seconds:4}.{ns:09}  {track} {'  ' * min(depth, _DEEPEST_INDENT)}{event}"


def _process_label(run: Run, process: Process) -> str:
    if process.rank is not None and not process.is_worker:
        return f"rank {process.rank} "
    if len(run.processes) == 1:
        return ""
    host = f"{visible(process.host)} " if process.host != run.processes[0].host else ""
    return f"{host}pid {process.header.pid} "
