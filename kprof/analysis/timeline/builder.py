"""Turning one process's batches into the pieces of a stream of spans."""

from collections.abc import Callable, Iterator

import numpy as np

from kprof.analysis.aggregate.file_pass import Ending, ending_of
from kprof.analysis.pairing import nested
from kprof.analysis.pairing.call_tree import CallTree, row_key
from kprof.analysis.pairing.sections import Sections
from kprof.analysis.sums import grown
from kprof.analysis.timeline.batches import (
    NO_MOMENTS,
    NO_SPANS,
    Moments,
    Name,
    Piece,
    TimelineSpans,
    Window,
    joined,
)
from kprof.analysis.timeline.memory import LevelMaker
from kprof.analysis.timeline.tracks import Tracks, stream_name
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, Column
from kprof.tracefile.read.decode import labels_after
from kprof.tracefile.read.reader import Reader

_SWITCHES = {fmt.PAUSE: "(paused)", fmt.RESUME: "(resumed)"}


class TimelineBuilder:
    """Give it each of its reader's batches, then finish it."""

    def __init__(
        self,
        index: int,
        reader: Reader,
        tracks: Tracks,
        place_of: Callable[[Name], int],
        window: Window,
    ) -> None:
        self._index, self._reader, self._tracks, self._place_of = index, reader, tracks, place_of
        self._shift_ns, self._window = reader.process.shift_ns, window
        self._tree = CallTree()
        self._pairer = nested.Pairer(self._tree, (nested.ORDER, fmt.FIELD_BYTES, fmt.FIELD_FLOPS))
        self._sections = Sections(self._tree)
        self._levels = LevelMaker(reader, tracks, window)
        self._rows = self._places = np.zeros(0, np.int64)  # both by the file's label
        self._labels_seen = self._records_seen = 0
        self._announced = 0  # open spans that began before this record have been given as opened
        self._last_ns = reader.process.header.start_ns

    def add(self, batch: Batch) -> Piece:
        self._learn_labels()
        kinds, self._last_ns = batch.kind, max(self._last_ns, int(batch.time[-1]))
        self._number(batch)
        nests = kinds <= fmt.END
        if nests.all():
            return self._piece([self._pair(batch)], batch[:0])
        parts = [self._pair(batch[nests])] if nests.any() else []
        if (switches := (kinds == fmt.SECTION_START) | (kinds == fmt.SECTION_STOP)).any():
            parts += self._apart(self._sections.add(batch[switches], self._rows), "section")
        if len(loops := batch[kinds == fmt.LOOP_END]):
            parts += self._apart(self._sections.finished(loops, self._rows), "loop")
        if len(times := batch[kinds == fmt.DEVICE_TIME]):
            parts += self._on_devices(times)
        return self._piece(parts, batch[~nests])

    def finish(self, exit_ns: int | None) -> tuple[Piece, Ending]:
        ending = ending_of(self._reader, self._pairer.open, self._last_ns, exit_ns)
        self._last_ns = ending.seen_ns
        ends = self._pairer.ends_at(ending.seen_ns)
        self._number(ends)
        parts = [self._pair(ends)] if len(ends) else []
        parts += self._apart(self._sections.abandon(ending.seen_ns, self._rows), "section")
        return self._piece(parts, ends[:0]), ending

    def _number(self, batch: Batch) -> None:
        batch.fields[nested.ORDER] = np.arange(len(batch)) + self._records_seen
        self._records_seen += len(batch)

    def _piece(self, parts: list[TimelineSpans], others: Batch) -> Piece:
        opened, now_ns = NO_MOMENTS, self._last_ns + self._shift_ns
        if now_ns >= self._window.from_ns:  # so whatever is open will end no earlier
            begins = self._pairer.open
            begins = begins[begins.field(nested.ORDER) >= self._announced]
            opened = self._moments(begins[begins.time + self._shift_ns <= self._window.to_ns])
            self._announced = self._records_seen
        spans, levels = joined(parts, NO_SPANS), self._levels.add(others, now_ns)
        return Piece(self._index, spans, opened, self._marks(others), levels)

    def _moments(self, records: Batch) -> Moments:
        labels = self._places.take(records.label, mode="clip") if len(records) else records.label
        times = records.time + self._shift_ns
        tracks = self._tracks.of(records, self._pairer.open)
        return Moments(tracks, labels, times, records.field(nested.ORDER))

    def _marks(self, batch: Batch) -> Moments:
        batch = batch[np.isin(batch.kind, (fmt.MARK, *_SWITCHES))]
        batch = batch[self._touches(batch.time, batch.time)]
        marks = self._moments(batch)
        for kind, name in _SWITCHES.items():
            if (chosen := batch.kind == kind).any():
                marks.label[chosen] = self._place_of(Name(name, "pause", "", "", 0))
        return marks

    def _touches(self, start_ns: Column, end_ns: Column) -> Column:
        from_ns, to_ns = self._window
        return (end_ns + self._shift_ns >= from_ns) & (start_ns + self._shift_ns <= to_ns)

    def _pair(self, nesting: Batch) -> TimelineSpans:
        paired = self._pairer.pair(nesting, self._rows).spans
        self._sections.note_compilations(paired)
        begin, spans = self._columns(paired)
        order = begin.field(nested.ORDER)
        return spans._replace(
            track=self._tracks.of(begin, self._pairer.open),
            depth=begin.field(nested.DEPTH),
            begin_order=np.where(order < self._announced, -1, order),
            end_order=begin.field(nested.END_ORDER),
        )

    def _columns(self, paired: nested.PairedSpans) -> tuple[Batch, TimelineSpans]:
        """Return what touches the window, as if it all lay at depth 0 on track 0."""
        kept = self._touches(paired.begin.time, paired.end_ns)
        chosen = slice(None) if kept.all() else np.flatnonzero(kept)
        begin, flags = paired.begin[chosen], paired.end_flags[chosen]
        zeros = np.zeros(len(begin), np.int64)
        return begin, TimelineSpans(
            track=zeros,
            label=self._places[begin.label],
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

    def _on_devices(self, times: Batch) -> Iterator[TimelineSpans]:
        earliest_ns = self._reader.process.header.start_ns
        start_ns = times.field(fmt.FIELD_STARTED).clip(earliest_ns, times.time)
        order = np.argsort(start_ns, kind="stable")
        begin = Batch(times.head, start_ns, times.context, {})[order]
        took_ns = times.field(fmt.FIELD_BUSY).clip(0, times.time)[order]
        paired = self._sections.finished(begin, self._rows)
        return self._apart(paired._replace(end_ns=begin.time + took_ns, self_ns=took_ns), "stream")

    def _apart(self, paired: nested.PairedSpans, kind: str) -> Iterator[TimelineSpans]:
        """Lay out spans that do not nest: by thread, by stream or by name."""
        begin, spans = self._columns(paired)
        if not len(begin):
            return
        ids, index = np.unique(begin.thread if kind == "loop" else begin.label, return_inverse=True)
        families: dict[tuple[str, int], int] = {}
        found = [families.setdefault(self._family(kind, id), len(families)) for id in ids.tolist()]
        family = np.array(found)[index]
        order = np.argsort(family, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(family[order])) + 1)
        track, starts, ends = np.zeros(len(begin), np.int64), spans.start_ns, spans.end_ns
        for (name, number), group in zip(families, groups, strict=True):
            track[group] = self._tracks.lanes(kind, name, number, starts[group], ends[group])
        order = self._records_seen + 2 * np.arange(len(begin))
        self._records_seen += 2 * len(begin)
        yield spans._replace(track=track, begin_order=order, end_order=order + 1)

    def _family(self, kind: str, key: int) -> tuple[str, int]:
        if kind == "loop":
            return f"parallel loops of thread {key}", key
        label = self._reader.labels[key]
        if kind == "stream":
            return stream_name(label.dev_id), label.dev_id
        return f"section {label.name}", 0

    def _learn_labels(self) -> None:
        labels = self._reader.labels
        new = labels_after(labels, self._labels_seen)
        self._labels_seen = len(labels)
        self._places = grown(self._places, 1)
        for label_id, label in new:
            self._rows = grown(self._rows, label_id + 1)
            self._places = grown(self._places, label_id + 1)
            self._rows[label_id] = self._tree.row(label)
            if label.category not in (fmt.PATH, fmt.MEMORY, fmt.FRAME):
                name = Name(*row_key(label), label.file, label.line)
                self._places[label_id] = self._place_of(name)
