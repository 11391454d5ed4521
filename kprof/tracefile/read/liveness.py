"""Finding out whether a recorded process is still running, and what time its clock shows."""

import os
import time

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.header import MAX_TIME_NS, get_typed
from kprof.tracefile.read.run import Launch, Process

_START_SLACK_NS = 10**9  # a launcher reads the clock before it starts the program


def is_writing(process: Process) -> bool:
    """Whether the process's file may still grow. For another host, only the header can tell."""
    header = process.header
    if header.ending == fmt.STOPPED or process.until_ns < MAX_TIME_NS:
        return False
    if copy := get_typed(header.meta, "copy", dict):
        # This is a copy of a remote worker's file, so check the process that receives the data.
        expects_more = header.loss_causes & (fmt.LOSS_UNSENT | fmt.LOSS_CUT_OFF) == fmt.LOSS_UNSENT
        elsewhere = copy.get("host") != host.host_name()
        return expects_more and (
            elsewhere or is_running(get_typed(copy, "pid", int) or 0, MAX_TIME_NS)
        )
    if process.host != host.host_name():
        return header.ending == fmt.RUNNING
    domain = get_typed(header.meta, "clock_domain", str) or ""
    if domain.startswith("manual"):  # a test sets the clock, so the start time means nothing
        return is_running(header.pid, MAX_TIME_NS)
    return domain == host.clock_domain() and is_running(header.pid, header.start_ns)


def is_on_this_host(launch: Launch) -> bool:
    """Whether the launch was on this host, since its last boot."""
    return (launch.host, launch.clock_domain) == (host.host_name(), host.clock_domain())


def is_running(pid: int, since_ns: int) -> bool:
    """Whether the process that had `pid` at the monotonic time `since_ns` is still running.

    Pids are reused, so a process that started after that time does not count.
    """
    if not os.path.exists("/proc/self/stat"):
        return _pid_is_in_use(pid)
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        state, threads, start_ticks = fields[0], int(fields[17]), int(fields[19])
    except (OSError, IndexError):
        return _pid_is_in_use(pid)  # /proc may hide other users' processes
    # /proc counts from boot, including time in suspend, which the monotonic clock leaves out.
    suspended_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
    started_ns = start_ticks * 10**9 // os.sysconf("SC_CLK_TCK") - suspended_ns
    # A process whose main thread has exited shows as a zombie while its other threads still run.
    is_alive = state not in b"ZX" or threads > 1
    return is_alive and started_ns <= since_ns + _START_SLACK_NS


def now_ns(process: Process) -> int | None:
    """Return the current time in trace time, or None if a test sets the process's clock by hand."""
    header = process.header
    if header.meta.get("clock") == "manual":
        return None
    if process.host == host.host_name() and "copy" not in header.meta:
        return time.monotonic_ns() + process.shift_ns
    return process.start_ns + time.time_ns() - header.start_unix_ns


def _pid_is_in_use(pid: int) -> bool:
    """Whether any process has this pid. Where that cannot be checked, assume so."""
    if os.name != "posix":
        return True  # on Windows, `os.kill` would terminate the process
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0
