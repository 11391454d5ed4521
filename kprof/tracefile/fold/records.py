"""Adding each timed record to the totals, by the rules that the analysis has for its kind."""

from collections.abc import Callable
from typing import NamedTuple

from kprof.tracefile import fold_layout as entries
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold.memory import MemoryFolder
from kprof.tracefile.fold.pause_times import PauseTimes
from kprof.tracefile.fold.samples import SampleFolder
from kprof.tracefile.fold.spans import SpanFolder
from kprof.tracefile.fold.table import Entry, Table, add_wide, unsaved_type

_DECLARED_TAGS = (fmt.FIELD_BYTES, fmt.FIELD_FLOPS)
_COPY_TAGS = (fmt.FIELD_DST, fmt.FIELD_SRC)
_COUNTED_TAGS = (*_COPY_TAGS, fmt.FIELD_IMPLICIT, fmt.FIELD_GRID, fmt.FIELD_BLOCK)
_LOW_HALF = 0xFFFFFFFF

#: How many distinct values of a field have been counted for a node.
_FIELD_VALUES = unsaved_type(-3, "node tag", "count")
#: The tracks that have an open launch of a loop, oldest first.
_LAUNCHES = unsaved_type(-4, "", "tracks")


class TimedRecord(NamedTuple):
    """A timed record, with its context."""

    kind: int
    flags: int
    label: int
    time_ns: int
    track: int
    thread: int
    path: int  # for a parallel loop's worker, the label of the path that launched the loop
    fields: dict[int, int]  # by tag


class RecordFolder:
    """Adds records to `table`. The file began at `start_ns`, and did so `paused` or not."""

    def __init__(self, table: Table, start_ns: int, paused: bool, pauses: PauseTimes) -> None:
        self._table, self._pauses = table, pauses
        self._spans = SpanFolder(table, start_ns, pauses)
        self._memory = MemoryFolder(table, start_ns)
        self._samples = SampleFolder(table)
        self._adders: dict[int, Callable[[TimedRecord, Entry], None]] = {
            fmt.BEGIN: self._begin,
            fmt.END: self._end,
            fmt.MARK: self._count_instant,
            fmt.STRAY_POP: self._count_instant,
            fmt.SECTION_START: self._start_section,
            fmt.SECTION_STOP: self._stop_section,
            fmt.PAUSE: self._pause_or_resume,
            fmt.RESUME: self._pause_or_resume,
            fmt.LOOP_END: self._end_loop,
            fmt.LOOP_WORKER: self._add_loop_worker,
            fmt.ALLOCATE: self._add_block,
            fmt.DEALLOCATE: self._add_block,
            fmt.RENAME: self._add_block,
            fmt.DEVICE_TIME: self._add_device_time,
            fmt.SAMPLE: self._add_hook_sample,
        }
        table.create(entries.PROCESS, last_ns=start_ns, paused=int(paused))
        table.commit()

    def define_label(self, label: int, category: int, file: bytes) -> None:
        """Take note of a label, before any record that uses it."""
        if category == fmt.COMPILE:
            self._spans.compile_labels.add(label)
        elif category == fmt.MEMORY:
            self._memory.define_label(label, file)

    def add(self, record: TimedRecord) -> None:
        """Add the next record."""
        process = self._table.get(entries.PROCESS)
        if record.kind == fmt.STACK_SAMPLE:
            process.last_sample_ns = max(process.last_sample_ns, record.time_ns)
            self._samples.add_stack_sample(record.label, record.path, record.flags, record.fields)
            return
        # The time since the previous record is covered, paused or neither.
        gap_ns = max(self._pauses.time_between(process.last_ns, record.time_ns), 0)
        process.last_ns = max(process.last_ns, record.time_ns)
        if process.open_count > 0:
            process.covered_ns += gap_ns
            if process.open_sections >= process.open_count:
                process.section_only_ns += gap_ns
        elif process.paused:
            process.paused_ns += gap_ns
        if add := self._adders.get(record.kind):
            add(record, process)

    def _begin(self, record: TimedRecord, process: Entry) -> None:
        _, flags, label, time_ns, track, thread, path, fields = record
        self._divide_sampled_time(record)
        process.open_count += 1
        node = self._spans.begin(track, thread, path, label, flags, time_ns)
        for tag, value in fields.items():
            if value >= 0 and tag in _DECLARED_TAGS:
                self._tally(node, fmt.BEGIN, tag, 0, value)
            elif value >= 0 and tag in _COUNTED_TAGS:
                counted = self._memory.space_of(value) if tag in _COPY_TAGS else value
                self._count_field_value(node, tag, counted)

    def _end(self, record: TimedRecord, process: Entry) -> None:
        self._divide_sampled_time(record)
        if self._spans.end(record.track, record.flags, record.time_ns, record.fields):
            process.open_count -= 1

    def _count_field_value(self, node: int, tag: int, value: int) -> None:
        if not self._table.find(entries.TALLY, node, fmt.BEGIN, tag, value):
            distinct = self._table.get(_FIELD_VALUES, node, tag)
            if distinct.count == entries.MAX_FIELD_VALUES:
                return
            distinct.count += 1
        self._tally(node, fmt.BEGIN, tag, value)

    def _tally(self, node: int, kind: int, tag: int, value: int, amount: int = 0) -> None:
        tally = self._table.get(entries.TALLY, node, kind, tag, value)
        tally.count += 1
        tally.sum_low, tally.sum_high = add_wide(tally.sum_low, tally.sum_high, max(amount, 0))

    def _count_instant(self, record: TimedRecord, _: Entry) -> None:
        node = self._spans.enclosing_node(record.track, record.path)
        self._tally(node, record.kind, record.flags & fmt.ORIGIN_MASK, record.label)

    def _add_device_time(self, record: TimedRecord, _: Entry) -> None:
        busy_ns = record.fields.get(fmt.FIELD_BUSY, 0)
        self._tally(entries.ROOT_NODE, record.kind, fmt.FIELD_BUSY, record.label, busy_ns)

    def _pause_or_resume(self, record: TimedRecord, process: Entry) -> None:
        process.paused = int(record.kind == fmt.PAUSE)

    def _add_block(self, record: TimedRecord, process: Entry) -> None:
        if record.kind == fmt.ALLOCATE and record.flags & fmt.ORIGIN_MASK == fmt.BEGIN_NATIVE:
            process.array_allocations += 1
        node = self._spans.enclosing_node(record.track, record.path)
        self._memory.add(record.kind, record.label, node, record.time_ns, record.fields)

    def _divide_sampled_time(self, record: TimedRecord) -> None:
        """Before a begin or an end, give the hook's time so far to the span that is open."""
        if not record.path and self._samples.is_hooked(record.thread):
            node = self._spans.enclosing_node(record.track, 0)
            self._samples.divide_hook_time(record.thread, node, record.time_ns)

    def _add_hook_sample(self, record: TimedRecord, _: Entry) -> None:
        node = self._spans.enclosing_node(record.track, 0)
        self._samples.add_hook_sample(record.thread, node, record.label, record.time_ns)

    def _start_section(self, record: TimedRecord, process: Entry) -> None:
        process.open_count += 1
        process.open_sections += 1
        self._table.create(
            entries.OPEN_SECTION,
            record.fields.get(fmt.FIELD_SECTION, -1),
            label=record.label,
            flags=record.flags,
            start_ns=record.time_ns,
            track=record.track,
            thread=record.thread,
        )

    def _stop_section(self, record: TimedRecord, process: Entry) -> None:
        process.open_count -= 1
        process.open_sections -= 1
        self._table.pop(entries.OPEN_SECTION, record.fields.get(fmt.FIELD_SECTION, -1))
        self._add_unnested_span(record)

    def _add_unnested_span(self, record: TimedRecord) -> None:
        """Add the span that a section's stop or a loop's end stands for."""
        _, flags, label, end_ns, _, thread, _, fields = record
        start_ns = fields.get(fmt.FIELD_STARTED, -1)
        start_ns = start_ns if 0 <= start_ns <= end_ns else end_ns
        self._spans.add_unnested(label, thread, flags, start_ns, end_ns)

    def _end_loop(self, record: TimedRecord, _: Entry) -> None:
        self._add_unnested_span(record)
        self._open_launch(record).idle_ns = max(record.fields.get(fmt.FIELD_IDLE, 0), 0)

    def _add_loop_worker(self, record: TimedRecord, _: Entry) -> None:
        fields = record.fields
        busy_ns = max(fields.get(fmt.FIELD_BUSY, 0), 0)
        work_ns = max(busy_ns - max(fields.get(fmt.FIELD_PREEMPTED, 0), 0), 0)
        node = self._spans.node(entries.OUTSIDE_NODE, record.label)
        thread = self._spans.thread_key(fields.get(fmt.FIELD_THREAD, -1) & _LOW_HALF)
        self._tally(node, record.kind, fmt.FIELD_BUSY, thread, busy_ns)
        launch = self._table.find(entries.OPEN_LAUNCH, record.track) or self._open_launch(record)
        launch.busy_ns += busy_ns
        launch.work_ns += work_ns
        launch.slowest_ns = max(launch.slowest_ns, busy_ns)
        launch.slowest_work_ns = max(launch.slowest_work_ns, work_ns)

    def _open_launch(self, record: TimedRecord) -> Entry:
        """Start a launch of a loop on the record's track, in place of the track's previous one."""
        launches = self._table.find(_LAUNCHES) or self._table.create(_LAUNCHES, tracks=())
        tracks = [track for track in launches.tracks if track != record.track]
        self._close_launch(record.track)
        if len(tracks) == entries.MAX_OPEN_LAUNCHES:
            self._close_launch(tracks.pop(0))
        launches.tracks = (*tracks, record.track)
        node = self._spans.node(entries.OUTSIDE_NODE, record.label)
        return self._table.create(entries.OPEN_LAUNCH, record.track, node=node)

    def _close_launch(self, track: int) -> None:
        """Add a track's open launch, if it has one, to the sums of its loop."""
        if launch := self._table.pop(entries.OPEN_LAUNCH, track):
            # The idle time tells the size of the team, which counts the workers that never ran.
            team_size = (launch.idle_ns + launch.busy_ns) // max(launch.slowest_ns, 1)
            loop = self._table.get(entries.LOOP, launch.node)
            loop.idle_ns += launch.idle_ns
            loop.slowest_ns += launch.slowest_ns
            loop.slowest_work_ns += launch.slowest_work_ns
            loop.mean_work_ns += launch.work_ns // max(team_size, 1)
