"""Pausing and resuming the recording of a running job, on this host.

kprof/tracefile/pauses.py describes the files. No process is contacted: each reads a flag in its own
trace file's header.
"""

import contextlib
import fcntl
import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from kprof.common import clock
from kprof.common.files import open_private
from kprof.common.units import duration
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.repeats import read_series
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.pause_log import PauseLog, read_log
from kprof.tracefile.read.present import as_of_now
from kprof.tracefile.read.run import Process, Run, open_run


class Outcome(NamedTuple):
    """What a pause or a resume reached, and what it did not."""

    processes: int  # those that have a trace file; the others follow too
    other_hosts: list[str]
    older_pids: list[int]  # workers with a kprof that cannot be paused from outside
    dask_workers: int  # those that send their records through the scheduler
    later_repeats: int  # those of `--repeat` that are still to start
    paused_ns: int = 0  # after a resume, how long the pause was


class _Job:
    """The part of a trace's run that is going on this host. `verb` is "pause" or "resume"."""

    def __init__(self, trace: str, verb: str) -> None:
        self.trace, self._verb = trace, verb
        self.folder, self._later_repeats = _running_folder(trace)
        host_label = os.path.basename(host.file_prefix(self.folder))
        self.marker = pauses.marker_path(self.folder, host_label)
        self.log_path = pauses.log_path(self.folder, host_label)
        self.refresh()
        self._check()

    def refresh(self) -> None:
        """List the running processes again."""
        self._run = as_of_now(open_run(self.folder))
        running = [process for process in self._run.processes if process.running]
        self._copies = [process for process in running if "copy" in process.header.meta]
        self._local = [p for p in running if p.host == host.host_name() and p not in self._copies]
        self.processes = [p for p in self._local if p.header.pause_flag is not None]
        self._launches = [
            launch
            for launch in self._run.launches
            if launch.running and liveness.is_on_this_host(launch)
        ]

    def _check(self) -> None:
        """Raise `TraceError` unless there is something here to pause or resume."""
        trace, verb = self.trace, self._verb
        if not (self._local or self._launches):
            if hosts := self._other_hosts():
                raise TraceError(
                    f"{trace} is being recorded on {', '.join(hosts)}, and not on "
                    f"{host.host_name()}; run `kprof {verb}` there"
                )
            raise TraceError(
                f"the job that recorded {trace} has ended, so there is nothing to {verb}; read it "
                f"with `kprof report {shlex.quote(trace)}`"
            )
        for process in self._local:
            if process.header.pause_flag is None and not (process.is_worker and self.processes):
                raise TraceError(
                    f"{trace} is being recorded by an older kprof, which cannot be paused from "
                    "outside; start the job again with this version, or call kprof.pause() in it"
                )

    def _other_hosts(self) -> list[str]:
        """Return the other hosts on which the job may be running."""
        hosts = {launch.host for launch in self._run.launches if launch.running}
        hosts |= {p.host for p in self._run.processes if _may_run_elsewhere(p, self._run)}
        if self._run.running or not self._run.launches:
            hosts |= {stage.host for stage in folder.scan(self.folder).stages}
        return sorted(hosts - {host.host_name()})

    @property
    def pids(self) -> list[int]:
        """The pids of the launched programs, and then of the main processes and the workers."""
        processes = sorted(self.processes, key=lambda process: process.is_worker)
        launched = [launch.pid for launch in self._launches if launch.pid]
        return list(dict.fromkeys(launched + [process.header.pid for process in processes]))

    @property
    def is_paused(self) -> bool:
        flags = (process.header.pause_flag for process in self.processes)
        return any(flags) or pauses.marker_says_paused(self.marker)

    @property
    def start_ns(self) -> int:
        """When the first of its running parts started, on this host's clock."""
        starts = [launch.start_ns - launch.shift_ns for launch in self._launches]
        return min(starts + [process.header.start_ns for process in self.processes])

    def read_log(self) -> PauseLog:
        empty = PauseLog(host.host_name(), host.clock_domain())
        log = read_log(self.log_path)
        return log if log and log.clock_domain == empty.clock_domain else empty

    def write_log(self, log: PauseLog) -> None:
        log.write(self.log_path)
        self.give_to_owner(self.log_path)

    def give_to_owner(self, path: str) -> None:
        """Under sudo, make a new file the trace owner's, whose job and commands must read it."""
        if os.geteuid() == 0:
            owner = os.stat(self.folder)
            with contextlib.suppress(PermissionError):  # a network file system may forbid it
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)

    def set_flags(self, paused: bool) -> None:
        """Set the pause flag of each running process, including any that has just made its file."""
        self.refresh()
        count = len(self.read_log().pauses).to_bytes(4, "little")
        for process in self.processes:
            with contextlib.suppress(FileNotFoundError):  # it has ended, and its file was gathered
                descriptor = os.open(process.path, os.O_WRONLY | os.O_NOFOLLOW)
                try:
                    offset = pauses.flag_offset(process.header.header_size)
                    os.pwrite(descriptor, count, offset + fmt.PAUSE_COUNT_OFFSET)
                    os.pwrite(descriptor, bytes([paused]), offset)
                finally:
                    os.close(descriptor)

    def outcome(self, paused_ns: int = 0) -> Outcome:
        older = [process.header.pid for process in self._local if process not in self.processes]
        hosts, dask_workers = self._other_hosts(), len(self._copies)
        return Outcome(
            len(self.processes), hosts, older, dask_workers, self._later_repeats, paused_ns
        )


def _may_run_elsewhere(process: Process, run: Run) -> bool:
    """Whether a file is of a process on another host that is not known to have ended."""
    header = process.header
    if "copy" in header.meta or process.is_worker or header.ending != fmt.RUNNING:
        return False
    return process.running or not run.launches  # without a launcher, it has no heartbeat


def _running_folder(trace: str) -> tuple[str, int]:
    """Return the folder that a job writes, and the number of repeats that are still to start.

    The folder is the trace's own, or that of its latest repeat.
    """
    if os.path.isfile(trace):
        raise TraceError(f"{trace} is a file; give the folder of the whole trace")
    open_run(trace)  # it explains a path that is not a trace
    series = read_series(folder.scan(trace))
    if series is None:
        return trace, 0
    return series.repeats[-1].path, max(series.planned - len(series.repeats), 0)


@contextlib.contextmanager
def _exclusive_job(trace: str, verb: str) -> Iterator[_Job]:
    """Yield a trace's job, while no other of these commands on this host acts on it."""
    try:
        job = _Job(trace, verb)
        with open(f"{job.marker}.lock", "a", opener=open_private) as lock:
            job.give_to_owner(lock.name)
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            job.refresh()
            yield job
    except PermissionError:
        raise TraceError(f"cannot write in {trace}; run this as the user who owns it") from None
    except OSError as error:
        raise TraceError(
            f"cannot write in {trace}: {error.strerror}; fix that, and retry"
        ) from None


def pause(trace: str) -> Outcome:
    """Pause the job that is recording `trace`. Raises `TraceError` if that is not possible."""
    with _exclusive_job(trace, "pause") as job:
        log = job.read_log()
        if job.is_paused:
            since = clock.monotonic_ns() - log.pauses[-1][0] if log.is_open else None
            state = f"was paused {duration(since)} ago" if since else "is paused already"
            raise TraceError(f"{trace} {state}; end that with `kprof resume {shlex.quote(trace)}`")
        log = log.with_resume(job.start_ns)  # an earlier job in this folder ended while paused
        try:
            with open(job.marker, "w", opener=open_private) as marker:
                marker.write(" ".join(map(str, job.pids)))
            job.give_to_owner(job.marker)
            job.set_flags(True)
            # The time comes last here and first in `resume`, so that no span begins in the pause.
            job.write_log(log.with_pause(clock.monotonic_ns()))
        except BaseException:  # a pause that is not in the log would read as untracked time
            _clear(job)
            raise
        return job.outcome()


def resume(trace: str) -> Outcome:
    """End the pause of the job that is recording `trace`. Raises `TraceError` if there is none."""
    with _exclusive_job(trace, "resume") as job:
        if not job.is_paused:
            raise TraceError(
                f"{trace} is not paused by `kprof pause`; a pause from --start-paused or "
                "kprof.pause() ends only when the program calls kprof.resume()"
            )
        log, now_ns = job.read_log(), clock.monotonic_ns()
        job.write_log(log.with_resume(now_ns))
        _clear(job)
        return job.outcome(now_ns - log.pauses[-1][0] if log.is_open else 0)


def _clear(job: _Job) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(job.marker)
    job.set_flags(False)
