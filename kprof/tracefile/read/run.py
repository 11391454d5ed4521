"""Opening a trace: listing its processes and launches, with their times on one clock.

Each file has times on its own host's monotonic clock ("file time"). Adding the process's `shift_ns`
gives "trace time", which is comparable across hosts.
"""

import functools
import os
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder
from kprof.tracefile.directory.repeats import Series
from kprof.tracefile.header import MAX_TIME_NS, Header, get_typed
from kprof.tracefile.read import discover


class Process(NamedTuple):
    """One recorded process, which is to say one trace file."""

    path: str
    header: Header
    shift_ns: int  # add this to a file time to get the trace time
    until_ns: int = MAX_TIME_NS  # in file time: when the recording that this worker joined stopped
    trace: str = ""  # the trace folder that the file is in, or will be gathered into
    max_labels: int | None = None  # labels past this number are read as "(too many names)"

    @property
    def key(self) -> tuple[str, str, int | None]:
        """Matches the `key` of its `Launch`. The files before and after an exec share a key."""
        return self.trace, self.host, self.header.pid

    @property
    def gathered_path(self) -> str:
        """The file's path in its trace folder. Until it is gathered, this differs from `path`."""
        return os.path.join(self.trace, os.path.basename(self.path)) if self.trace else self.path

    @property
    def host(self) -> str:
        return get_typed(self.header.meta, "host", str) or ""

    @property
    def rank(self) -> int | None:
        rank: int | None = get_typed(self.header.meta, "rank", int)
        return rank

    @property
    def is_worker(self) -> bool:
        """Whether a recorded process started it. Workers often end without closing their files."""
        return bool(self.header.flags & fmt.FILE_WORKER)

    @property
    def start_ns(self) -> int:
        """When its recording began, in trace time."""
        return self.header.start_ns + self.shift_ns


class Launch(NamedTuple):
    """What `kprof run` recorded about the program that it started. Times are in trace time."""

    command: list[str]
    host: str
    pid: int | None
    start_ns: int
    end_ns: int | None
    exit_status: int | None
    clock_domain: str
    shift_ns: int  # what was added to the manifest's times
    output: str | None  # the path of the copy of what the program wrote to the terminal
    trace: str = ""

    @property
    def key(self) -> tuple[str, str, int | None]:
        """Matches the `key` of the `Process` that was launched."""
        return self.trace, self.host, self.pid


class Run(NamedTuple):
    """The headers and manifests of one or more traces. It holds no records and no open files."""

    processes: list[Process]  # in the order that they started
    launches: list[Launch]
    problems: list[str]  # messages about files that are missing or unreadable
    paths: tuple[str, ...] = ("",)  # of the folders and files that were read
    series: Series | None = None  # all the repeats, if this run is the one shown for them
    max_labels: int | None = None  # the limit on labels that each process has

    def with_max_labels(self, limit: int | None) -> "Run":
        """Return a copy that tells at most `limit` labels apart in each process."""
        processes = [process._replace(max_labels=limit) for process in self.processes]
        return self._replace(processes=processes, max_labels=limit)

    @property
    def path(self) -> str:
        """The path that was opened. If there were several, a description of them for messages."""
        first, *others = self.paths
        return f"{first} (with {len(others):,} more)" if others else first

    @property
    def start_ns(self) -> int:
        """When the first process began, which is 0 in listings and exports."""
        return min((process.start_ns for process in self.processes), default=0)


def open_run(*paths: str) -> Run:
    """Read the headers and manifests of trace folders or trace files, as one run.

    For a trace with repeats, this opens the repeat that reports show. Raises `TraceError` if there
    is nothing to read.
    """
    inputs = discover.find(paths)
    trace_of_stage = {stage.path: os.path.dirname(stage.pointer) for stage in inputs.stages}
    trace_of = functools.cache(
        lambda parent: os.path.realpath(trace_of_stage.get(parent) or parent)
    )
    clocks = _Clocks()
    ordered = sorted(inputs.headers.items(), key=lambda item: item[1].start_unix_ns)
    processes = [
        Process(
            path,
            header,
            clocks.shift(header.meta, header.start_ns, header.start_unix_ns),
            trace=trace_of(os.path.dirname(path)),
        )
        for path, header in ordered
    ]
    launches = [
        launch._replace(trace=trace_of(os.path.dirname(path)))
        for path, manifest in inputs.manifests.items()
        if (launch := _read_launch(path, manifest, clocks))
    ]
    return Run(
        _limit_workers_to_recordings(processes),
        launches,
        inputs.problems,
        inputs.paths,
        inputs.series,
    )


def _limit_workers_to_recordings(processes: list[Process]) -> list[Process]:
    """Set each worker's `until_ns`, and leave out workers that started after that time.

    A worker can outlive the `record()` block that started it. It is not told when the block ends,
    so it continues to write.
    """

    def recording(process: Process) -> tuple[str | None, ...]:
        return tuple(get_typed(process.header.meta, key, str) for key in ("token", "clock_domain"))

    stop_times = {
        recording(process): process.header.end_ns
        for process in processes
        if not process.is_worker and process.header.ending == fmt.STOPPED
    }
    limited = (
        process._replace(until_ns=stop_times.get(recording(process), MAX_TIME_NS))
        if process.is_worker
        else process
        for process in processes
    )
    return [process for process in limited if process.header.start_ns <= process.until_ns]


class _Clocks:
    """Aligns monotonic clocks that have different origins, using the wall clock."""

    def __init__(self) -> None:
        self._origins: dict[str, int] = {}

    def shift(self, metadata: dict[str, Any], start_ns: int, start_unix_ns: int) -> int:
        """Return the offset from the clock that `metadata` names to the first clock that was seen.

        `start_ns` and `start_unix_ns` are one moment, on that clock and on the wall clock.
        """
        domain = get_typed(metadata, "clock_domain", str) or get_typed(metadata, "host", str) or ""
        origin = self._origins.setdefault(domain, start_unix_ns - start_ns)
        return origin - next(iter(self._origins.values()))


def _read_launch(path: str, manifest: dict[str, Any], clocks: _Clocks) -> Launch | None:
    """Return the launch in the manifest at `path`, or None if it records no start time."""
    start_ns, unix_ns, end_ns = (
        get_typed(manifest, key, int) for key in ("start_ns", "start_unix_ns", "end_ns")
    )
    if start_ns is None or unix_ns is None:
        return None
    shift = clocks.shift(manifest, start_ns, unix_ns)
    return Launch(
        get_typed(manifest, "command", list) or [],
        get_typed(manifest, "host", str) or "",
        get_typed(manifest, "pid", int),
        start_ns + shift,
        None if end_ns is None else max(end_ns, start_ns) + shift,
        get_typed(manifest, "exit_status", int),
        get_typed(manifest, "clock_domain", str) or "",
        shift,
        folder.output_path_of(path, manifest),
    )


def span_costs(process: Process) -> list[int] | None:
    """Return the overhead of one span, in nanoseconds, for each of `layout.ORIGINS`.

    Returns None if the process did not measure it. Each cost is limited to a second, in case the
    header is corrupt.
    """
    measured = get_typed(process.header.meta, "span_ns", dict) or {}
    costs = [get_typed(measured, origin, int) for origin in fmt.ORIGINS]
    return None if None in costs else [min(max(cost, 0), 10**9) for cost in costs]
