"""Whether a process that a trace names is still there, and what its clock says now."""

import os
import time

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.header import MAX_TIME_NS, typed
from kprof.tracefile.read.run import Launch, Process

_START_SLACK_NS = 10**9  # a launcher notes the time before it starts the program


def is_writing(process: Process) -> bool:
    """Whether its file may yet grow. Of a process on another machine, only the file can tell."""
    header = process.header
    if header.ending == fmt.STOPPED or process.until_ns < MAX_TIME_NS:
        return False
    if copy := typed(header.meta, "copy", dict):
        awaited = header.loss_causes & (fmt.LOSS_UNSENT | fmt.LOSS_CUT_OFF) == fmt.LOSS_UNSENT
        elsewhere = copy.get("host") != host.host_name()
        return awaited and (elsewhere or exists(typed(copy, "pid", int) or 0, MAX_TIME_NS))
    if process.host != host.host_name():
        return header.ending == fmt.RUNNING
    domain = typed(header.meta, "clock_domain", str) or ""
    if domain.startswith("manual"):
        return exists(header.pid, MAX_TIME_NS)
    return domain == host.clock_domain() and exists(header.pid, header.start_ns)


def is_here(launch: Launch) -> bool:
    """Whether it was on this machine, since it last started."""
    return (launch.host, launch.clock_domain) == (host.host_name(), host.clock_domain())


def exists(pid: int, since_ns: int) -> bool:
    """Whether the process that had this pid at `since_ns` still runs. Pids are used again."""
    if not os.path.exists("/proc/self/stat"):
        return _takes_signals(pid)
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        state, threads, ticks = fields[0], int(fields[17]), int(fields[19])
    except (OSError, IndexError):
        return _takes_signals(pid)  # /proc may hide other users' processes
    asleep_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()
    started_ns = ticks * 10**9 // os.sysconf("SC_CLK_TCK") - asleep_ns
    return (state not in b"ZX" or threads > 1) and started_ns <= since_ns + _START_SLACK_NS


def now_ns(process: Process) -> int | None:
    """Return the present in the trace's time, unless the process's clock is held by a test."""
    header = process.header
    if header.meta.get("clock") == "manual":
        return None
    if process.host == host.host_name() and "copy" not in header.meta:
        return time.monotonic_ns() + process.shift_ns
    return process.start_ns + time.time_ns() - header.start_unix_ns


def _takes_signals(pid: int) -> bool:
    if os.name != "posix":
        return True  # there, `kill` would kill
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0
