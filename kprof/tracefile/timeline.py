"""A trace as event objects, in time order over all of its threads and processes."""

import heapq
import time
from collections.abc import Iterable, Iterator

from kprof.tracefile.entries import PIECE, Entry, EntryMaker
from kprof.tracefile.follow import Follower, GatheredError
from kprof.tracefile.reader import Reader
from kprof.tracefile.run import Process, Run

_FOLLOW_SECONDS = 0.1
# Every process has records in memory at once, and a whole chunk of them takes several megabytes.
_MANY_PROCESSES, _SIP = 16, 4096
_PID_STEP = 10**7  # above any real pid, so the last digits are still that


class Timeline:
    """Gives each of a run's events once. `problems` is complete once the pass is."""

    def __init__(self, run: Run) -> None:
        self.run = run
        #: The paths of the files that are still being written, while they are followed.
        self.growing: set[str] = set()
        self._readers: dict[str, tuple[Reader, EntryMaker]] = {}
        self._finished: set[str] = set()
        self._owners: dict[int, list[tuple[str, int | None]]] = {}  # of each pid: hosts and ranks

    @property
    def problems(self) -> list[str]:
        damage = ((reader.process.path, reader.damage) for reader, _ in self._readers.values())
        return self.run.problems + [f"{path} {what}" for path, what in damage if what]

    def __iter__(self) -> Iterator[Entry]:
        unread = (process for process in self.run.processes if process.home not in self._finished)
        streams = [self._entries(process, process.path in self.growing) for process in unread]
        return heapq.merge(*streams, key=lambda entry: entry.event.time_ns)

    def follow(self, *paths: str) -> Iterator[Iterable[Entry]]:
        """Yield what is new, again and again, until the program ends. Use each lot up."""
        follower = Follower(*paths)
        while True:
            due = time.monotonic() + _FOLLOW_SECONDS
            self.run, self.growing = follower.run, follower.growing
            yield self
            if follower.ended:
                return
            time.sleep(max(due - time.monotonic(), 0))
            try:
                follower.refresh()
            except GatheredError:  # each reader goes on from where it is, in the file's copy
                follower = Follower(*follower.run.paths)

    def _pid_of(self, process: Process) -> int:
        """Listeners tell processes apart by pid alone, but hosts and containers repeat pids."""
        owners = self._owners.setdefault(process.header.pid, [])
        if (owner := (process.host, process.rank)) not in owners:
            owners.append(owner)
        return process.header.pid + _PID_STEP * owners.index(owner)

    def _entries(self, process: Process, growing: bool) -> Iterator[Entry]:
        if process.home not in self._readers:
            sip = _SIP if len(self.run.processes) > _MANY_PROCESSES else 0
            reader = Reader(process, with_ids=True, sip=sip)
            self._readers[process.home] = reader, EntryMaker(reader.labels)
        reader, maker = self._readers[process.home]
        reader.process, pid = process, self._pid_of(process)
        for batch in reader.batches(PIECE, growing=growing):
            yield from maker.entries(process, batch, pid)
        if not growing:
            self._finished.add(process.home)
