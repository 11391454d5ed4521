"""Opening a trace: its processes and launchers, placed on one clock."""

import functools
import os
from typing import Any, NamedTuple

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder
from kprof.tracefile.directory.repeats import Series
from kprof.tracefile.header import MAX_TIME_NS, Header, typed
from kprof.tracefile.read import discover


class Process(NamedTuple):
    path: str
    header: Header
    shift_ns: int  # add it to the file's times to get the trace's
    until_ns: int = MAX_TIME_NS  # in the file's time: when the recording that it joined stopped
    trace: str = ""  # the folder that it is in, or will be gathered into
    most_labels: int | None = None  # later ones are read as if the recorder had had no room

    @property
    def key(self) -> tuple[str, str, int | None]:
        """What its launcher knows it by. The files before and after an exec have the same."""
        return self.trace, self.host, self.header.pid

    @property
    def home(self) -> str:
        """The file's path in its trace, which is where it goes when it is gathered."""
        return os.path.join(self.trace, os.path.basename(self.path)) if self.trace else self.path

    @property
    def host(self) -> str:
        return typed(self.header.meta, "host", str) or ""

    @property
    def rank(self) -> int | None:
        rank: int | None = typed(self.header.meta, "rank", int)
        return rank

    @property
    def is_worker(self) -> bool:
        """Whether a recorded process started it. Workers often end without notice."""
        return bool(self.header.flags & fmt.FILE_WORKER)

    @property
    def start_ns(self) -> int:
        return self.header.start_ns + self.shift_ns


class Launch(NamedTuple):
    """What `kprof run` saw of the program that it started. Times are the trace's."""

    command: list[str]
    host: str
    pid: int | None
    start_ns: int
    end_ns: int | None
    exit_status: int | None
    clock_domain: str
    shift_ns: int  # what was added to its own times
    output: str | None  # the path of the copy of what the program wrote to the terminal
    trace: str = ""

    @property
    def key(self) -> tuple[str, str, int | None]:
        return self.trace, self.host, self.pid


class Run(NamedTuple):
    processes: list[Process]  # in the order that they started
    launches: list[Launch]
    problems: list[str]
    paths: tuple[str, ...] = ("",)  # of the folders and files that were read
    series: Series | None = None  # if it is one of several repeats, and stands for them
    most_labels: int | None = None  # that of each process

    def with_most_labels(self, most: int | None) -> "Run":
        processes = [process._replace(most_labels=most) for process in self.processes]
        return self._replace(processes=processes, most_labels=most)

    @property
    def path(self) -> str:
        """That of the one folder or file. For several, it is only a name for messages."""
        first, *others = self.paths
        return f"{first} (with {len(others):,} more)" if others else first

    @property
    def start_ns(self) -> int:
        """When the first process began, which is 0 in listings and exports."""
        return min((process.start_ns for process in self.processes), default=0)


def open_run(*paths: str) -> Run:
    """Read the headers of trace folders or processes' files, as one run. Of repeats, open one."""
    found = discover.find(paths)
    homes = {stage.path: os.path.dirname(stage.note) for stage in found.stages}
    trace_of = functools.cache(lambda path: os.path.realpath(homes.get(path) or path))
    clocks = _Clocks()
    ordered = sorted(found.headers.items(), key=lambda item: item[1].start_unix_ns)
    processes = [
        Process(
            name,
            header,
            clocks.shift(header.meta, header.start_ns, header.start_unix_ns),
            trace=trace_of(os.path.dirname(name)),
        )
        for name, header in ordered
    ]
    launches = [
        launch._replace(trace=trace_of(os.path.dirname(name)))
        for name, manifest in found.manifests.items()
        if (launch := _launch(name, manifest, clocks))
    ]
    return Run(_within_recordings(processes), launches, found.problems, found.paths, found.series)


def _within_recordings(processes: list[Process]) -> list[Process]:
    """A worker can outlive the `record()` block that started it, and is not told."""

    def recording(process: Process) -> tuple[str | None, ...]:
        return tuple(typed(process.header.meta, key, str) for key in ("token", "clock_domain"))

    stops = {
        recording(process): process.header.end_ns
        for process in processes
        if not process.is_worker and process.header.ending == fmt.STOPPED
    }
    limited = (
        process._replace(until_ns=stops.get(recording(process), MAX_TIME_NS))
        if process.is_worker
        else process
        for process in processes
    )
    return [process for process in limited if process.header.start_ns <= process.until_ns]


class _Clocks:
    """Monotonic clocks with different origins are tied together by the time of day."""

    def __init__(self) -> None:
        self._origins: dict[str, int] = {}

    def shift(self, facts: dict[str, Any], start_ns: int, start_unix_ns: int) -> int:
        domain = typed(facts, "clock_domain", str) or typed(facts, "host", str) or ""
        origin = self._origins.setdefault(domain, start_unix_ns - start_ns)
        return origin - next(iter(self._origins.values()))


def _launch(path: str, manifest: dict[str, Any], clocks: _Clocks) -> Launch | None:
    start_ns, unix_ns, end_ns = (
        typed(manifest, key, int) for key in ("start_ns", "start_unix_ns", "end_ns")
    )
    if start_ns is None or unix_ns is None:
        return None
    shift = clocks.shift(manifest, start_ns, unix_ns)
    return Launch(
        typed(manifest, "command", list) or [],
        typed(manifest, "host", str) or "",
        typed(manifest, "pid", int),
        start_ns + shift,
        None if end_ns is None else max(end_ns, start_ns) + shift,
        typed(manifest, "exit_status", int),
        typed(manifest, "clock_domain", str) or "",
        shift,
        folder.output_of(path, manifest),
    )


def span_costs(process: Process) -> list[int] | None:
    """Return what a span of each origin cost in this process, if that was measured."""
    measured = typed(process.header.meta, "span_ns", dict) or {}
    costs = [typed(measured, origin, int) for origin in fmt.ORIGINS]
    return None if None in costs else [min(max(cost, 0), 10**9) for cost in costs]
