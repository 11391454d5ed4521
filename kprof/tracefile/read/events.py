"""Turning one process's records into event objects.

A trace as event objects, in time order over all of its threads and processes.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kprof import events as ev
from kprof.tracefile import layout as fmt
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import EVENT_ID, Batch
from kprof.tracefile.read.follow import Follower, GatheredError
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process, Run

PIECE = 1024  # records held as Python objects, for each process
_UNKNOWN = Label(fmt.MEMORY, 0, "", "", 0)


class Entry(NamedTuple):
    event: ev.Event
    process: Process
    depth: int  # the spans open round it on its track
    name: str  # for an end, the name of what it ends
    category: int


class EntryMaker:
    """Takes a process's batches in order. `already_open` has the begins of the spans open first."""

    def __init__(self, labels: Mapping[int, Label], already_open: Batch | None = None) -> None:
        self._labels = labels
        self._open_ids: defaultdict[int, list[int]] = defaultdict(list)
        for _, _, _, _, track, event_id, _ in _rows(already_open) if already_open else ():
            self._open_ids[track].append(event_id)

    def entries(self, process: Process, batch: Batch, pid: int | None = None) -> Iterator[Entry]:
        pid = process.header.pid if pid is None else pid
        for index, row in enumerate(_rows(batch)):
            kind, flags, label_id, time_ns, track, event_id, section_id = row
            stack = self._open_ids[track]
            if kind == fmt.END:
                if not stack:
                    continue
                event_id = stack.pop()
            depth = len(stack)
            if kind == fmt.BEGIN:
                stack.append(event_id)
            elif not stack:
                del self._open_ids[track]
            if not fmt.is_event(kind, flags):
                continue
            label = self._labels[label_id]
            if event_type := EVENT_OF.get((kind, label.category)):
                place = (time_ns + process.shift_ns, pid, track)
                values = (*place, label.name, label.dev_id, event_id, section_id)
                chosen: dict[str, Any] = {
                    fmt.EVENT_ATTRIBUTES[i]: values[i] for i in ATTRIBUTES_OF[event_type]
                }
                if kind >= fmt.ALLOCATE or event_type is ev.BeginDeepCopyEvent:
                    chosen |= self._details(kind, label, batch, index, process.shift_ns)
                yield Entry(event_type(**chosen), process, depth, label.name, label.category)

    def _details(
        self, kind: int, label: Label, batch: Batch, index: int, shift_ns: int
    ) -> dict[str, Any]:
        def field(tag: int) -> int:
            return max(int(batch.fields[tag][index]), 0) if tag in batch.fields else 0

        def block(label: Label, address: int) -> ev.AllocDescriptor:
            name, space = label.name, label.file
            return ev.AllocDescriptor(space, name, field(address), field(fmt.FIELD_BYTES))

        if kind == fmt.DEVICE_TIME:
            return {
                "event_id": field(fmt.FIELD_LAUNCH),
                "start_ns": field(fmt.FIELD_STARTED) + shift_ns,
                "device_ns": field(fmt.FIELD_BUSY),
            }
        if kind == fmt.METADATA:
            return {"key": label.name, "value": label.file}
        if kind in (fmt.DUAL_VIEW_MODIFY, fmt.DUAL_VIEW_SYNC):
            flags = int(batch.head[index]) >> fmt.FLAGS_SHIFT
            on_device = bool(flags & fmt.DUAL_VIEW_ON_DEVICE)
            return {"ptr": field(fmt.FIELD_ADDRESS), "on_device": on_device}
        if kind != fmt.BEGIN:
            return {"alloc": block(label, fmt.FIELD_ADDRESS)}
        dst, src = (self._labels.get(field(t), _UNKNOWN) for t in (fmt.FIELD_DST, fmt.FIELD_SRC))
        return {"dst": block(dst, fmt.FIELD_ADDRESS), "src": block(src, fmt.FIELD_SRC_ADDRESS)}


def _rows(batch: Batch) -> Iterator[tuple[int, ...]]:
    for start in range(0, len(batch), PIECE):
        part = batch[start : start + PIECE]
        ids = part.field(EVENT_ID), part.field(fmt.FIELD_SECTION)
        columns = (part.kind, part.flags, part.label, part.time, part.track, *ids)
        yield from zip(*(column.tolist() for column in columns), strict=True)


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
