"""A trace as event objects, in time order over all of its threads and processes."""

import heapq
from collections.abc import Collection, Iterator

from kprof.tracefile.entries import PIECE, Entry, EntryMaker
from kprof.tracefile.reader import Reader
from kprof.tracefile.run import Process, Run


class Timeline:
    """Gives each of a run's events once. `problems` is complete once the pass is."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._readers: dict[str, tuple[Reader, EntryMaker]] = {}
        self._finished: set[str] = set()

    @property
    def problems(self) -> list[str]:
        damage = ((path, reader.damage) for path, (reader, _) in self._readers.items())
        return self._run.problems + [f"{path} {what}" for path, what in damage if what]

    def __iter__(self) -> Iterator[Entry]:
        return self.read_on(self._run, ())

    def read_on(self, run: Run, growing: Collection[str]) -> Iterator[Entry]:
        """Yield what is new in a run, whose files at the paths in `growing` are being written."""
        self._run = run
        unread = (process for process in run.processes if process.path not in self._finished)
        streams = [self._entries(process, process.path in growing) for process in unread]
        return heapq.merge(*streams, key=lambda entry: entry.event.time_ns)

    def _entries(self, process: Process, growing: bool) -> Iterator[Entry]:
        if process.path not in self._readers:
            reader = Reader(process, with_ids=True)
            self._readers[process.path] = reader, EntryMaker(reader.labels)
        reader, maker = self._readers[process.path]
        reader.process = process
        for batch in reader.batches(PIECE, growing=growing):
            yield from maker.entries(process, batch)
        if not growing:
            self._finished.add(process.path)
