"""The current state of one running process: each thread's open spans, and the latest events."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.file_pass import FilePass
from kprof.analysis.sums import distinct_with_index
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Batch, IntArray, concatenate, has_kind
from kprof.tracefile.read.events import Entry, EntryMaker
from kprof.tracefile.read.run import Process

MAX_LATEST_EVENTS = 1000  # the number of recent events that the viewer lists


class OpenSpan(NamedTuple):
    """A span that began `age_ns` ago, and has not ended."""

    label: Label
    age_ns: int


class Activity(NamedTuple):
    """What one thread, or one task on it, is doing now."""

    process: Process
    thread: int
    task: int | None  # the task's track, or None for the thread itself
    since_last_event_ns: int  # the time since the thread's last event
    open_spans: list[OpenSpan]  # the open spans, outermost first
    thread_name: str  # as the program named it, or "" if that is not recorded yet


class Tail(NamedTuple):
    """A process's latest records. They are turned into event objects only if they are displayed."""

    process: Process
    labels: Mapping[int, Label]
    already_open: Batch  # the begins of the spans that were open before the first record
    records: Batch


class ProcessMonitor:
    """Feeds one file's batches to its `FilePass`, and remembers the process's latest activity."""

    def __init__(self, file_pass: FilePass) -> None:
        self.file_pass = file_pass
        # The time of each thread's last event. A folded file's totals have only the process's.
        self._last_ns: dict[int, int] = {}
        if checkpoint := file_pass.reader.checkpoint:
            threads = file_pass.open_spans.thread.tolist()
            self._last_ns = dict.fromkeys(threads, checkpoint.process["last_ns"])
        # Each recent batch, paired with the begins of the spans that were open before it.
        self._recent_batches: deque[tuple[Batch, Batch]] = deque()
        self._recent_count = 0

    def add(self, batch: Batch) -> None:
        """Analyse the next batch of the file, and keep its latest records."""
        is_sample = batch.kind == fmt.STACK_SAMPLE
        if is_sample.any():  # samples are not events, and number their threads differently
            self.file_pass.add(batch[is_sample])
            if not (batch := batch[~is_sample]):
                return
        threads, index = distinct_with_index(batch.thread)
        last_ns = np.zeros(len(threads), np.int64)
        np.maximum.at(last_ns, index, batch.time)
        self._last_ns.update(zip(threads.tolist(), last_ns.tolist(), strict=True))
        if len(batch) > MAX_LATEST_EVENTS:
            self.file_pass.add(batch[:-MAX_LATEST_EVENTS])
            # Index with an array to get a copy. A slice would keep the whole batch in memory.
            batch = batch[np.arange(len(batch) - MAX_LATEST_EVENTS, len(batch))]
        self._recent_batches.append((self.file_pass.open_spans, batch))
        self._recent_count += len(batch)
        while self._recent_count - len(self._recent_batches[0][1]) >= MAX_LATEST_EVENTS:
            self._recent_count -= len(self._recent_batches.popleft()[1])
        self.file_pass.add(batch)

    def tail(self) -> Tail | None:
        """Return the process's latest records, or None if it has none."""
        if not self._recent_batches:
            return None
        reader = self.file_pass.reader
        already_open, _ = self._recent_batches[0]
        records = concatenate([batch for _, batch in self._recent_batches])
        return Tail(reader.process, reader.labels, already_open, records)

    def activities(self, now_ns: int, with_idle: bool) -> list[Activity]:
        """Return the open spans of each thread and task at `now_ns`, which is in trace time.

        With `with_idle`, also list the threads that have no open span.
        """
        reader = self.file_pass.reader
        if reader.process.header.lost_from_ns is not None:
            return []  # its open spans may have ended long ago, and would look like a hang
        begins = self.file_pass.open_spans
        now_ns -= reader.process.shift_ns
        stacks: defaultdict[tuple[int, int | None], list[OpenSpan]] = defaultdict(list)
        tasks: dict[int, int | None] = {}
        columns = (begins.thread, begins.track, begins.label, begins.time, begins.flags)
        for thread, track, label, time_ns, flags in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            # A parallel loop's worker also has its own track, but only compiled code writes there.
            is_task = track != thread and flags & fmt.ORIGIN_MASK != fmt.BEGIN_NATIVE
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
                sorted(open_spans, key=lambda span: -span.age_ns),
                reader.metadata.get(f"{fmt.THREAD_NAME_KEY_PREFIX}{thread}", ""),
            )
            for (thread, task), open_spans in stacks.items()
        ]


def is_event(batch: Batch) -> IntArray:
    """Return a mask of the records for which `layout.is_event` is true."""
    kinds = batch.kind
    abandoned = (kinds == fmt.END) & (batch.flags & fmt.END_ABANDONED > 0)
    mask: IntArray = has_kind(kinds, fmt.EVENT_KINDS) & ~abandoned
    return mask


def latest_entries(tails: Iterable[Tail]) -> list[Entry]:
    """Return the latest events of all the processes, oldest first."""
    tails = list(tails)
    if not tails:
        return []
    times = np.sort(np.concatenate([tail.records.time + tail.process.shift_ns for tail in tails]))
    oldest_ns = times[-MAX_LATEST_EVENTS:][0]
    entries = [
        entry
        for process, labels, already_open, records in tails
        if records.time.max() + process.shift_ns >= oldest_ns
        for entry in EntryMaker(labels, already_open).entries(process, records)
    ]
    return sorted(entries, key=lambda entry: entry.event.time_ns)[-MAX_LATEST_EVENTS:]
