"""The analysis as a map and a reduce: some files give one small result, and results are merged.

Merging is exact, and its order does not matter. A result can be pickled. Its size depends on the
number of names and threads, but not of events, except that the result of a filtered analysis also
has the intervals of time that were kept.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.file_pass import FilePass, ProcessResult
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.filter.reader import FilteringReader
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.filter.window import Window, WindowReader, window_of
from kprof.analysis.schema import Narrowing, drops_calls
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import ProgressCallback, Reader
from kprof.tracefile.read.run import Process, Run, exit_times


class Task(NamedTuple):
    """One file to read, with all that reading it needs to know about the rest of its run."""

    process_index: int  # the index of the process in `run.processes`
    process: Process
    exit_ns: int | None  # see `exit_times`
    filter: Narrowing | None
    is_only_process: bool  # the run has no other
    window: Window | None = None  # the filter's, in trace time
    history_from_ns: int | None = None  # the run's start, if the rows are to have histories
    keeps_stacks: bool = False  # keep the time of each whole sampled stack, for a flame graph


class PartialResult:
    """The result of reading some of a run's files."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.results: dict[int, ProcessResult] = {}  # by process index
        self.filter_result = FilterResult()

    def merge(self, other: "PartialResult") -> None:
        """Add the result of other files. This consumes `other`."""
        rows, nodes = self.totals.merge(other.totals)
        for process_index, result in other.results.items():
            by_thread = result.by_thread.renumbered(rows, nodes)
            self.results[process_index] = result._replace(by_thread=by_thread)
        self.filter_result.merge(other.filter_result)


class ClusterError(TraceError):
    """The Dask cluster failed to read the files. The trace itself may be sound."""


#: A function that reads files, whether in this process, on other cores, or on a cluster.
ReadFiles = Callable[[Sequence[Task], ProgressCallback | None], PartialResult]


def tasks_of(run: Run, span_filter: Narrowing | None) -> list[Task]:
    """Return a task for each of a run's files."""
    exits, window = exit_times(run), window_of(run, span_filter)
    history_from_ns = None if span_filter else history_start_ns(run)
    shared = span_filter, len(run.processes) == 1, window, history_from_ns
    return [
        Task(index, process, exits.get(process.path), *shared)
        for index, process in enumerate(run.processes)
    ]


def history_start_ns(run: Run) -> int | None:
    """Return when the rows' histories begin, or None if the run's whole timeline is there."""
    return run.start_ns if any(each.header.is_folded for each in run.processes) else None


def read_files(tasks: Sequence[Task], on_progress: ProgressCallback | None = None) -> PartialResult:
    """Read files one by one in this process. `on_progress` gets the bytes read at each step."""
    keep_freed_memory()
    merged = PartialResult()
    for task in tasks:
        process_index, process, exit_ns, span_filter, is_only_process, window, *_ = task
        reader: Reader
        if span_filter and drops_calls(span_filter):
            reader = FilteringReader(process, span_filter, is_only_process, window, exit_ns)
        elif window:
            reader = WindowReader(process, window, exit_ns)
        else:
            reader = Reader(process, samples_apart=True, from_totals=True)
        file_pass = FilePass(
            reader, merged.totals, process_index, task.history_from_ns, task.keeps_stacks
        )
        for batch in reader.batches(on_progress=on_progress):
            file_pass.add(batch)
        result = file_pass.finish(exit_ns)
        if isinstance(reader, FilteringReader):
            result, filter_result = reader.finish(result)
            merged.filter_result.merge(filter_result)
        if isinstance(reader, WindowReader):
            result = reader.correct(result)
        merged.results[process_index] = result
    return merged


def keep_freed_memory() -> None:
    """Make glibc's allocator keep freed memory for reuse, by freeing one large block.

    That raises its thresholds for mapping and trimming. Otherwise it returns each batch's arrays to
    the system, and faulting them in again takes half of the analysis's time.
    """
    np.empty(16 << 20, np.uint8)
