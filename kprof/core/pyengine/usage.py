"""Measuring the process's resource usage: CPU time, wait for a core, and peak resident memory.

Linux reports the wait for a core only for each live thread. So every measurement adds what is new
in each thread to running totals, and a thread is read once more as it ends. A recording's figures
are the totals now, less those at its start. A process can end without warning, so they are written
in the file's header again and again, whenever a measurement is due.

The peak is VmHWM, since `ru_maxrss` is inherited across exec. It cannot be reset without the
program seeing that, so a recording that stays below an earlier peak knows only a lower bound.
"""

import os
import re
import sys
import threading
import time
from typing import NamedTuple

from kprof.common.clock import monotonic_ns
from kprof.tracefile.usage import UNKNOWN, Usage

# A measurement can come at any moment, and the program may have mocked these by then.
_open, _read, _close, _listdir, _cpu_count = os.open, os.read, os.close, os.listdir, os.cpu_count
if sys.platform == "linux":
    _get_affinity = os.sched_getaffinity

_MS = 10**6
# A measurement is due after a twentieth of the time so far, within these limits. Where many threads
# make it slow, the interval is lengthened, so that measuring takes a small share of the time.
_MIN_INTERVAL_NS = 10 * _MS
_MAX_INTERVAL_NS = 200 * _MS
_INTERVALS_PER_RUN = 20
_MIN_INTERVAL_PER_COST = 200
# By its CPU time, an ending thread is ignored, is read alone, or causes a whole measurement.
_MIN_ENDING_THREAD_NS = _MS // 4
_LONG_ENDING_THREAD_NS = 5 * _MS
# The wait is unknown if threads that were never read used more than this and a fifth of the CPU.
_UNSEEN_SLACK_NS = 20 * _MS


class _Totals(NamedTuple):
    """The process's running totals. `Usage` explains most of them."""

    cpu_ns: int = 0
    seen_run_ns: int = 0  # the CPU time of the threads that have been read
    wait_ns: int = 0
    delay_ns: int = 0
    weighted_threads: int = 0  # the sum of each interval's wait times its busy threads
    throttled_ns: int = 0
    peak_rss_bytes: int = 0


class Meter:
    """Measures one process. It is not thread-safe. Tests replace the folders that it reads."""

    def __init__(self, proc: str = "/proc/self", cgroups: str = "/sys/fs/cgroup") -> None:
        self._proc, self._cgroups = proc, cgroups
        self._totals = _Totals()
        self._starts: dict[int, _Totals] = {}  # by sink; in a forked child, they are all zero
        self._max_seen_rss_bytes: dict[int, int] = {}  # by sink
        self._rss_bytes = 0
        self._affinity: set[int] = set()
        self._has_schedstat = False
        # By thread: its run and wait times at its latest reading, and the parts not yet added up.
        self._read: dict[int, tuple[int, int]] = {}
        self._new: dict[int, tuple[int, int]] = {}
        self._quota: tuple[int, str] | None = None  # see `_find_quota`
        self._group_throttled_ns: int | None = None
        self._opened_ns = self._due_ns = monotonic_ns()

    def start(self, sink: int) -> None:
        """Take the measurement from which a new sink's figures count."""
        self.measure()
        self._starts[sink] = self._totals
        self._max_seen_rss_bytes[sink] = self._rss_bytes
        self._opened_ns = self._due_ns = monotonic_ns()

    def is_due(self) -> bool:
        return monotonic_ns() >= self._due_ns

    def end_thread(self) -> bool:
        """Read the calling thread as it ends. Return whether a whole measurement should follow."""
        cpu_ns = time.thread_time_ns()
        if cpu_ns < _MIN_ENDING_THREAD_NS:
            return False
        self._read_thread(threading.get_native_id())
        return cpu_ns >= _LONG_ENDING_THREAD_NS or self.is_due()

    def measure(self) -> None:
        """Bring the totals up to date."""
        start_cpu_ns = time.thread_time_ns()
        self._read_threads()
        times, self._new = list(self._new.values()), {}
        demands = [run_ns + wait_ns for run_ns, wait_ns in times]
        max_demand_ns = max(demands, default=0)
        busy_threads = sum(4 * demand_ns >= max_demand_ns for demand_ns in demands)
        waits = [wait_ns for _, wait_ns in times]
        status = _read_text(self._proc, "status")
        self._rss_bytes = _number_after(status, "VmRSS:") * 1024
        old = self._totals
        self._totals = _Totals(
            cpu_ns=time.process_time_ns(),
            seen_run_ns=old.seen_run_ns + sum(run_ns for run_ns, _ in times),
            wait_ns=old.wait_ns + sum(waits),
            delay_ns=old.delay_ns + max(waits, default=0),
            weighted_threads=old.weighted_threads + sum(waits) * busy_threads,
            throttled_ns=old.throttled_ns + self._new_throttled_ns(),
            peak_rss_bytes=_number_after(status, "VmHWM:") * 1024 or old.peak_rss_bytes,
        )
        now_ns = monotonic_ns()
        elapsed_ns = now_ns - self._opened_ns
        interval_ns = min(max(elapsed_ns // _INTERVALS_PER_RUN, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS)
        affordable_ns = (time.thread_time_ns() - start_cpu_ns) * _MIN_INTERVAL_PER_COST
        self._due_ns = now_ns + max(interval_ns, min(affordable_ns, elapsed_ns // 4))

    def share_of(self, sink: int) -> Usage:
        """Return what a sink's header should say, from the latest measurement."""
        start = self._starts.get(sink, _Totals())
        used = _Totals(*(now - then for now, then in zip(self._totals, start, strict=True)))
        unseen_ns = used.cpu_ns - used.seen_run_ns
        knows_wait = self._has_schedstat and unseen_ns <= used.cpu_ns // 5 + _UNSEEN_SLACK_NS
        seen_bytes = max(self._max_seen_rss_bytes.get(sink, 0), self._rss_bytes)
        self._max_seen_rss_bytes[sink] = seen_bytes
        peak_bytes = self._totals.peak_rss_bytes
        return Usage(
            time_ns=monotonic_ns(),
            cpu_ns=used.cpu_ns,
            wait_ns=used.wait_ns if knows_wait else UNKNOWN,
            delay_ns=used.delay_ns,
            busy_threads=round(used.weighted_threads / used.wait_ns) if used.wait_ns else 1,
            max_rss_bytes=peak_bytes if used.peak_rss_bytes > 0 else seen_bytes,
            max_rss_bound_bytes=peak_bytes,
            machine_cores=_cpu_count() or 0,
            quota_millicores=self._quota[0] if self._quota else 0,
            throttled_ns=used.throttled_ns,
            affinity=sum(1 << core for core in self._affinity),
        )

    def _read_threads(self) -> None:
        """Read the times and the affinity mask of every live thread, and forget the others."""
        if sys.platform != "linux":
            return
        try:
            ids = list(map(int, _listdir(f"{self._proc}/task")))
        except OSError:
            return
        self._affinity = set()
        for thread_id in ids:
            self._read_thread(thread_id)
            try:
                self._affinity |= _get_affinity(thread_id)
            except OSError:  # it has just ended
                continue
        self._read = {each: self._read[each] for each in ids if each in self._read}

    def _read_thread(self, thread_id: int) -> None:
        words = _read_text(self._proc, f"task/{thread_id}/schedstat").split()
        if len(words) != 3 or words[2] == "0":  # a kernel that keeps no statistics gives zeros
            return
        self._has_schedstat = True
        run_ns, wait_ns = int(words[0]), int(words[1])
        old_run_ns, old_wait_ns = self._read.get(thread_id, (0, 0))
        if run_ns < old_run_ns or wait_ns < old_wait_ns:  # a new thread has its id
            old_run_ns = old_wait_ns = 0
        new_run_ns, new_wait_ns = self._new.get(thread_id, (0, 0))
        self._new[thread_id] = new_run_ns + run_ns - old_run_ns, new_wait_ns + wait_ns - old_wait_ns
        self._read[thread_id] = run_ns, wait_ns

    def _new_throttled_ns(self) -> int:
        """Return the time for which the quota has stopped the group since the last call."""
        self._quota = self._quota or self._find_quota()
        millicores, folder = self._quota
        if not millicores:
            return 0
        text = _read_text(folder, "cpu.stat")
        total_ns = _number_after(text, "throttled_usec") * 1000
        total_ns += _number_after(text, "throttled_time")
        previous_ns, self._group_throttled_ns = self._group_throttled_ns, total_ns
        return 0 if previous_ns is None else max(total_ns - previous_ns, 0)

    def _find_quota(self) -> tuple[int, str]:
        """Return the tightest CPU quota in millicores, or 0, and its control group's folder.

        An ancestor's quota applies too. A container may have its own group at the mount's root.
        """
        quotas = []
        lines = _read_text(self._proc, "cgroup")
        for controllers, group in re.findall(r"^\d+:(.*?):(/.*)", lines, re.MULTILINE):
            if not controllers:  # version 2
                root, names = self._cgroups, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, names = f"{self._cgroups}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                folder = root + "/".join(parts[:depth])
                text = "".join(_read_text(folder, name) for name in names)
                if match := re.match(r"(\d+)\s([1-9]\d*)", text):  # not "max" or -1
                    quotas.append((int(match[1]) * 1000 // int(match[2]), folder))
        return min(quotas, default=(0, ""))


def _read_text(folder: str, name: str) -> str:
    """Return the start of a file, or "" if it cannot be read."""
    try:
        descriptor = _open(f"{folder}/{name}", os.O_RDONLY)
        try:
            return os.fsdecode(_read(descriptor, 4096))
        finally:
            _close(descriptor)
    except OSError as error:
        if error.errno is None:  # a signal handler raised it, as with a TimeoutError
            raise
        return ""


def _number_after(text: str, key: str) -> int:
    """Return the number on the line of `text` that starts with `key`, or 0."""
    words = text.partition(f"\n{key}")[2].split(maxsplit=1)
    return int(words[0]) if words else 0
