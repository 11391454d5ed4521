"""Turning one process's records into event objects."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kprof import events as ev
from kprof.tracefile import layout as fmt
from kprof.tracefile.batch import EVENT_ID, Batch
from kprof.tracefile.event_map import ATTRIBUTES_OF, EVENT_OF
from kprof.tracefile.run import Process
from kprof.tracefile.writer import Label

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
