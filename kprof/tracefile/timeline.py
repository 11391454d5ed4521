"""A trace as event objects, in time order over all of its threads and processes."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from kprof.events import Event
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import EVENT_ID, Batch
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF
from kprof.tracefile.reader import Reader
from kprof.tracefile.run import Process, Run

_PIECE = 1024  # records held as Python objects, for each process


class Entry(NamedTuple):
    event: Event
    process: Process
    depth: int  # the spans open round it on its track
    name: str  # for an end, the name of what it ends


class Timeline:
    """One pass over a run's events. `problems` is complete once the pass is."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.problems = list(run.problems)

    def __iter__(self) -> Iterator[Entry]:
        streams = [self._entries(process) for process in self._run.processes]
        return heapq.merge(*streams, key=lambda entry: entry.event.time_ns)

    def _entries(self, process: Process) -> Iterator[Entry]:
        reader = Reader(process, with_ids=True)
        open_ids: defaultdict[int, list[int]] = defaultdict(list)
        for batch in reader.batches(_PIECE):
            for kind, flags, label_id, time_ns, track, event_id, section_id in _rows(batch):
                stack = open_ids[track]
                if kind == fmt.END:
                    if not stack:
                        continue
                    event_id = stack.pop()
                depth = len(stack)
                if kind == fmt.BEGIN:
                    stack.append(event_id)
                elif not stack:
                    del open_ids[track]
                if not fmt.is_event(kind, flags):
                    continue
                category, dev_id, name, _, _ = reader.labels[label_id]
                if event_type := EVENT_OF.get((kind, category)):
                    time_ns += process.shift_ns
                    values = (
                        time_ns,
                        process.header.pid,
                        track,
                        name,
                        dev_id,
                        event_id,
                        section_id,
                    )
                    chosen: dict[str, Any] = {
                        fmt.EVENT_ATTRIBUTES[i]: values[i] for i in ATTRIBUTES_OF[event_type]
                    }
                    yield Entry(event_type(**chosen), process, depth, name)
        if reader.damage:
            self.problems.append(f"{process.path} {reader.damage}")


def _rows(batch: Batch) -> Iterator[tuple[int, ...]]:
    for start in range(0, len(batch), _PIECE):
        part = batch[start : start + _PIECE]
        ids = part.field(EVENT_ID), part.field(fmt.FIELD_SECTION)
        columns = (part.kind, part.flags, part.label, part.time, part.track, *ids)
        yield from zip(*(column.tolist() for column in columns), strict=True)
