"""Opening a trace: listing its processes and launches, with their times on one clock.

Each file has times on its own host's monotonic clock ("file time"). Adding the process's `shift_ns`
gives "trace time", which is comparable across hosts.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder
from kprof.tracefile.directory.repeats import Series
from kprof.tracefile.header import MAX_TIME_NS, Header, get_typed
from kprof.tracefile.read import discover
from kprof.tracefile.read.duplicates import Duplicate
from kprof.tracefile.read.pause_log import Pauses, read_logs

_MAX_LISTED_PIDS = 3


class Process(NamedTuple):
    """One recorded process, which is to say one trace file."""

    path: str
    header: Header
    shift_ns: int  # add this to a file time to get the trace time
    # In file time; later records are left out. It is when the recording that this worker joined
    # stopped or, for a process that is `running`, the present.
    until_ns: int = MAX_TIME_NS
    trace: str = ""  # the trace folder that the file is in, or will be gathered into
    max_labels: int | None = None  # labels past this number are read as "(too many names)"
    follows_exec: bool = False  # the previous file with its `key` is of the same main process
    running: bool = False  # it is known to be still running; `present.as_of_now` sets this
    pauses: Pauses = ()  # those of `kprof pause`, in file time
    # In file time, the start of the window that is being analysed. Memory blocks from before it
    # count for the window's peak, but not among its allocations.
    window_start_ns: int = 0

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
    def was_detached(self) -> bool:
        """Whether `kprof attach` stopped recording it, wherever the program happened to be."""
        return bool(self.header.meta.get("attached")) and self.header.ending == fmt.STOPPED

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
    start_unix_ns: int = 0  # the same moment as `start_ns`, on the wall clock
    # The last time at which the program is known to have been running. It replaces a missing end.
    last_seen_ns: int = 0
    left_running: tuple[int, ...] = ()  # the pids of Python processes that outlived the program
    running: bool = False  # it is known to be still running; `present.as_of_now` sets this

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
    duplicates: tuple[Duplicate, ...] = ()  # the files and folders that would count twice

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

    @property
    def command(self) -> list[str]:
        """The command that was launched, or else that of the first process."""
        if self.launches:
            return self.launches[0].command
        meta = self.processes[0].header.meta if self.processes else {}
        return get_typed(meta, "command", list) or []

    @property
    def running(self) -> bool:
        """Whether any part of it is still running. Valid after `present.as_of_now`."""
        return any(process.running for process in self.processes) or any(
            launch.running or launch.left_running for launch in self.launches
        )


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
    logs_of = functools.cache(lambda parent: read_logs(trace_of(parent)))
    clocks = _Clocks()
    ordered = sorted(inputs.headers.items(), key=lambda item: item[1].start_unix_ns)
    processes = [
        Process(
            path,
            header,
            clocks.shift(header.meta, header.start_ns, header.start_unix_ns),
            trace=trace_of(os.path.dirname(path)),
            pauses=max(
                (log.pauses_of(header) for log in logs_of(os.path.dirname(path))), default=()
            ),
        )
        for path, header in ordered
    ]
    launches = [
        launch._replace(trace=trace_of(os.path.dirname(path)))
        for path, manifest in inputs.manifests.items()
        if (launch := _read_launch(path, manifest, clocks))
    ]
    return Run(
        _limit_workers_to_recordings(_mark_execs(processes)),
        _with_heartbeats(launches, processes),
        [*inputs.problems, *filter(None, map(_describe_cut_off, inputs.manifests.values()))],
        inputs.paths,
        inputs.series,
        duplicates=inputs.duplicates,
    )


def _mark_execs(processes: list[Process]) -> list[Process]:
    """Set `follows_exec`. A program that a main process execs is no worker, whatever it says."""
    unclosed_main_files = set()
    marked = []
    for process in processes:
        header = process.header
        token = get_typed(header.meta, "token", str)
        if (process.key, token) in unclosed_main_files:
            header = header._replace(flags=header.flags & ~fmt.FILE_WORKER)
            process = process._replace(header=header, follows_exec=True)
        if token and not process.is_worker and header.ending == fmt.RUNNING:
            unclosed_main_files.add((process.key, token))
        marked.append(process)
    return marked


def _with_heartbeats(launches: list[Launch], processes: list[Process]) -> list[Launch]:
    """Move each launch's `last_seen_ns` up to the last heartbeat in a file of its program."""
    latest: dict[object, int] = {}  # by the key of a process, and by its trace and host alone
    for process in processes:
        if process.header.heartbeat_ns is not None:
            time_ns = process.header.heartbeat_ns + process.shift_ns
            for key in (process.key, process.key[:2]):
                latest[key] = max(latest.get(key, time_ns), time_ns)
    # A command such as a shell has no file itself, but its launcher stamps those of its children.
    seen = (latest.get(launch.key, latest.get(launch.key[:2])) for launch in launches)
    return [
        launch._replace(last_seen_ns=max(launch.last_seen_ns, time_ns)) if time_ns else launch
        for launch, time_ns in zip(launches, seen, strict=True)
    ]


def _pids_in(manifest: dict[str, Any], key: str) -> tuple[int, ...]:
    pids = manifest.get(key)
    return tuple(pid for pid in pids if type(pid) is int) if isinstance(pids, list) else ()


def _describe_cut_off(manifest: dict[str, Any]) -> str | None:
    """Describe the processes that were still running when their staging folder was removed."""
    if not (pids := _pids_in(manifest, "cut_off")):
        return None
    return (
        f"The later events of {name_pids(pids)} are missing, because the program ended first, and "
        "its files were gathered then; record with --local-dir off"
    )


def name_pids(pids: Sequence[int]) -> str:
    """Return "process 12", or "processes 12, 13, 14 and 5 more"."""
    listed = ", ".join(map(str, pids[:_MAX_LISTED_PIDS]))
    if len(pids) > _MAX_LISTED_PIDS:
        listed += f" and {len(pids) - _MAX_LISTED_PIDS:,} more"
    return f"process {listed}" if len(pids) == 1 else f"processes {listed}"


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
        start_unix_ns=unix_ns,
        last_seen_ns=max(get_typed(manifest, "heartbeat_ns", int) or 0, start_ns) + shift,
        left_running=_pids_in(manifest, "left_running"),
    )


def exit_times(run: Run) -> dict[str, int | None]:
    """Return when each file's process ended, by path, as far as the rest of the run shows that.

    That is when its launcher saw it exit, or when exec replaced its program. A main process on
    another host has no heartbeat, and is taken to have been killed together with the launcher.
    """
    exits = {launch.key: launch.end_ns for launch in run.launches}
    launch_hosts = {launch.key[:2] for launch in run.launches}
    killed_ns = {
        launch.trace: launch.last_seen_ns
        for launch in run.launches
        if launch.end_ns is None and not launch.running
    }
    times: dict[str, int | None] = {}
    for process in reversed(run.processes):
        times[process.path] = exits.get(process.key)
        if not process.is_worker and process.key[:2] not in launch_hosts:
            times[process.path] = times[process.path] or killed_ns.get(process.trace)
        exits[process.key] = process.start_ns if process.follows_exec else None
    return times


def span_costs(process: Process) -> list[int] | None:
    """Return the overhead of one span, in nanoseconds, for each of `layout.ORIGINS`.

    Returns None if the process did not measure it. Each cost is limited to a second, in case the
    header is corrupt.
    """
    measured = get_typed(process.header.meta, "span_ns", dict) or {}
    costs = [get_typed(measured, origin, int) for origin in fmt.ORIGINS]
    return None if None in costs else [min(max(cost, 0), 10**9) for cost in costs]
