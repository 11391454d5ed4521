"""The present of one process: what each thread is inside, and its latest events."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.file_pass import FilePass
from kprof.analysis.sums import distinct
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Batch, concatenate
from kprof.tracefile.read.events import Entry, EntryMaker
from kprof.tracefile.read.run import Process

LATEST = 1000  # events kept for the stream


class OpenSpan(NamedTuple):
    label: Label
    age_ns: int


class Activity(NamedTuple):
    """One thread, or one asyncio task of it."""

    process: Process
    thread: int
    task: int | None
    quiet_ns: int  # since the thread's last event
    inside: list[OpenSpan]  # outermost first


class Tail(NamedTuple):
    """A process's latest records. They become objects only if somebody looks."""

    process: Process
    labels: Mapping[int, Label]
    already_open: Batch
    records: Batch


class Present:
    """Stands between a reader and its pass."""

    def __init__(self, reading: FilePass) -> None:
        self.reading = reading
        self._last_ns: dict[int, int] = {}  # by thread
        self._pieces: deque[tuple[Batch, Batch]] = deque()  # each after the spans open before it
        self._kept = 0

    def add(self, batch: Batch) -> None:
        threads, index = distinct(batch.thread)
        last_ns = np.zeros(len(threads), np.int64)
        np.maximum.at(last_ns, index, batch.time)
        self._last_ns.update(zip(threads.tolist(), last_ns.tolist(), strict=True))
        if len(batch) > LATEST:
            self.reading.add(batch[:-LATEST])
            batch = batch[np.arange(len(batch) - LATEST, len(batch))]  # a copy frees the rest
        self._pieces.append((self.reading.pairer.open, batch))
        self._kept += len(batch)
        while self._kept - len(self._pieces[0][1]) >= LATEST:
            self._kept -= len(self._pieces.popleft()[1])
        self.reading.add(batch)

    def tail(self) -> Tail | None:
        if not self._pieces:
            return None
        reader, records = self.reading.reader, concatenate([piece for _, piece in self._pieces])
        return Tail(reader.process, reader.labels, self._pieces[0][0], records)

    def activities(self, now_ns: int, with_idle: bool) -> list[Activity]:
        """`now_ns` is in the trace's time."""
        reader, opened = self.reading.reader, self.reading.pairer.open
        now_ns -= reader.process.shift_ns
        stacks: defaultdict[tuple[int, int | None], list[OpenSpan]] = defaultdict(list)
        tasks: dict[int, int | None] = {}
        columns = (opened.thread, opened.track, opened.label, opened.time, opened.flags)
        for thread, track, label, time_ns, flags in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            # A parallel loop's worker has a track of its own too, but it is no task.
            is_task = track != thread and flags & fmt.BEGIN_NATIVE != fmt.BEGIN_NATIVE
            task = tasks.setdefault(track, track if is_task else None)
            stacks[thread, task].append(OpenSpan(reader.labels[label], max(now_ns - time_ns, 0)))
        if with_idle:
            for thread in self._last_ns.keys() - {thread for thread, _ in stacks}:
                stacks[thread, None] = []
        return [
            Activity(
                reader.process,
                thread,
                task,
                max(now_ns - self._last_ns[thread], 0),
                sorted(inside, key=lambda span: -span.age_ns),
            )
            for (thread, task), inside in stacks.items()
        ]


def latest_entries(tails: Iterable[Tail]) -> list[Entry]:
    """Return the latest events of all the processes, oldest first."""
    tails = list(tails)
    if not tails:
        return []
    times = np.sort(np.concatenate([tail.records.time + tail.process.shift_ns for tail in tails]))
    oldest_ns = times[-LATEST:][0]
    entries = [
        entry
        for process, labels, already_open, records in tails
        if records.time.max() + process.shift_ns >= oldest_ns
        for entry in EntryMaker(labels, already_open).entries(process, records)
    ]
    return sorted(entries, key=lambda entry: entry.event.time_ns)[-LATEST:]
