"""Choosing where a run's files are read: in this process, on local cores, or on a cluster."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence

from kprof.analysis.parallel.map_reduce import PartialResult, ReadFiles, Task, read_files
from kprof.tracefile.read.reader import ProgressCallback


@contextlib.contextmanager
def file_reader(jobs: int | None = None, scheduler: object = None) -> Iterator[ReadFiles]:
    """Yield a function that reads files with `jobs` processes, or through a Dask `scheduler`.

    With neither, the number of processes is chosen from the size of the trace and the free cores.
    """
    if jobs is not None:
        if isinstance(jobs, bool) or not isinstance(jobs, numbers.Integral):
            raise TypeError(f"jobs must be a number of processes, not {jobs!r}")
        if jobs < 1:
            raise ValueError(
                f"jobs must be 1 or more, not {jobs}; None chooses a number automatically"
            )
        if scheduler is not None:
            raise ValueError("jobs is for local cores, and scheduler for a cluster; give only one")
    if scheduler is not None:
        from kprof.analysis.parallel.dask import connected

        with connected(scheduler) as read:
            yield read
        return

    def read_locally(tasks: Sequence[Task], on_progress: ProgressCallback | None) -> PartialResult:
        if len(tasks) < 2:  # most traces have one file, so spare them the import below
            return read_files(tasks, on_progress)
        from kprof.analysis.parallel.local import read_on_cores

        return read_on_cores(tasks, on_progress, jobs)

    yield read_locally
