"""Reading a run that may still be going, as it is at the present moment."""

import contextlib
import os

from kprof.common import clock
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.directory.pids import is_recent, is_running
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, get_typed, read_header
from kprof.tracefile.read import liveness
from kprof.tracefile.read.run import Launch, Process, Run, open_run


def as_of_now(run: Run) -> Run:
    """Return the run with its running processes and launches marked, and ended at the present.

    What they record from now on is left out, so that every part of a report covers the same time.
    """
    if any(still_left_running(launch) != launch.left_running for launch in run.launches):
        # A process that has ended may have created its file since the run was opened.
        run = open_run(*run.paths).with_max_labels(run.max_labels)
    last_files = {process.key: process for process in run.processes}  # only these can still grow
    launches = [_launch_now(launch, last_files.get(launch.key)) for launch in run.launches]
    launched = {launch.key for launch in launches if launch.running}
    running_traces = {launch.trace for launch in launches if launch.running}

    def process_now(process: Process) -> Process:
        has_ended = process.header.ending != fmt.RUNNING or process.until_ns < MAX_TIME_NS
        if has_ended or last_files[process.key] is not process:
            return process
        if process.key in launched or _is_known_to_run(process, process.trace in running_traces):
            now_ns = liveness.now_ns(process)
            until_ns = MAX_TIME_NS if now_ns is None else now_ns - process.shift_ns
            return process._replace(running=True, until_ns=max(until_ns, process.header.start_ns))
        return process if process.is_worker else _with_final_ending(process)

    return run._replace(processes=list(map(process_now, run.processes)), launches=launches)


def still_left_running(launch: Launch) -> tuple[int, ...]:
    """Return those of the processes that outlived a launch's program that are still running."""
    if not (launch.left_running and launch.end_ns and liveness.is_on_this_host(launch)):
        return ()
    ended_ns = launch.end_ns - launch.shift_ns
    return tuple(pid for pid in launch.left_running if is_running(pid, ended_ns))


def _launch_now(launch: Launch, process: Process | None) -> Launch:
    """Return a launch as it is now. `process` is the launched program's, if it has a file."""
    if launch.end_ns is not None:
        return launch._replace(left_running=still_left_running(launch))
    if liveness.is_on_this_host(launch):
        now_ns = clock.monotonic_ns() + launch.shift_ns
        running = (
            launch.pid is not None
            and is_running(launch.pid, launch.start_ns - launch.shift_ns)
            and (process is None or _maps_its_file(process) is not False)
        )
    else:
        now_ns = launch.start_ns + clock.unix_ns() - launch.start_unix_ns
        running = launch.host != host.host_name() and is_recent(launch.last_seen_ns, now_ns)
    return launch._replace(running=True, last_seen_ns=now_ns) if running else launch


def _is_known_to_run(process: Process, launch_is_running: bool) -> bool:
    """Whether the process of a file that has no ending is known to be running."""
    if copy := get_typed(process.header.meta, "copy", dict):
        return copy.get("host") == host.host_name() and liveness.is_writing(process)
    if process.host == host.host_name():
        return liveness.is_writing(process) and bool(_maps_its_file(process))
    if (heartbeat_ns := process.header.heartbeat_ns) is not None:
        return is_recent(heartbeat_ns + process.shift_ns, liveness.now_ns(process) or 0)
    return launch_is_running and not process.is_worker


def _maps_its_file(process: Process) -> bool | None:
    """Whether the local process with that pid has this very file mapped, as its writer does.

    It is False if the file is a copy of the mapped one, and None if no such file is mapped, as when
    the pid is from a container. If that cannot be found out, it is True.
    """
    path = os.fsencode(os.path.realpath(process.path))
    try:
        inode = b"%d" % os.stat(path).st_ino
        with open(f"/proc/{process.header.pid}/maps", "rb") as file:
            lines = [line for line in file if os.path.basename(path) in line]
    except OSError:
        return True
    # The path differs in another mount namespace, and the inode may on an overlay file system.
    is_same = (line.endswith(b" " + path + b"\n") or line.split()[4] == inode for line in lines)
    return any(is_same) if lines else None


def _with_final_ending(process: Process) -> Process:
    """Read the header again, in case the process exited normally after it was first read."""
    with contextlib.suppress(TraceError):
        header = read_header(process.path)
        if header.ending != fmt.RUNNING:
            return process._replace(header=header._replace(flags=process.header.flags))
    return process
