"""Finding out whether a process is still running, although pids are reused."""

import os
import time

_START_SLACK_NS = 10**9  # a launcher reads the clock before it starts the program
# Another host's processes cannot be checked. One counts as running if its heartbeat is this recent.
_MAX_HEARTBEAT_AGE_NS = 3 * 10**9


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
    boot_ns, now_ns = map(time.clock_gettime_ns, (time.CLOCK_BOOTTIME, time.CLOCK_MONOTONIC))
    suspended_ns = boot_ns - now_ns
    started_ns = start_ticks * 10**9 // os.sysconf("SC_CLK_TCK") - suspended_ns
    # A process whose main thread has exited shows as a zombie while its other threads still run.
    is_alive = state not in b"ZX" or threads > 1
    return is_alive and started_ns <= since_ns + _START_SLACK_NS


def is_recent(heartbeat_ns: int, now_ns: int) -> bool:
    """Whether a heartbeat shows that a process on another host is still running."""
    return abs(now_ns - heartbeat_ns) < _MAX_HEARTBEAT_AGE_NS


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
