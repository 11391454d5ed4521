"""The unit of analysis: some files in, one small result out. Results merge exactly, in any order.

A result is plain data that can be pickled. Its size follows the names and threads, not the events;
only a narrowed one also has the stretches of time that were kept.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.file_pass import FilePass, ProcessResult
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.filter.reader import FilteringReader
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.schema import Narrowing
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import Advance, Reader
from kprof.tracefile.read.run import Process, Run


class Task(NamedTuple):
    """All that reading one file needs to know of the rest of its run."""

    place: int  # in `run.processes`
    process: Process
    exit_ns: int | None
    narrowing: Narrowing | None
    alone: bool


class PartialResult:
    """What some of a run's files hold."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.results: dict[int, ProcessResult] = {}  # by place
        self.part = FilterResult()

    def merge(self, other: "PartialResult") -> None:
        """Add the result of other files, which is used up."""
        numbers = self.totals.merge(other.totals)
        for place, life in other.results.items():
            self.results[place] = life._replace(by_thread=life.by_thread.renumbered(*numbers))
        self.part.merge(other.part)


class ClusterError(TraceError):
    """Those who were to read the files could not. It says nothing of the trace."""


#: Reads files somewhere: here, on other cores, or on a cluster.
Read = Callable[[Sequence[Task], Advance | None], PartialResult]


def tasks_of(run: Run, narrowing: Narrowing | None) -> list[Task]:
    exits, alone = exit_times(run), len(run.processes) == 1
    return [
        Task(place, process, exits.get(process.path), narrowing, alone)
        for place, process in enumerate(run.processes)
    ]


def read_files(tasks: Sequence[Task], advance: Advance | None = None) -> PartialResult:
    keep_freed_memory()
    result = PartialResult()
    for place, process, exit_ns, narrowing, alone in tasks:
        reader = FilteringReader(process, narrowing, alone) if narrowing else Reader(process)
        reading = FilePass(reader, result.totals, place)
        for batch in reader.batches(advance=advance):
            reading.add(batch)
        result.results[place] = life = reading.finish(exit_ns)
        if isinstance(reader, FilteringReader):
            result.results[place], part = reader.whole(life, exit_ns)
            result.part.merge(part)
    return result


def keep_freed_memory() -> None:
    # Freeing one large block tells glibc to keep freed memory. Otherwise it returns each batch's
    # arrays to the system, and faulting them in again takes half of the time.
    np.empty(16 << 20, np.uint8)


def exit_times(run: Run) -> dict[str, int | None]:
    """Return, by the path of its last file, when a launcher saw each process end."""
    exits = {launch.key: launch.end_ns for launch in run.launches}
    last = {process.key: process.path for process in run.processes}
    return {path: exits.get(key) for key, path in last.items()}
