"""Finding out whether another run is still using a trace folder, which must then not be replaced.

A run is in progress while its launcher or one of its main processes is. Workers do not count: they
often outlive their run, idle, as a pool's do.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from kprof.common import clock
from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.pids import is_recent, is_running
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import MAX_TIME_NS, get_typed, read_header


class FolderLock:
    """An advisory lock on a trace folder, which the system releases if its holder is killed.

    It covers the times at which the trace names no running process: before the program starts,
    between repeats, and during the report. The ranks of a job share it.
    """

    def __init__(self, path: str, shared: bool) -> None:
        """Take the lock. Raises `BlockingIOError` if another run has it."""
        self._close: weakref.finalize[..., FolderLock] | None = None
        if os.name != "posix":
            return
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        self._close = weakref.finalize(self, _unlock, descriptor, os.getpid())
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:  # any other error means that the file system has no locks
            self.release()
            if isinstance(error, BlockingIOError):
                raise

    def release(self) -> None:
        if self._close:
            self._close()


def _unlock(descriptor: int, holder_pid: int) -> None:
    """Release a lock, even if forked children have its descriptor. In such a child, do nothing."""
    import fcntl

    if os.getpid() == holder_pid:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def running_pids(contents: folder.Contents, paths: Iterable[str]) -> Iterator[int]:
    """Yield the pids of the running programs that wrote any of `paths`, or any of the repeats.

    `paths` are trace files and manifests in `contents`. Another host's program counts as running
    if its heartbeat is recent.
    """
    for path in paths:
        manifest = contents.manifests.get(path)
        if pid := _running_program(manifest) if manifest else _running_main_process(path):
            yield pid
    for path in contents.repeats.values():
        with contextlib.suppress(TraceError):  # another rank has removed it
            repeat = folder.scan(path)
            yield from running_pids(repeat, [*repeat.manifests, *repeat.files])


def _running_program(manifest: dict[str, Any]) -> int | None:
    """Return the pid of the program that a launcher started, if it is still running."""
    pid, start_ns, start_unix_ns, heartbeat_ns = (
        get_typed(manifest, key, int)
        for key in ("pid", "start_ns", "start_unix_ns", "heartbeat_ns")
    )
    if "end_ns" in manifest or pid is None or start_ns is None:
        return None
    return pid if _is_alive(pid, manifest, start_ns, start_unix_ns or 0, heartbeat_ns) else None


def _running_main_process(path: str) -> int | None:
    """Return the pid of the process that is writing a trace file, unless it is a worker."""
    try:
        header = read_header(path)
    except TraceError:
        return None
    if header.ending != fmt.RUNNING or header.flags & fmt.FILE_WORKER:
        return None
    if header.meta.get("clock") == "manual":  # a test sets the clock, so its times mean nothing
        return header.pid if is_running(header.pid, MAX_TIME_NS) else None
    times = header.start_ns, header.start_unix_ns, header.heartbeat_ns
    return header.pid if _is_alive(header.pid, header.meta, *times) else None


def _is_alive(
    pid: int, metadata: dict[str, Any], start_ns: int, start_unix_ns: int, heartbeat_ns: int | None
) -> bool:
    """Whether a process is running. `metadata` names its host, on whose clock the times are."""
    if metadata.get("host") == host.host_name():
        return metadata.get("clock_domain") == host.clock_domain() and is_running(pid, start_ns)
    now_ns = start_ns + clock.unix_ns() - start_unix_ns
    return heartbeat_ns is not None and is_recent(heartbeat_ns, now_ns)
