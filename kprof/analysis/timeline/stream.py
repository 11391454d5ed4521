"""Streaming a run's spans as batches of NumPy columns, in bounded memory.

    stream = SpanStream(open_run(path))
    for batch in stream:  # batches.py describes every column
        spans = batch.spans
        spans.start_ns - stream.start_ns, spans.end_ns - spans.start_ns, spans.depth
        stream.tracks[spans.track[0]]  # Track(process=0, kind="thread", name="thread 1", number=1)
        stream.labels[spans.label[0]]  # SpanLabel(name, kind, space, file, line)
        batch.marks, batch.levels      # marks, and the live bytes in each memory space
        batch.samples                  # only if the stream was given a `SampledStacks`
    stream.end_ns, stream.losses       # known after the last batch

Processes are read one after another. Each span appears once, in the batch in which it ends. So at
one depth of one track, the spans of a later batch follow those of an earlier one.

Sections, parallel loops and work on a device lie at depth 0 on tracks of their own, with an extra
track wherever they overlap. A GPU kernel is therefore two spans with the same label: its launch, on
a thread's track, and its execution, on a stream's track.

A folded file has only the spans that ended after its folded part. One that began in that part is
cut to start where the part ends. `stream.missing` says where that is.
"""

import re
from collections.abc import Iterator

from kprof.analysis.filter import window as filter_window
from kprof.analysis.filter.reader import FilteringReader
from kprof.analysis.findings import data_loss
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.parallel.map_reduce import keep_freed_memory
from kprof.analysis.schema import Finding, Narrowing, drops_calls
from kprof.analysis.timeline.batches import SpanLabel, TimelineBatch, Window
from kprof.analysis.timeline.builder import TimelineBuilder
from kprof.analysis.timeline.samples import SampledStacks
from kprof.analysis.timeline.tracks import Track, Tracks
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.missing_timeline import MissingTimeline, missing_timeline
from kprof.tracefile.read.present import as_of_now
from kprof.tracefile.read.reader import ProgressCallback, Reader
from kprof.tracefile.read.run import Process, Run, exit_times

_THREAD_NAME_KEY = re.compile(fmt.THREAD_NAME_KEY_PREFIX + "([0-9]{1,10})")


def window_of(run: Run, from_ns: int | None, to_ns: int | None) -> Window:
    """Return the window between two times from the run's start. None means no limit."""
    limits = {"from_ns": from_ns, "to_ns": to_ns}
    return Window(**{key: run.start_ns + ns for key, ns in limits.items() if ns is not None})


class SpanStream:
    """One pass over a run's spans. With a `window`, it yields only those that overlap it, whole.

    `on_progress` is called with the number of bytes read, to show progress. With `sampled`, the
    batches also have the line sampler's samples, whose stacks are added to that object. With
    `narrowing`, it yields only the spans that a summary with that filter counts, clipped likewise.
    """

    def __init__(
        self,
        run: Run,
        window: Window | None = None,
        on_progress: ProgressCallback | None = None,
        sampled: SampledStacks | None = None,
        narrowing: Narrowing | None = None,
    ) -> None:
        self.run = as_of_now(run)
        self.window = window or Window()
        self.sampled = sampled
        self._on_progress = on_progress
        self._narrowing = narrowing
        #: These lists grow as the stream is read. They cover every batch that has been yielded.
        self.tracks: list[Track] = []
        self.labels: list[SpanLabel] = []
        self.tree = CallTree()
        #: The names that the program gave to its threads, by process index and thread number. They
        #: are known after a process's last batch.
        self.thread_names: dict[tuple[int, int], str] = {}
        #: When the first process began, which `kprof events` shows as 0, and when the last ended.
        self.start_ns = self.end_ns = run.start_ns
        #: The findings about lost events. They are set after the last batch.
        self.losses: list[Finding] = []
        #: The part of the timeline that has been folded into totals, also set after the last batch.
        self.missing: MissingTimeline | None = None

    @property
    def missing_in_window(self) -> MissingTimeline | None:
        """`missing`, unless all of that part is before the window, and no span was cut by it."""
        if self.missing is None or self.missing.cuts_spans:
            return self.missing
        until_ns = self.missing.until_ns
        is_before = until_ns is not None and self.start_ns + until_ns < self.window.from_ns
        return None if is_before else self.missing

    def __iter__(self) -> Iterator[TimelineBatch]:
        keep_freed_memory()
        run = self.run
        exits = exit_times(run)
        damage, interrupted, foldings = [], [], []
        has_cut_spans = False
        label_indexes: dict[SpanLabel, int] = {}

        def label_index_of(label: SpanLabel) -> int:
            if label_indexes.setdefault(label, len(label_indexes)) == len(self.labels):  # it is new
                self.labels.append(label)
            return label_indexes[label]

        for index, process in enumerate(run.processes):
            reader = self._reader_of(process, exits.get(process.path))
            tracks = Tracks(self.tracks, index)
            builder = TimelineBuilder(index, reader, tracks, label_index_of, self.window, self.tree)
            foldings.append((process, reader.folded))
            if not self._narrowing:  # a filter's reader restores what it needs of a folded part
                yield from builder.folded_memory()
                yield from builder.folded_begins()
            sample_reader = self.sampled and self.sampled.reader_of(reader, self.window)
            for records in reader.batches(on_progress=self._on_progress):
                batch = builder.add(records)
                yield batch._replace(samples=sample_reader.add(records)) if sample_reader else batch
            last_batch, ending = builder.finish(exits.get(process.path))
            self.end_ns = max(self.end_ns, ending.end_ns + process.shift_ns)
            has_cut_spans |= builder.has_cut_spans
            yield last_batch
            for key, name in reader.metadata.items():
                if match := _THREAD_NAME_KEY.fullmatch(key):
                    self.thread_names[index, int(match[1])] = name
            if reader.damage:
                damage.append(f"{process.path} {reader.damage}")
            elif ending.interrupted:
                interrupted.append(process)
        missing = missing_timeline(run, foldings)
        self.missing = missing and missing._replace(cuts_spans=has_cut_spans)
        self.losses = data_loss.losses(run, run.problems + damage, interrupted)

    def _reader_of(self, process: Process, exit_ns: int | None) -> Reader:
        narrowing = self._narrowing
        if narrowing is None:
            return Reader(process)
        window = filter_window.window_of(self.run, narrowing)
        if drops_calls(narrowing):
            is_only_process = len(self.run.processes) == 1
            return FilteringReader(process, narrowing, is_only_process, window, exit_ns)
        return filter_window.WindowReader(process, window, exit_ns)
