"""A reader that clips a file's records to a window of time: `--from` and `--to`.

The window includes its start, and not its end. Something that lasts, such as a span or a sample, is
kept if any of it is inside. Its records are then moved to the edges that it crosses, and the
amounts that it carries shrink in proportion. The rest of the analysis needs no knowledge of that.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kprof.analysis.aggregate.file_pass import Ending, ProcessResult, find_ending
from kprof.analysis.filter.device_times import LaunchMatcher
from kprof.analysis.filter.timeline_start import lost_first_records
from kprof.analysis.pairing.nested import pair_indexes
from kprof.analysis.schema import Narrowing
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import (
    Batch,
    IntArray,
    concatenate,
    empty_batch,
    has_kind,
    last_of_each,
)
from kprof.tracefile.read.reader import ProgressCallback, Reader
from kprof.tracefile.read.run import Process, Run

_NO_RECORDS = empty_batch()
_MEMORY_KINDS = (fmt.ALLOCATE, fmt.DEALLOCATE, fmt.RENAME)
_SECTION_KINDS = fmt.kinds_kept(fmt.KEEP_WITH_SECTION)
_LOOP_KINDS = fmt.kinds_kept(fmt.KEEP_WITH_LOOP)
_DECLARED_TAGS = (fmt.FIELD_BYTES, fmt.FIELD_FLOPS)
_LOOP_TIME_TAGS = (fmt.FIELD_IDLE, fmt.FIELD_BUSY, fmt.FIELD_PREEMPTED)


class Window(NamedTuple):
    """The time from `start_ns` up to, and not including, `end_ns`."""

    start_ns: int
    end_ns: int

    def clip(self, start_ns: int, end_ns: int) -> tuple[int, int]:
        """Return the part of an interval that is inside. If none is, its length is 0."""
        return (
            min(max(start_ns, self.start_ns), self.end_ns),
            min(max(end_ns, self.start_ns), self.end_ns),
        )

    def overlaps(self, start_ns: IntArray, end_ns: IntArray) -> IntArray:
        """Return a mask of the intervals that begin inside, or last into it."""
        return (start_ns < self.end_ns) & ((start_ns >= self.start_ns) | (end_ns > self.start_ns))

    def share_inside(self, start_ns: IntArray, end_ns: IntArray) -> IntArray:
        """Return the fraction of each interval that is inside, or 1 if its length is 0."""
        outside_ns = end_ns - start_ns - (end_ns.clip(*self) - start_ns.clip(*self))
        shares: IntArray = 1 - outside_ns / (end_ns - start_ns).clip(1)
        return shares


def window_of(run: Run, narrowing: Narrowing | None) -> Window | None:
    """Return a filter's window in trace time, or None if it has none."""
    if narrowing is None or "from_ns" not in narrowing:
        return None
    to_ns = narrowing.get("to_ns")
    end_ns = MAX_TIME_NS if to_ns is None else run.start_ns + to_ns
    return Window(run.start_ns + narrowing["from_ns"], end_ns)


class _Spans(NamedTuple):
    """A batch with the spans that were open before it, and which of its records belong together."""

    records: Batch  # the begins of those spans, and then the batch
    begins: IntArray  # the index of each span's begin
    ends: IntArray  # the index of its end, which is valid only if it is closed
    closed: IntArray

    @classmethod
    def pair(cls, already_open: Batch, batch: Batch) -> "_Spans":
        records = concatenate([already_open, batch])
        nesting = np.flatnonzero(records.nests)
        begins, ends, closed = pair_indexes(
            Batch(records.head, records.time, records.context, {})[nesting]
        )
        return cls(records, nesting[begins], nesting[ends], closed)

    @property
    def end_ns(self) -> IntArray:
        """When each span ended, or MAX_TIME_NS if it is still open."""
        return np.where(self.closed, self.records.time[self.ends], MAX_TIME_NS)

    @property
    def still_open(self) -> Batch:
        return self.records[np.sort(self.begins[~self.closed])]


class WindowReader(Reader):
    """Yields the records of a `window`, which is in trace time, or every record if it is None.

    `exit_ns` is as for `find_ending`.
    """

    def __init__(self, process: Process, window: Window | None, exit_ns: int | None) -> None:
        super().__init__(process, with_ids=True)
        self._whole_process, self._exit_ns = process, exit_ns
        self._window = window and Window(*(ns - process.shift_ns for ns in window))
        self._launches = LaunchMatcher(self.labels)
        self._has_started = False  # whether a record at or after the window's start has been read
        self._last_ns = process.header.start_ns  # of a record other than a stack sample
        self._open_spans = _NO_RECORDS  # their begins, with their own times
        self._running_sections = _NO_RECORDS  # their starts, likewise
        self._latest_loops = _NO_RECORDS  # the end of each track's latest parallel loop
        self._is_paused = bool(process.header.flags & fmt.FILE_PAUSED)
        self._process_ending: Ending | None = None
        if self._window:
            self.process = process._replace(
                header=process.header._replace(flags=process.header.flags & ~fmt.FILE_PAUSED),
                pauses=tuple(self._window.clip(*pause) for pause in process.pauses),
                window_start_ns=self._window.start_ns,
            )

    def batches(
        self,
        size: int | None = None,
        on_progress: ProgressCallback | None = None,
        growing: bool = False,
    ) -> Iterator[Batch]:
        # The file is read to its end, since only there may a span that began in the window end.
        batches = super().batches(size, on_progress, growing)
        if self.folded and (self.folded.until_ns or self.folded.totals_only):
            until_ns = self.folded.until_ns
            if self.folded.totals_only or not (self._window and self._window.start_ns > until_ns):
                return  # `summary.folding.check_timeline` refuses this filter
            assert self.checkpoint is not None
            first = lost_first_records(self.second_reader(), self.checkpoint, until_ns)
            batches = itertools.chain([first], batches)
        if self._window is None:
            yield from batches
            return
        for batch in batches:
            times = batch.time[batch.kind != fmt.STACK_SAMPLE]
            self._last_ns = int(times.max(initial=self._last_ns))
            yield from filter(None, self._clip(batch, self._window, int(batch.time[-1])))
        yield from filter(None, self._last_batches(self._window))

    def correct(self, result: ProcessResult) -> ProcessResult:
        """Return the pass's `result`, with what the clipped records could not tell it."""
        if self._window is None or (ending := self._process_ending) is None:
            return result
        lost_from_ns, lost_until_ns = self._window.clip(ending.recorded_until_ns, ending.end_ns)
        return result._replace(
            end_ns=ending.end_ns + self.process.shift_ns,
            unrecorded_ns=lost_until_ns - lost_from_ns,
            interrupted=ending.interrupted,
            leak_candidates=[],  # a block that outlives the window has not leaked
        )

    def _last_batches(self, window: Window) -> Iterator[Batch]:
        """Yield the records for the edges that the process reached after its last record."""
        ending = find_ending(self, self._open_spans, self._last_ns, self._exit_ns)
        self._process_ending = ending
        if not self._has_started and ending.recorded_until_ns > window.start_ns:
            yield from self._clip(_NO_RECORDS, window, window.start_ns)
        if ending.recorded_until_ns < window.end_ns:
            return  # what is still open is unfinished, as it is without a window
        spans, sections = (
            each[each.time < window.end_ns] for each in (self._open_spans, self._running_sections)
        )
        sections.fields[fmt.FIELD_STARTED] = sections.time.clip(window.start_ns)
        yield concatenate(
            [
                _as_kind(fmt.END, Batch(spans.head, spans.time, spans.context, {}), window.end_ns),
                _as_kind(fmt.SECTION_STOP, sections, window.end_ns),
                _switch(fmt.RESUME, window.end_ns),
            ]
        )

    def _clip(self, batch: Batch, window: Window, reached_ns: int) -> Iterator[Batch]:
        """Yield what is kept of a batch, after which the file has been read up to `reached_ns`."""
        carried, is_first = len(self._open_spans), not self._has_started
        self._has_started |= reached_ns >= window.start_ns
        spans = _Spans.pair(self._open_spans, batch)
        self._open_spans = spans.still_open
        records = spans.records
        kinds, times = records.kind, records.time
        at_start = _NO_RECORDS
        if is_first:
            # Blocks from before the window count for its peak. See `Process.window_start_ns`.
            yield records[has_kind(kinds, _MEMORY_KINDS) & (times < window.start_ns)]
            at_start = self._state_at_start(batch, window)
        else:
            self._follow_sections(batch)

        keep = window.overlaps(times, times) & ~records.nests
        kept_spans = window.overlaps(times[spans.begins], spans.end_ns) & self._has_started
        keep[spans.begins[kept_spans]] = True
        keep[spans.ends[kept_spans & spans.closed]] = True
        stops = kinds == fmt.SECTION_STOP
        keep[stops] = window.overlaps(records.field(fmt.FIELD_STARTED)[stops], times[stops])
        self._clip_loops(records, keep, window)
        _clip_samples(records, keep, window)

        # Take each begin once: in the first batch that shows whether its span reaches the window.
        is_due = np.ones(len(records), bool)
        if not self._has_started:
            is_due[spans.begins[~spans.closed]] = False
        elif not is_first:
            is_due[:carried] = False
        records, keep = records[is_due], keep[is_due]
        self._launches.match(records, keep)
        if not self._has_started:
            return
        kept = records[keep]
        self._scale_declared_work(kept, window)
        has_start = has_kind(kept.kind, (fmt.SECTION_STOP, fmt.LOOP_END))
        if fmt.FIELD_STARTED in kept.fields:
            started_ns = kept.fields[fmt.FIELD_STARTED]
            started_ns[has_start] = started_ns[has_start].clip(window.start_ns)
        kept.time = kept.time.clip(*window)
        yield concatenate([at_start, kept])

    def _state_at_start(self, batch: Batch, window: Window) -> Batch:
        """Follow a batch. Return records for the sections and the pause at the window's start."""
        kinds = batch.kind
        ends_at_start = (kinds == fmt.SECTION_STOP) & (batch.time == window.start_ns)
        ends_at_start &= batch.field(fmt.FIELD_STARTED) < window.start_ns
        is_before = (batch.time < window.start_ns) | ends_at_start
        if len(switches := kinds[is_before & has_kind(kinds, (fmt.PAUSE, fmt.RESUME))]):
            self._is_paused = switches[-1] == fmt.PAUSE
        self._follow_sections(batch[is_before])
        state = [_as_kind(fmt.SECTION_START, self._running_sections, window.start_ns)]
        self._follow_sections(batch[~is_before])
        start_ns = max(window.start_ns, self.process.header.start_ns)
        if self._is_paused and start_ns < window.end_ns:
            state.append(_switch(fmt.PAUSE, start_ns))
        return concatenate(state)

    def _follow_sections(self, batch: Batch) -> None:
        if len(new := batch[has_kind(batch.kind, _SECTION_KINDS)]):
            switches = concatenate([self._running_sections, new])
            latest = switches[last_of_each(switches.field(fmt.FIELD_SECTION))]
            self._running_sections = latest[latest.kind == fmt.SECTION_START]

    def _clip_loops(self, records: Batch, keep: IntArray, window: Window) -> None:
        """Choose among the records of parallel loops, and scale their workers' times."""
        indexes = np.flatnonzero(has_kind(records.kind, _LOOP_KINDS))
        if not len(indexes):
            return
        # A worker's record follows its loop's end on the same track, possibly in the next batch.
        carried = len(self._latest_loops)
        loops = concatenate([self._latest_loops, records[indexes]])
        is_end = loops.kind == fmt.LOOP_END
        order = np.argsort(loops.track, kind="stable")
        end_of = np.empty_like(order)
        end_of[order] = order[np.maximum.accumulate(np.arange(len(order)) * is_end[order])]
        self._latest_loops = loops[is_end][last_of_each(loops.track[is_end])]
        ends = loops[end_of[carried:]]
        started_ns = ends.field(fmt.FIELD_STARTED)
        keep[indexes] = window.overlaps(started_ns, ends.time)
        _scale(records, _LOOP_TIME_TAGS, indexes, window.share_inside(started_ns, ends.time))

    def _scale_declared_work(self, kept: Batch, window: Window) -> None:
        """Scale the bytes and flops of the spans that cross an edge, so that their rates are right.

        Work on a device is left alone, as its device time is.
        """
        declares = (kept.field(fmt.FIELD_BYTES) >= 0) | (kept.field(fmt.FIELD_FLOPS) >= 0)
        declares &= (kept.kind == fmt.BEGIN) & ~self._launches.is_on_device(kept.label)
        if not declares.any():
            return
        crossing = self._spans_that_cross
        indexes = np.flatnonzero(declares & np.isin(kept.time, [key[0] for key in crossing]))
        begins = kept[indexes]
        end_ns = np.array([crossing.get(key, key[0]) for key in _span_keys(begins)], np.int64)
        _scale(kept, _DECLARED_TAGS, indexes, window.share_inside(begins.time, end_ns))

    @functools.cached_property
    def _spans_that_cross(self) -> dict[tuple[int, int, int], int]:
        """The end of each finished span that crosses an edge, by its begin, track and label.

        A begin is yielded before its end has been read, so this takes a pass of its own.
        """
        found: dict[tuple[int, int, int], int] = {}
        open_spans = _NO_RECORDS
        for batch in Reader(self._whole_process).batches():
            spans = _Spans.pair(open_spans, Batch(batch.head, batch.time, batch.context, {}))
            open_spans = spans.still_open
            begins, end_ns = spans.records[spans.begins[spans.closed]], spans.end_ns[spans.closed]
            for edge_ns in self._window or ():
                crosses = (begins.time < edge_ns) & (edge_ns < end_ns)
                keys = _span_keys(begins[crosses])
                found.update(zip(keys, end_ns[crosses].tolist(), strict=True))
        return found


def _span_keys(begins: Batch) -> Iterator[tuple[int, int, int]]:
    """Yield the time, the track and the label of each begin, which together identify its span."""
    return zip(begins.time.tolist(), begins.track.tolist(), begins.label.tolist(), strict=True)


def _clip_samples(records: Batch, keep: IntArray, window: Window) -> None:
    """Choose among the stack samples, and reduce their weights. One covers the time before it."""
    if fmt.FIELD_WEIGHT not in records.fields:
        return
    weights = records.fields[fmt.FIELD_WEIGHT]
    samples = np.flatnonzero((records.kind == fmt.STACK_SAMPLE) & (weights > 0))
    end_ns = records.time[samples]
    weights[samples] = end_ns.clip(*window) - (end_ns - weights[samples]).clip(*window)
    keep[samples] = weights[samples] > 0


def _scale(records: Batch, tags: tuple[int, ...], indexes: IntArray, shares: IntArray) -> None:
    """Multiply some fields of the records at `indexes`, where they have them, by `shares`."""
    for tag in records.fields.keys() & tags:
        column = records.fields[tag]
        changes = (column[indexes] > 0) & (shares < 1)
        column[indexes[changes]] = (column[indexes[changes]] * shares[changes]).round()


def _as_kind(kind: int, records: Batch, time_ns: int) -> Batch:
    """Return records with the labels, contexts and fields of others, and this kind and time."""
    heads = records.label << fmt.REF_SHIFT | kind
    return Batch(heads, np.full(len(records), time_ns), records.context, records.fields)


def _switch(kind: int, time_ns: int) -> Batch:
    """Return a PAUSE or a RESUME record."""
    return Batch(np.array([kind]), np.array([time_ns]), np.zeros(1, np.int64), {})
