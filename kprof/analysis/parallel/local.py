"""Reading files on several of this machine's cores.

The caller may be a user's program, with threads, MPI, a GPU and no `__main__` guard. So it is
neither forked nor imported again: each helper is a fresh Python that imports only kprof. The caller
reads too, from the start, and reads whatever a helper fails to.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from kprof.analysis.parallel.map_reduce import PartialResult, Task, read_files
from kprof.analysis.parallel.shards import build, cost_of, lots_of
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.reader import Advance

MOST_BY_DEFAULT = 16  # a login node has hundreds of cores, and other users
# Half as much again as is read in the time that one takes to start.
_WORTH_A_HELPER = (384 if scan else 48) << 20
# A container may see all of a machine's cores, and have the time of a few: a quota and its period.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUP, _LOAD = "/sys/fs/cgroup", "/proc/loadavg"
_LOTS_EACH = 16
_WORTH_TELLING = 4 << 20
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def read_on_cores(
    tasks: Sequence[Task], advance: Advance | None, jobs: int | None
) -> PartialResult:
    """`jobs` counts the caller. With None, use as many as pay."""
    jobs = min(jobs or jobs_that_pay(tasks), len(tasks), _most_jobs())
    if jobs < 2:
        return read_files(tasks, advance)
    work = _Work(lots_of(tasks, jobs * _LOTS_EACH), advance)
    with contextlib.ExitStack() as helpers:
        with contextlib.suppress(OSError, RuntimeError):  # no more processes, or no more threads
            for _ in range(jobs - 1):
                helper = _Helper(work)
                helpers.callback(helper.stop)
                helper.start()
        while lot := work.take(wait=True):
            work.finish(lot, read_files(lot, advance))
    return work.result


def jobs_that_pay(tasks: Sequence[Task]) -> int:
    # One file is never split, so only the others can be read beside the largest.
    beside = cost_of(tasks) - max((cost_of([task]) for task in tasks), default=0)
    return min(1 + beside // _WORTH_A_HELPER, _free_cores(), MOST_BY_DEFAULT)


def _free_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
            words = " ".join(Path(_CGROUP, name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                cores = min(cores or 1, quota // period)
    # Not the load average, which would still count the program that has just been profiled.
    with contextlib.suppress(OSError, ValueError, IndexError):
        others = int(Path(_LOAD).read_text().split()[3].partition("/")[0]) - 1  # running now
        cores = min(cores or 1, (os.cpu_count() or 1) - others)
    return max(cores or 1, 1)


def _most_jobs() -> int:
    # Where Python is embedded or frozen, its executable is the user's own program.
    is_python = os.path.basename(sys.executable or "").lower().startswith(("python", "pypy"))
    if os.name != "posix" or getattr(sys, "frozen", False) or not is_python:
        return 1
    descriptors = os.sysconf("SC_OPEN_MAX")  # each helper holds one, and reading needs the rest
    return descriptors // 4 if descriptors > 0 else sys.maxsize


class _Work:
    """The lots that are left, and the result of the others."""

    def __init__(self, lots: list[list[Task]], advance: Advance | None) -> None:
        self.result, self.advance = PartialResult(), advance
        self._waiting, self._unfinished = deque(lots), len(lots)
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def take(self, wait: bool = False) -> list[Task] | None:
        """With `wait`, None means that all are finished."""
        with self._changed:
            if wait:
                self._changed.wait_for(lambda: self._waiting or self._error or not self._unfinished)
                if self._error:
                    raise self._error
            return self._waiting.popleft() if self._waiting else None

    def finish(self, lot: list[Task], partial: PartialResult | None) -> None:
        """Without a result, the lot waits for someone else."""
        with self._changed:
            self._changed.notify()
            if partial is None:
                self._waiting.appendleft(lot)
                return
            try:
                self.result.merge(partial)
            except Exception as error:  # the caller must hear of it, whichever thread this is
                self._error = error
            self._unfinished -= 1


class _Helper(threading.Thread):
    """Feeds lots to one other Python."""

    def __init__(self, work: _Work) -> None:
        super().__init__(name="kprof-reader", daemon=True)
        self._work = work
        # Without kprof's variables, it joins no recording and loads no tool.
        ours = {name for name in os.environ if name.lstrip("_").startswith("KPROF_")}
        names = os.environ.keys() - (ours - {"KPROF_ENGINE"})
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)  # whatever the program's default is
        with theirs:
            theirs.settimeout(None)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in names} | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def run(self) -> None:
        work, lot = self._work, None
        # If the cause is in the files, the caller will meet it too, and raise it.
        with contextlib.suppress(Exception), self._socket.makefile("rb") as answers:
            if pickle.load(answers) != build():
                return
            while lot := work.take():
                self._socket.sendall(pickle.dumps(lot), getattr(socket, "MSG_NOSIGNAL", 0))
                while isinstance(answer := pickle.load(answers), int):
                    if work.advance:
                        work.advance(answer)
                work.finish(lot, answer)
        if lot:
            work.finish(lot, None)

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        if self.ident:
            self.join()
        self._socket.close()


def serve() -> None:
    """Be a helper, until the caller is gone."""
    untold = 0

    def send(answer: object) -> None:
        caller.sendall(pickle.dumps(answer))

    def advance(size: int) -> None:
        nonlocal untold
        if (untold := untold + size) >= _WORTH_TELLING:
            send(untold)
            untold = 0

    with socket.socket(fileno=0) as caller, caller.makefile("rb") as lots:
        send(build())
        while lots.peek(1):
            send(read_files(pickle.load(lots), advance))
