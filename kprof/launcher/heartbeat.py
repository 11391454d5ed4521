"""The launcher's heartbeat: it keeps writing down the time at which the program was last running.

A scheduler or `kill -9 -PGID` kills the launcher together with the program, so nobody records the
program's end. The last heartbeat then says when that was. It is written from outside, so it does
not depend on what the program is doing, and adds no thread or signal to it.
"""

import contextlib
import os
import signal
import threading
import time

from kprof.tracefile import layout as fmt
from kprof.tracefile.directory import host
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.directory.pids import is_running
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import Header, pack_heartbeat, read_header

_PERIOD_SECONDS = 0.25
_MAX_CPU_SHARE = 0.02  # with hundreds of processes, the period grows to keep within this


class Heartbeat:
    """A thread that stamps the time into the header of each running process's file on this host.

    While there is no such process, as when the ranks are on other hosts, it stamps the manifest.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._folder = claim.stage.path if claim.stage else claim.folder
        self._prefix = os.path.basename(host.file_prefix(self._folder))
        self._clock_domain = host.clock_domain()
        self._seen_names: set[str] = set()
        self._running: dict[str, Header] = {}  # by path
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kprof heartbeat", daemon=True)

    def start(self) -> None:
        """Start the thread. Until `stop`, no other thread may update the claim."""
        # The thread inherits this mask, so signals go to the main thread, which forwards them.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.suppress(RuntimeError):  # the user may start no more threads
            self._thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        period = _PERIOD_SECONDS
        while not self._stopping.wait(period):
            started = time.thread_time()
            self.beat(time.monotonic_ns())
            period = max(_PERIOD_SECONDS, (time.thread_time() - started) / _MAX_CPU_SHARE)

    def beat(self, now_ns: int) -> None:
        """Record which processes are running at the monotonic time `now_ns`."""
        self._find_new_files()
        self._running = {
            path: header
            for path, header in self._running.items()
            if is_running(header.pid, header.start_ns)
        }
        for path, header in self._running.items():
            _stamp(path, pack_heartbeat(header.start_ns, max(now_ns, header.start_ns)))
        if not self._running:
            self._claim.update(heartbeat_ns=now_ns)

    def _find_new_files(self) -> None:
        """Start to follow the files that this claim's processes on this host have created."""
        try:
            new_names = set(os.listdir(self._folder)) - self._seen_names
        except OSError:
            return  # the program has removed its trace
        self._seen_names |= new_names
        for name in new_names:
            if name.startswith(self._prefix) and name.endswith(fmt.SUFFIX):
                path = os.path.join(self._folder, name)
                with contextlib.suppress(TraceError):
                    header = read_header(path)
                    origin = header.meta.get("claim"), header.meta.get("clock_domain")
                    if origin == (self._claim.rank, self._clock_domain):
                        self._running[path] = header


def _stamp(path: str, heartbeat: bytes) -> None:
    """Overwrite a file's heartbeat in place, which works on a full disk too."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            os.pwrite(descriptor, heartbeat, fmt.HEARTBEAT_OFFSET)
        finally:
            os.close(descriptor)
