"""Opening a trace: its processes and launchers, placed on one clock."""

import os
from typing import Any, NamedTuple

from kprof.tracefile import folder
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, Header, NewerFormatError, read_header, typed
from kprof.tracefile.series import Series, read_series


class Process(NamedTuple):
    path: str
    header: Header
    shift_ns: int  # add it to the file's times to get the trace's
    until_ns: int = MAX_TIME_NS  # in the file's time: when the recording that it joined stopped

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


class Run(NamedTuple):
    processes: list[Process]  # in the order that they started
    launches: list[Launch]
    problems: list[str]
    path: str = ""  # of the folder or file that was read
    series: Series | None = None  # if it is one of several repeats, and stands for them


def open_run(path: str) -> Run:
    """Read the headers in a trace folder, or of one process's file. Of repeats, open one."""
    if os.path.isdir(path):
        contents = folder.scan(path)
    elif os.path.isfile(path):
        contents = folder.Contents([path], {}, [], {})
    elif os.path.exists(path):
        raise TraceError(f"{path} is not a file or a folder; pass one written by `kprof run -o`")
    else:
        raise TraceError(f"{path} does not exist; record it with `kprof run -o {path} script.py`")
    for name, manifest in contents.manifests.items():
        folder.check_version(name, manifest)
    if series := read_series(contents):
        run = open_run(series.shown.path)
        strays = [f"{name} is of no repeat, and is left out" for name in contents.files]
        return run._replace(problems=run.problems + strays, series=series)
    if not contents.files and any("repeats" in one for one in contents.manifests.values()):
        raise TraceError(f"{path} holds none of its repeats; wait for the first, or record again")
    if not contents.files and not contents.manifests:
        state = "holds no kprof trace" if contents.others else "is empty"
        raise TraceError(f"{path} {state}; pass a folder written by `kprof run -o`")

    headers, problems = _read_headers(contents.files)
    problems += [f"{name} is damaged" for name in contents.others if folder.is_manifest(name)]
    expected = max((typed(m, "files", int) or 0 for m in contents.manifests.values()), default=0)
    if expected > len(contents.files):
        problems.append(
            f"{path} has {len(contents.files)} of the {expected} files that were written"
        )

    clocks = _Clocks()
    ordered = sorted(headers.items(), key=lambda item: item[1].start_unix_ns)
    processes = [
        Process(name, header, clocks.shift(header.meta, header.start_ns, header.start_unix_ns))
        for name, header in ordered
    ]
    launches = (_launch(name, manifest, clocks) for name, manifest in contents.manifests.items())
    return Run(_within_recordings(processes), list(filter(None, launches)), problems, path)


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


def _read_headers(paths: list[str]) -> tuple[dict[str, Header], list[str]]:
    headers, errors = {}, []
    for path in paths:
        try:
            headers[path] = read_header(path)
        except NewerFormatError:
            raise
        except TraceError as error:
            errors.append(error)
    if errors and not headers:
        raise errors[0]
    return headers, [str(error) for error in errors]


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
