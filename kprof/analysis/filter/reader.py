"""A reader that yields only the records that a filter keeps. Those are then analysed as usual."""

import numbers
from collections.abc import Iterator

import numpy as np

from kprof.analysis.aggregate.file_pass import (
    ProcessResult,
    finish_coverage,
    new_coverage,
    until_loss,
)
from kprof.analysis.filter.device_times import LaunchMatcher
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.filter.selection import Positions, Selection
from kprof.analysis.filter.window import Window, WindowReader
from kprof.analysis.intervals import OpenIntervals, PauseClock
from kprof.analysis.schema import Narrowing, narrowing_of
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import PARENT, Batch, IntArray, concatenate, has_kind
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Process

_SECTION_KINDS = fmt.kinds_kept(fmt.KEEP_WITH_SECTION)
_LOOP_KINDS = fmt.kinds_kept(fmt.KEEP_WITH_LOOP)
_ALWAYS_KEPT_KINDS = fmt.kinds_kept(fmt.KEEP_ALWAYS)


def make_filter(
    within: str | None, skip_first: int, from_ns: int | None = None, to_ns: int | None = None
) -> Narrowing | None:
    """Check a user's arguments, and return their filter, or None if they would keep everything."""
    if within is not None and not isinstance(within, str):
        raise TypeError(f"within must be a region's name, not {within!r}")
    if isinstance(skip_first, bool) or not isinstance(skip_first, int | np.integer):
        raise TypeError(f"skip_first must be a number of calls, not {skip_first!r}")
    if skip_first < 0:
        raise ValueError(f"skip_first must be 0 or more, not {skip_first}")
    for name, value in (("from_ns", from_ns), ("to_ns", to_ns)):
        if isinstance(value, bool) or not (value is None or isinstance(value, numbers.Real)):
            raise TypeError(f"{name} must be a number of nanoseconds, not {value!r}")
        if value is not None and not 0 <= value < MAX_TIME_NS // 2:
            raise ValueError(f"{name} is out of range ({value}); None means no limit")
    from_ns, to_ns = (None if value is None else int(value) for value in (from_ns, to_ns))
    if to_ns is not None and to_ns <= (from_ns or 0):
        raise ValueError(f"to_ns ({to_ns}) must be later than from_ns ({from_ns or 0})")
    return narrowing_of(within, int(skip_first), from_ns, to_ns)


class FilteringReader(WindowReader):
    """Yields the records that `narrowing` keeps, as if nothing else had been recorded.

    `is_only_process` says that the run has no other process, whose time could overlap this one's.
    Calls are chosen among what is left after clipping to the `window`.
    """

    def __init__(
        self,
        process: Process,
        narrowing: Narrowing,
        is_only_process: bool,
        window: Window | None = None,
        exit_ns: int | None = None,
    ) -> None:
        super().__init__(process, window, exit_ns)
        self._device_times = LaunchMatcher(self.labels)
        self._has_within = narrowing["within"] is not None
        self._selection = Selection(narrowing, self.labels)
        self.labels = self._selection.labels
        self._clock = PauseClock(self.process.pauses)
        self._coverage = new_coverage(self.process)
        # When a kept span was open, and when any span was. `within` needs only the first.
        self._kept = OpenIntervals(process.shift_ns, may_overlap=not is_only_process)
        self._covered = OpenIntervals(
            process.shift_ns, may_overlap=not (is_only_process or self._has_within)
        )
        self._concurrent_spans = 0  # see `FilterResult`
        self._open_kept_spans = 0  # on all tracks together
        self._kept_sections: set[int] = set()  # the ids of those that are running

    def batches(
        self,
        size: int | None = None,
        on_progress: ProgressCallback | None = None,
        growing: bool = False,
    ) -> Iterator[Batch]:
        for batch in super().batches(size, on_progress, growing):
            self._selection.update_labels()
            positions = self._selection.locate(batch)
            keep = self._choose_records(batch, positions)
            if PARENT in batch.fields:
                batch.fields[PARENT] = positions.paths
            # End the batch with a record that has no effect, to say how far the file has been read.
            last = batch[np.flatnonzero(batch.kind != fmt.STACK_SAMPLE)[-1:]]
            last = Batch(np.full(len(last), fmt.RESUME), last.time, last.context, {})
            if kept := concatenate([batch[keep], last]):
                yield kept

    def finish(self, result: ProcessResult) -> tuple[ProcessResult, FilterResult]:
        """Return the pass's `result`, corrected for the dropped records, and the filter's."""
        coverage = self._coverage
        self._selection.update_labels()  # a window may have left no batch after some labels
        ending = finish_coverage(coverage, self, self._selection.open, self._exit_ns)
        self._kept.finish(self._clock.reading_at(ending.recorded_until_ns))
        self._covered.finish(self._clock.reading_at(ending.recorded_until_ns))

        filtered = FilterResult()
        filtered.kept = self._kept.union
        filtered.covered = self._covered.union
        filtered.concurrent_spans = self._concurrent_spans
        filtered.max_calls = int(self._selection.calls.max())
        if not filtered.max_calls:
            filtered.labels = {
                label for label in self.labels.values() if label.category <= fmt.LOOP
            }
        result = result._replace(
            covered_ns=coverage.covered_ns,
            paused_ns=coverage.paused_ns,
            interrupted=ending.interrupted,
        )
        return result, filtered

    def _choose_records(self, batch: Batch, positions: Positions) -> IntArray:
        """Return the mask of the records to keep, by the rules in `layout.KINDS`.

        This also updates the intervals in which spans were open.
        """
        kinds, steps, kept_steps = batch.kind, positions.steps, positions.kept_steps
        keep: IntArray = positions.in_kept_span.copy()
        starts, stops = kinds == fmt.SECTION_START, kinds == fmt.SECTION_STOP
        if self._has_within:
            # Keep a section only if it starts and stops in one call. A stop has its start's time.
            keep[starts] = False
            keep[stops] &= batch.field(fmt.FIELD_STARTED)[stops] >= positions.kept_since_ns[stops]
            open_kept_spans = kept_steps.cumsum() + self._open_kept_spans
            self._concurrent_spans += int(((open_kept_spans > 0) & (steps > 0) & ~keep).sum())
            self._open_kept_spans = int(open_kept_spans[-1])
        else:
            keep |= positions.outside_spans & ~batch.nests
            loops = has_kind(kinds, _LOOP_KINDS) & positions.outside_spans
            is_launch = kinds[loops] == fmt.LOOP_END
            keep[loops] = self._selection.count_calls(batch.label[loops], is_launch)
            is_past_skipped = self._selection.count_calls(batch.label[starts], starts[starts])
            keep[starts] = positions.in_kept_span[starts] | is_past_skipped
            switches = has_kind(kinds, _SECTION_KINDS)
            keep[switches] = self._match_stops_to_starts(batch[switches], keep[switches])
            steps = steps + starts - stops
            kept_steps = kept_steps + (starts & keep) - (stops & keep)
        keep |= has_kind(kinds, _ALWAYS_KEPT_KINDS)
        self._device_times.match(batch, keep)
        times = self._clock.reading(until_loss(batch.time, self))
        self._kept.add(kept_steps, times)
        self._covered.add(steps, times)
        # An end with no begin closes nothing, so its kind is replaced by 0.
        self._coverage.add(kinds * ((kinds != fmt.END) | (steps < 0)), times)
        return keep

    def _match_stops_to_starts(self, switches: Batch, keep: IntArray) -> IntArray:
        """Change `keep` so that a section's stop is kept if its start was, and return it."""
        kinds, sections = switches.kind.tolist(), switches.field(fmt.FIELD_SECTION).tolist()
        for index, (kind, section) in enumerate(zip(kinds, sections, strict=True)):
            if kind == fmt.SECTION_STOP:
                keep[index] = section in self._kept_sections
                self._kept_sections.discard(section)
            elif keep[index]:
                self._kept_sections.add(section)
        return keep
