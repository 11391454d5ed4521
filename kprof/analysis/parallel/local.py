"""Reading trace files on several of this machine's cores.

The caller may be a user's program that has threads, uses MPI or a GPU, and has no `__main__` guard.
So it is not safe to fork it or to import it again, as `multiprocessing` would. Instead, each helper
is a new Python process that imports only kprof, and exchanges pickles over a socket.

The caller reads shards too, without waiting for the helpers to start. It also reads any shard on
which a helper fails.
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
from kprof.analysis.parallel.shards import build, cost_of, split_into_shards
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.reader import ProgressCallback

MAX_DEFAULT_JOBS = 16  # processes; a login node has hundreds of cores, but other users need them
# A helper must have this much to read: 1.5 times what could be read while it starts.
_MIN_BYTES_PER_HELPER = (384 if scan else 48) << 20
# A container may see all of a machine's cores, but be limited to the CPU time of a few. These files
# hold that quota and its period, under cgroup v2 and v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_CGROUP_FOLDER = "/sys/fs/cgroup"
_LOADAVG_PATH = "/proc/loadavg"
_SHARDS_PER_JOB = 16
_PROGRESS_STEP_BYTES = 4 << 20  # a helper reports its progress after reading this many bytes
_HELPER_CODE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def read_on_cores(
    tasks: Sequence[Task], on_progress: ProgressCallback | None, jobs: int | None
) -> PartialResult:
    """Read the files with up to `jobs` processes, including this one. None chooses a number."""
    jobs = min(jobs or default_jobs(tasks), len(tasks), _max_jobs())
    if jobs < 2:
        return read_files(tasks, on_progress)
    work = _Work(split_into_shards(tasks, jobs * _SHARDS_PER_JOB), on_progress)
    with contextlib.ExitStack() as helpers:
        with contextlib.suppress(OSError, RuntimeError):  # out of processes or threads: use fewer
            for _ in range(jobs - 1):
                helper = _Helper(work)
                helpers.callback(helper.stop)
                helper.start()
        while shard := work.take(wait=True):
            work.finish(shard, read_files(shard, on_progress))
    return work.result


def default_jobs(tasks: Sequence[Task]) -> int:
    """Return how many processes are worth starting for these files, including this one."""
    # A file is never split, so helpers can only take the files other than the largest.
    shareable = cost_of(tasks) - max((cost_of([task]) for task in tasks), default=0)
    return min(1 + shareable // _MIN_BYTES_PER_HELPER, _free_cores(), MAX_DEFAULT_JOBS)


def _free_cores() -> int:
    """Return the number of cores that this process may use and that are idle now, at least 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # with no limit, the quota is "max" or -1
            words = " ".join(Path(_CGROUP_FOLDER, name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                cores = min(cores or 1, quota // period)
    # Use the number of tasks that are running now. The load average would still count the program
    # that has just been profiled.
    with contextlib.suppress(OSError, ValueError, IndexError):
        others = int(Path(_LOADAVG_PATH).read_text().split()[3].partition("/")[0]) - 1
        cores = min(cores or 1, (os.cpu_count() or 1) - others)
    return max(cores or 1, 1)


def _max_jobs() -> int:
    """Return the most processes that can be used here. It is 1 if helpers cannot be started."""
    # Where Python is embedded or frozen, its executable is the user's own program.
    is_python = os.path.basename(sys.executable or "").lower().startswith(("python", "pypy"))
    if os.name != "posix" or getattr(sys, "frozen", False) or not is_python:
        return 1
    descriptors = os.sysconf("SC_OPEN_MAX")  # each helper holds one, and reading needs the rest
    return descriptors // 4 if descriptors > 0 else sys.maxsize


class _Work:
    """A thread-safe queue of unread shards, and the merged result of the finished ones."""

    def __init__(self, shards: list[list[Task]], on_progress: ProgressCallback | None) -> None:
        self.result = PartialResult()
        self.on_progress = on_progress
        self._waiting = deque(shards)
        self._unfinished = len(shards)  # waiting, or being read
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def take(self, wait: bool = False) -> list[Task] | None:
        """Return the next shard to read, or None if there is none.

        With `wait`, block while others are still reading, since a failed shard returns to the
        queue. Then None means that all shards are finished.
        """
        with self._changed:
            if wait:
                self._changed.wait_for(lambda: self._waiting or self._error or not self._unfinished)
                if self._error:
                    raise self._error
            return self._waiting.popleft() if self._waiting else None

    def finish(self, shard: list[Task], result: PartialResult | None) -> None:
        """Merge a shard's result. If `result` is None, put the shard back in the queue."""
        with self._changed:
            self._changed.notify()
            if result is None:
                self._waiting.appendleft(shard)
                return
            try:
                self.result.merge(result)
            except Exception as error:  # on any thread; `take` raises it in the caller's
                self._error = error
            self._unfinished -= 1


class _Helper(threading.Thread):
    """Starts one helper process, and is the thread that sends it shards and merges its results."""

    def __init__(self, work: _Work) -> None:
        super().__init__(name="kprof-reader", daemon=True)
        self._work = work
        # Remove kprof's variables, so that the helper joins no recording and loads no tool.
        kprof_names = {name for name in os.environ if name.lstrip("_").startswith("KPROF_")}
        names = os.environ.keys() - (kprof_names - {"KPROF_ENGINE"})
        self._socket, helper_socket = socket.socketpair()
        self._socket.settimeout(None)  # the program may have set a default timeout
        with helper_socket:
            helper_socket.settimeout(None)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _HELPER_CODE, *map(str, sys.path)],
                stdin=helper_socket.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: os.environ[name] for name in names} | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def run(self) -> None:
        work = self._work
        shard = None
        # Ignore any failure here, because the caller then reads the shard itself. If the cause is
        # in the files, it gets the same error, and raises it.
        with contextlib.suppress(Exception), self._socket.makefile("rb") as answers:
            if pickle.load(answers) != build():
                return
            while shard := work.take():
                self._socket.sendall(pickle.dumps(shard), getattr(socket, "MSG_NOSIGNAL", 0))
                while isinstance(answer := pickle.load(answers), int):
                    if work.on_progress:
                        work.on_progress(answer)
                work.finish(shard, answer)
        if shard:
            work.finish(shard, None)

    def stop(self) -> None:
        """Kill the helper process, and wait for it and for this thread to end."""
        self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        if self.ident:
            self.join()
        self._socket.close()


def serve() -> None:
    """The helper's main loop. It runs until the caller closes the socket, which is its stdin.

    It first sends its `build()`. For each shard, it then sends any number of progress reports
    (ints, in bytes), followed by the result.
    """
    unreported = 0

    def send(answer: object) -> None:
        caller.sendall(pickle.dumps(answer))

    def on_progress(size: int) -> None:
        nonlocal unreported
        unreported += size
        if unreported >= _PROGRESS_STEP_BYTES:
            send(unreported)
            unreported = 0

    with socket.socket(fileno=0) as caller, caller.makefile("rb") as shards:
        send(build())
        while shards.peek(1):
            send(read_files(pickle.load(shards), on_progress))
