"""Reading a trace as event objects, in time order over all of its threads and processes."""

import heapq
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kprof import events as ev
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import EVENT_ID, Batch
from kprof.tracefile.read.edges import EdgeMaker
from kprof.tracefile.read.follow import Follower, GatheredError
from kprof.tracefile.read.missing_timeline import missing_timeline
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process, Run

_RECORDS_AT_ONCE = 1024  # the number of records that are held as Python objects for each process
_FOLLOW_SECONDS = 0.1
# Every process has records in memory at once, and a whole chunk of them takes several megabytes.
# So with many processes, each reader holds only a limited number of slots.
_MANY_PROCESSES = 16
_SLOTS_AT_ONCE = 4096
# Added to a pid that another host or rank also has. It is above any real pid, so the last digits
# of the sum are still the pid.
_PID_STEP = 10**7

_UNKNOWN_BLOCK = Label(fmt.MEMORY, 0, "", "", 0)
# The event classes with attributes that `EntryMaker._other_attributes` has to supply.
_HAS_OTHER_ATTRIBUTES = frozenset(
    {
        ev.AllocateDataEvent,
        ev.DeallocateDataEvent,
        ev.BeginDeepCopyEvent,
        ev.DeviceTimeEvent,
        ev.DualViewModifyEvent,
        ev.DualViewSyncEvent,
        ev.DeclareMetadataEvent,
    }
)


class Entry(NamedTuple):
    """An event, with what a listing of events shows beside it."""

    event: Any  # an event or, if the stream was asked for those too, a `SpanEdge`
    process: Process
    depth: int  # the number of spans that are open around it on its track
    name: str  # for an end, the name of the span that it ends
    category: int  # of its label


class EntryMaker:
    """Turns one process's batches, which must be given in order, into entries.

    `already_open` has the begins of the spans that are open before the first batch.
    """

    def __init__(self, labels: Mapping[int, Label], already_open: Batch | None = None) -> None:
        self.labels = labels
        # For each track, the event ids of its open spans, outermost first.
        self._open_ids: defaultdict[int, list[int]] = defaultdict(list)
        if already_open is not None:
            for _, _, _, _, track, event_id, _ in _as_tuples(already_open):
                self._open_ids[track].append(event_id)

    def entries(
        self, process: Process, batch: Batch, pid: int | None = None, edges: EdgeMaker | None = None
    ) -> Iterator[Entry]:
        """Yield an entry for each event in a batch. `pid`, if given, replaces the process's own.

        With `edges`, each record's edges follow its event.
        """
        pid = process.header.pid if pid is None else pid
        for index, record in enumerate(_as_tuples(batch)):
            kind, flags, label_id, time_ns, track, event_id, section_id = record
            stack = self._open_ids[track]
            if kind == fmt.END:
                if not stack:
                    continue  # its begin was lost
                event_id = stack.pop()
            depth = len(stack)
            if kind == fmt.BEGIN:
                stack.append(event_id)
            elif not stack:
                del self._open_ids[track]
            label = self.labels[label_id] if fmt.is_event(kind, flags) else None
            if label is not None and (event_type := EVENT_OF.get((kind, label.category))):
                time_ns += process.shift_ns
                values = (time_ns, pid, track, label.name, label.dev_id, event_id, section_id)
                attributes: dict[str, Any] = {
                    fmt.EVENT_ATTRIBUTES[i]: values[i] for i in ATTRIBUTES_OF[event_type]
                }
                if event_type in _HAS_OTHER_ATTRIBUTES:
                    attributes |= self._other_attributes(kind, label, batch, index, process)
                yield Entry(event_type(**attributes), process, depth, label.name, label.category)
            if edges is not None:
                for edge in edges.edges_of(record, event_id, batch, index, process.shift_ns):
                    yield Entry(edge, process, depth, edge.name, edge.category)

    def _other_attributes(
        self, kind: int, label: Label, batch: Batch, index: int, process: Process
    ) -> dict[str, Any]:
        """Return the attributes that come from the fields, flags or label of `batch[index]`."""

        def field(tag: int) -> int:
            return max(int(batch.fields[tag][index]), 0) if tag in batch.fields else 0

        def block(label: Label, address_tag: int) -> ev.AllocDescriptor:
            address, size = field(address_tag), field(fmt.FIELD_BYTES)
            return ev.AllocDescriptor(label.memory_space, label.name, address, size)

        if kind == fmt.DEVICE_TIME:
            return {
                "event_id": field(fmt.FIELD_LAUNCH),
                "start_ns": field(fmt.FIELD_STARTED) + process.shift_ns,
                "device_ns": field(fmt.FIELD_BUSY),
            }
        if kind == fmt.METADATA:
            return {"key": label.name, "value": label.value}
        if kind in (fmt.DUAL_VIEW_MODIFY, fmt.DUAL_VIEW_SYNC):
            flags = int(batch.head[index]) >> fmt.FLAGS_SHIFT
            on_device = bool(flags & fmt.DUAL_VIEW_ON_DEVICE)
            return {"ptr": field(fmt.FIELD_ADDRESS), "on_device": on_device}
        if kind in (fmt.ALLOCATE, fmt.DEALLOCATE):
            return {"alloc": block(label, fmt.FIELD_ADDRESS)}
        # What remains is the begin of a copy.
        dst = self.labels.get(field(fmt.FIELD_DST), _UNKNOWN_BLOCK)
        src = self.labels.get(field(fmt.FIELD_SRC), _UNKNOWN_BLOCK)
        return {"dst": block(dst, fmt.FIELD_ADDRESS), "src": block(src, fmt.FIELD_SRC_ADDRESS)}


def _as_tuples(batch: Batch) -> Iterator[tuple[int, ...]]:
    """Yield each record's kind, flags, label, time, track, event id and section id."""
    for start in range(0, len(batch), _RECORDS_AT_ONCE):
        records = batch[start : start + _RECORDS_AT_ONCE]
        ids = records.field(EVENT_ID), records.field(fmt.FIELD_SECTION)
        columns = (records.kind, records.flags, records.label, records.time, records.track, *ids)
        yield from zip(*(column.tolist() for column in columns), strict=True)


class _FileEvents:
    """The entries of one file, as the process `pid`. See `Reader` for `max_slots`."""

    def __init__(self, process: Process, pid: int, max_slots: int, with_edges: bool) -> None:
        self._pid, self._max_slots = pid, max_slots
        self.reader = Reader(process, with_ids=True, max_slots=max_slots)
        #: What the file lacked of its timeline when it was first opened.
        self.folded = self.reader.folded
        #: Whether events were folded away later, before they could be read.
        self.has_gap = False
        self._maker = EntryMaker(self.reader.labels)
        self._edges = EdgeMaker(self.reader.labels, pid) if with_edges else None
        # The time of the last record that was read, and how many records with that time were.
        self._last_ns, self._count_at_last_ns = -1, 0
        self._ties_to_skip: int | None = None  # while a new reader repeats what has been read

    def entries(self, process: Process, growing: bool) -> Iterator[Entry]:
        """Yield the entries that have not been yielded before."""
        self.reader.process = process
        try:
            yield from self._read(process, growing)
        except OvertakenError:
            yield from self._reopen(process)
            if growing:
                return
            yield from self._read(process, growing)
        if not growing:
            yield from self._abandon_open_spans(process)

    def _read(self, process: Process, growing: bool) -> Iterator[Entry]:
        for batch in self.reader.batches(_RECORDS_AT_ONCE, growing=growing):
            if self._ties_to_skip is not None:
                first, stop = batch.time.searchsorted([self._last_ns, self._last_ns + 1]).tolist()
                skipped = min(self._ties_to_skip, stop - first)
                batch = batch[first + skipped :]
                self._ties_to_skip = None if len(batch) else self._ties_to_skip - skipped
            if len(batch):
                last_ns = int(batch.time[-1])
                earlier_count = self._count_at_last_ns if last_ns == self._last_ns else 0
                self._count_at_last_ns = earlier_count + int((batch.time == last_ns).sum())
                self._last_ns = last_ns
                yield from self._maker.entries(process, batch, self._pid, self._edges)

    def _reopen(self, process: Process) -> Iterator[Entry]:
        """Continue with a new reader, since the process has begun to fold, or reused a chunk."""
        process = process._replace(header=process.header._replace(is_folded=True))
        self.reader = reader = Reader(process, with_ids=True, max_slots=self._max_slots)
        self._ties_to_skip = self._count_at_last_ns
        self._maker.labels = reader.labels
        if self._edges:
            self._edges.labels = reader.labels
        if reader.folded and reader.folded.until_ns > max(self._last_ns, 0):
            self.has_gap = True
            self._maker = EntryMaker(reader.labels)  # the open spans may have ended in the gap
            yield from self._abandon_open_spans(process)

    def _abandon_open_spans(self, process: Process) -> Iterator[Entry]:
        for edge in self._edges.abandon_open_spans() if self._edges else ():
            yield Entry(edge, process, 0, edge.name, edge.category)


class EventStream:
    """A run's events in time order. Each iteration yields those that no earlier one has."""

    def __init__(self, run: Run) -> None:
        self.run = run
        #: While the run is being followed, the paths of the files that are still being written.
        self.growing: set[str] = set()
        #: Set this before the first iteration to get the edges of spans among the events.
        self.with_edges = False
        # These two identify a file by `Process.gathered_path`, which gathering does not change.
        self._files: dict[str, _FileEvents] = {}
        self._finished: set[str] = set()
        # For each pid, the host and rank of each process that has it.
        self._pid_owners: dict[int, list[tuple[str, int | None]]] = {}

    @property
    def problems(self) -> list[str]:
        """What is wrong with the run's files. It is complete once every event has been read."""
        return self.run.problems + [
            f"{file.reader.process.path} {file.reader.damage}"
            for file in self._files.values()
            if file.reader.damage
        ]

    @property
    def folding_notices(self) -> list[str]:
        """Sentences on the events that were folded into totals, once the others have been read."""
        files = self._files.values()
        missing = missing_timeline(self.run, [(file.reader.process, file.folded) for file in files])
        notices = [f"{missing.message}."] if missing else []
        if any(file.has_gap for file in files):
            notices.append(
                "Some events were folded into the totals before they could be read. "
                "To see them all, record with a larger --max-size."
            )
        return notices

    def __iter__(self) -> Iterator[Entry]:
        unread = (
            process for process in self.run.processes if process.gathered_path not in self._finished
        )
        streams = [self._entries(process, process.path in self.growing) for process in unread]
        return heapq.merge(*streams, key=lambda entry: entry.event.time_ns)

    def follow(self, *paths: str) -> Iterator[Iterable[Entry]]:
        """Follow the traces at `paths` until the program ends, repeatedly yielding the new entries.

        Exhaust each iterable before asking for the next.
        """
        follower = Follower(*paths)
        while True:
            next_refresh = time.monotonic() + _FOLLOW_SECONDS
            self.run, self.growing = follower.run, follower.growing
            yield self
            if follower.ended:
                return
            time.sleep(max(next_refresh - time.monotonic(), 0))
            try:
                follower.refresh()
            except GatheredError:  # each reader continues at the same offset in the gathered copy
                follower = Follower(*follower.run.paths)

    def _unique_pid(self, process: Process) -> int:
        """Return a pid for a process that no other host or rank has in this run.

        Listeners tell processes apart by pid alone, but hosts and containers can repeat pids.
        """
        owners = self._pid_owners.setdefault(process.header.pid, [])
        owner = (process.host, process.rank)
        if owner not in owners:
            owners.append(owner)
        return process.header.pid + _PID_STEP * owners.index(owner)

    def _entries(self, process: Process, growing: bool) -> Iterator[Entry]:
        """Yield the entries of one process that have not been yielded before."""
        pid = self._unique_pid(process)
        if process.gathered_path not in self._files:
            max_slots = _SLOTS_AT_ONCE if len(self.run.processes) > _MANY_PROCESSES else 0
            self._files[process.gathered_path] = _FileEvents(
                process, pid, max_slots, self.with_edges
            )
        yield from self._files[process.gathered_path].entries(process, growing)
        if not growing:
            self._finished.add(process.gathered_path)
