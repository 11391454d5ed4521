"""Turning the records of one process into timeline spans, marks and memory levels."""

from collections.abc import Callable, Iterator

import numpy as np

from kprof.analysis.aggregate.file_pass import Ending, find_ending
from kprof.analysis.filter.timeline_start import lost_first_records
from kprof.analysis.pairing import nested
from kprof.analysis.pairing.call_tree import CallTree, row_key
from kprof.analysis.pairing.labels import LabelTable
from kprof.analysis.pairing.sections import Sections
from kprof.analysis.sums import padded_to
from kprof.analysis.timeline.batches import (
    NO_INSTANTS,
    NO_SPANS,
    SpanLabel,
    TimelineBatch,
    TimelineInstants,
    TimelineSpans,
    Window,
    concatenate_columns,
)
from kprof.analysis.timeline.memory import MemoryLevelBuilder
from kprof.analysis.timeline.tracks import Tracks, stream_name
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, has_kind
from kprof.tracefile.read.reader import Reader

_PAUSE_MARK_NAMES = {fmt.PAUSE: "(paused)", fmt.RESUME: "(resumed)"}
_FIRST_THREAD = 1 << 32 | 1  # as a context: thread 1, on its own track
# Labels of these categories never name a span or a mark.
_NOT_SPAN_CATEGORIES = fmt.SAMPLER_CATEGORIES | {fmt.PATH, fmt.MEMORY, fmt.FRAME}


class TimelineBuilder:
    """Builds one process's timeline. Call `add` with each batch from `reader`, then `finish`.

    `process_index` is the process's index in the run. `label_index_of` returns a label's index in
    the stream's list of labels, adding it if necessary. Only what overlaps `window` is returned.
    The spans' nodes are added to `tree`, which the processes of a run share.
    """

    def __init__(
        self,
        process_index: int,
        reader: Reader,
        tracks: Tracks,
        label_index_of: Callable[[SpanLabel], int],
        window: Window,
        tree: CallTree,
    ) -> None:
        self._process_index = process_index
        self._reader = reader
        self._tracks = tracks
        self._label_index_of = label_index_of
        self._shift_ns = reader.process.shift_ns
        self._window = window
        self._pairer = nested.Pairer(tree, (nested.ORDER, fmt.FIELD_BYTES, fmt.FIELD_FLOPS))
        self._sections = Sections(tree)
        self._levels = MemoryLevelBuilder(reader, tracks, window)
        self._labels = LabelTable(reader.labels, tree)
        # For each of the file's label ids, the index in the stream's labels. It is never empty.
        self._label_indexes = np.zeros(1, np.int64)
        self._records_seen = 0  # also the next sequence number
        # Open spans whose begins have lower sequence numbers have been yielded in `opened`.
        self._first_unannounced = 0
        self._last_ns = reader.process.header.start_ns
        self._cut_ns: int | None = None  # the time that `folded_begins` gave to its spans
        #: Whether any of those spans has been returned.
        self.has_cut_spans = False

    def folded_memory(self) -> Iterator[TimelineBatch]:
        """Yield all the memory levels, if some allocations are folded. Call this before `add`."""
        for levels in self._levels.read_folded():
            yield TimelineBatch(self._process_index, NO_SPANS, NO_INSTANTS, NO_INSTANTS, levels)

    def folded_begins(self) -> Iterator[TimelineBatch]:
        """Begin the spans that were open when a folded file's timeline starts, at that time.

        Call this before `add`. It reads the whole timeline once, to find their ends.
        """
        reader = self._reader
        if not (reader.folded and reader.checkpoint) or reader.folded.totals_only:
            return
        if until_ns := reader.folded.until_ns:
            records = lost_first_records(reader.second_reader(), reader.checkpoint, until_ns)
            if len(begins := records[has_kind(records.kind, (fmt.BEGIN, fmt.SECTION_START))]):
                self._cut_ns = until_ns
                yield self.add(begins)

    def add(self, batch: Batch) -> TimelineBatch:
        """Take the next batch of records, and return what it adds to the timeline."""
        self._learn_labels()
        self._last_ns = max(self._last_ns, int(batch.time[-1]))
        self._add_sequence_numbers(batch)
        kinds = batch.kind
        is_nested = batch.nests
        if is_nested.all():
            return self._timeline_batch([self._pair(batch)], batch[:0])
        span_tables = [self._pair(batch[is_nested])] if is_nested.any() else []
        is_section = (kinds == fmt.SECTION_START) | (kinds == fmt.SECTION_STOP)
        if is_section.any():
            sections = self._sections.add(batch[is_section], self._labels.rows)
            span_tables += self._lay_out_in_lanes(sections, "section")
        if len(loop_ends := batch[kinds == fmt.LOOP_END]):
            loops = self._sections.finished(loop_ends, self._labels.rows)
            span_tables += self._lay_out_in_lanes(loops, "loop")
        if len(device_times := batch[kinds == fmt.DEVICE_TIME]):
            span_tables += self._device_spans(device_times)
        return self._timeline_batch(span_tables, batch[~is_nested])

    def finish(self, exit_ns: int | None) -> tuple[TimelineBatch, Ending]:
        """End the spans that are still open. Return those, and how the process ended.

        `exit_ns` is when its launcher saw it exit, if that is known.
        """
        ending = find_ending(self._reader, self._pairer.open, self._last_ns, exit_ns)
        self._last_ns = int(ending.open_until_ns.max(initial=ending.recorded_until_ns))
        ends = self._pairer.ends_at(ending.open_until_ns)
        self._add_sequence_numbers(ends)
        span_tables = [self._pair(ends)] if len(ends) else []
        sections = self._sections.abandon(ending.recorded_until_ns, self._labels.rows)
        span_tables += self._lay_out_in_lanes(sections, "section")
        batch = self._timeline_batch(span_tables, self._outside_pauses(ending.recorded_until_ns))
        if (lost_from_ns := self._reader.process.header.lost_from_ns) is not None:
            marks = concatenate_columns([batch.marks, self._loss_mark(lost_from_ns)], NO_INSTANTS)
            batch = batch._replace(marks=marks)
        return batch, ending

    def _outside_pauses(self, end_ns: int) -> Batch:
        """Return records on the first thread for each `kprof pause` and `kprof resume`."""
        process = self._reader.process
        start_ns = process.header.start_ns
        pauses = [pause for pause in process.pauses if pause[1] > start_ns]
        times = np.array(pauses, np.int64).ravel().clip(start_ns)
        kinds = np.tile([fmt.PAUSE, fmt.RESUME], len(pauses))
        return Batch(kinds, times, np.full(len(times), _FIRST_THREAD), {})[times <= end_ns]

    def _loss_mark(self, time_ns: int) -> TimelineInstants:
        """Return a mark on the first thread for the time at which the file began to drop events."""
        record = Batch(np.array([fmt.PAUSE]), np.array([time_ns]), np.array([_FIRST_THREAD]), {})
        marks = self._instants(record[self._overlaps_window(record.time, record.time)])
        marks.label[:] = self._label_index_of(SpanLabel("(recording stopped)", "pause", "", "", 0))
        return marks

    def _add_sequence_numbers(self, batch: Batch) -> None:
        batch.fields[nested.ORDER] = np.arange(len(batch)) + self._records_seen
        self._records_seen += len(batch)

    def _timeline_batch(self, span_tables: list[TimelineSpans], others: Batch) -> TimelineBatch:
        """Combine finished spans with newly open ones, and the marks and memory in `others`."""
        opened = NO_INSTANTS
        now_ns = self._last_ns + self._shift_ns
        # Until the window starts, it is not known whether an open span will reach into it.
        if now_ns >= self._window.from_ns:
            begins = self._pairer.open
            begins = begins[begins.field(nested.ORDER) >= self._first_unannounced]
            opened = self._instants(begins[begins.time + self._shift_ns <= self._window.to_ns])
            self._first_unannounced = self._records_seen
        spans = concatenate_columns(span_tables, NO_SPANS)
        levels = self._levels.add(others, now_ns)
        return TimelineBatch(self._process_index, spans, opened, self._marks(others), levels)

    def _instants(self, records: Batch) -> TimelineInstants:
        labels = records.label
        if len(records):  # clip, because a pause or a resume has no valid label
            labels = self._label_indexes.take(labels, mode="clip")
        times = records.time + self._shift_ns
        tracks = self._tracks.for_records(records, self._pairer.open)
        return TimelineInstants(tracks, labels, times, records.field(nested.ORDER))

    def _marks(self, batch: Batch) -> TimelineInstants:
        """Return the marks in the window. Pausing and resuming are shown as marks too."""
        batch = batch[np.isin(batch.kind, (fmt.MARK, *_PAUSE_MARK_NAMES))]
        batch = batch[self._overlaps_window(batch.time, batch.time)]
        marks = self._instants(batch)
        for kind, name in _PAUSE_MARK_NAMES.items():
            chosen = batch.kind == kind
            if chosen.any():
                marks.label[chosen] = self._label_index_of(SpanLabel(name, "pause", "", "", 0))
        return marks

    def _overlaps_window(self, start_ns: IntArray, end_ns: IntArray) -> IntArray:
        """Return which of the intervals, given in file time, overlap the window."""
        from_ns, to_ns = self._window
        return (end_ns + self._shift_ns >= from_ns) & (start_ns + self._shift_ns <= to_ns)

    def _pair(self, begins_and_ends: Batch) -> TimelineSpans:
        """Pair begins with ends, and return the finished spans that overlap the window."""
        paths = begins_and_ends.fields.get(PARENT)
        launching_nodes = None if paths is None else self._labels.nodes_of_paths(paths)
        paired = self._pairer.pair(begins_and_ends, self._labels.rows, launching_nodes).spans
        self._sections.add_compilations(paired)
        begin, spans = self._spans_in_window(paired)
        order = begin.field(nested.ORDER)
        return spans._replace(
            track=self._tracks.for_records(begin, self._pairer.open),
            depth=begin.field(nested.DEPTH),
            begin_order=np.where(order < self._first_unannounced, -1, order),
            end_order=begin.field(nested.END_ORDER),
        )

    def _spans_in_window(self, paired: nested.PairedSpans) -> tuple[Batch, TimelineSpans]:
        """Return the spans that overlap the window, as begin records and as timeline columns.

        The columns for track, depth and order are all 0, for the caller to fill in.
        """
        kept = self._overlaps_window(paired.begin.time, paired.end_ns)
        chosen = slice(None) if kept.all() else np.flatnonzero(kept)
        begin = paired.begin[chosen]
        flags = paired.end_flags[chosen]
        zeros = np.zeros(len(begin), np.int64)
        if self._cut_ns is not None:
            self.has_cut_spans |= bool((begin.time == self._cut_ns).any())
        return begin, TimelineSpans(
            track=zeros,
            label=self._label_indexes[begin.label],
            node=paired.node[chosen],
            thread=begin.thread,
            depth=zeros,
            start_ns=begin.time + self._shift_ns,
            end_ns=paired.end_ns[chosen] + self._shift_ns,
            self_ns=paired.self_ns[chosen],
            compile_ns=paired.compile_ns[chosen],
            unfinished=flags & fmt.END_ABANDONED > 0,
            continued=flags & fmt.END_CONTINUED > 0,
            bytes=begin.field(fmt.FIELD_BYTES),
            flops=begin.field(fmt.FIELD_FLOPS),
            begin_order=zeros,
            end_order=zeros,
        )

    def _device_spans(self, times: Batch) -> Iterator[TimelineSpans]:
        """Return the spans for DEVICE_TIME records, on the tracks of their streams."""
        earliest_ns = self._reader.process.header.start_ns
        start_ns = times.field(fmt.FIELD_STARTED).clip(earliest_ns, times.time)
        order = np.argsort(start_ns, kind="stable")
        begin = Batch(times.head, start_ns, times.context, {})[order]
        duration_ns = times.field(fmt.FIELD_BUSY).clip(0, times.time)[order]
        paired = self._sections.finished(begin, self._labels.rows)
        paired = paired._replace(end_ns=begin.time + duration_ns, self_ns=duration_ns)
        return self._lay_out_in_lanes(paired, "stream")

    def _lay_out_in_lanes(self, paired: nested.PairedSpans, kind: str) -> Iterator[TimelineSpans]:
        """Assign tracks of this `kind` to spans that need not nest. Yields one table, or none.

        Loops are grouped by thread, device work by stream, and sections by name.
        """
        begin, spans = self._spans_in_window(paired)
        if not len(begin):
            return
        key_of_span = begin.thread if kind == "loop" else begin.label
        keys, index = np.unique(key_of_span, return_inverse=True)
        groups: dict[tuple[str, int], int] = {}
        group_of_key = [
            groups.setdefault(self._lane_group(kind, key), len(groups)) for key in keys.tolist()
        ]
        group_of_span = np.array(group_of_key)[index]
        by_group = np.argsort(group_of_span, kind="stable")
        members_by_group = np.split(by_group, np.flatnonzero(np.diff(group_of_span[by_group])) + 1)
        track = np.zeros(len(begin), np.int64)
        for (name, number), members in zip(groups, members_by_group, strict=True):
            starts, ends = spans.start_ns[members], spans.end_ns[members]
            track[members] = self._tracks.assign_lanes(kind, name, number, starts, ends)
        order = self._records_seen + 2 * np.arange(len(begin))
        self._records_seen += 2 * len(begin)
        yield spans._replace(track=track, begin_order=order, end_order=order + 1)

    def _lane_group(self, kind: str, key: int) -> tuple[str, int]:
        """Return the track name and number for `key`: a thread for a loop, or else a label id."""
        if kind == "loop":
            return f"parallel loops of thread {key}", key
        label = self._reader.labels[key]
        if kind == "stream":
            return stream_name(label.dev_id), label.dev_id
        return f"section {label.name}", 0

    def _learn_labels(self) -> None:
        """Add the labels that have been read since the last call to the stream's labels."""
        for label_id, label in self._labels.update().items():
            self._label_indexes = padded_to(self._label_indexes, label_id + 1)
            if label.category not in _NOT_SPAN_CATEGORIES:
                span_label = SpanLabel(*row_key(label), label.file, label.line)
                self._label_indexes[label_id] = self._label_index_of(span_label)
