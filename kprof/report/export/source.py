"""The input of every export format: a stream of spans, with names and metadata for the run."""

import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kprof._version import __version__
from kprof.analysis.timeline.batches import SampleFrame, SpanLabel, TimelineBatch, Window
from kprof.analysis.timeline.stream import SpanStream
from kprof.common.text import visible
from kprof.report.export.bulk_encode import ALL_ROWS, Rows
from kprof.tracefile.header import get_typed
from kprof.tracefile.read.batch import IntArray

# The values of `SpanEvents.phase`.
BEGIN = 0
END = 1
MARK = 2


class SpanEvents(NamedTuple):
    """Begins, ends and marks as columns, in nesting order. Times count from the run's start."""

    time_ns: IntArray
    phase: IntArray  # BEGIN, END or MARK
    track: IntArray
    label: IntArray
    # Only an end has these. For a begin or a mark they are 0, -1 and -1.
    unfinished: IntArray
    bytes: IntArray
    flops: IntArray


def span_events(batch: TimelineBatch, start_ns: int) -> SpanEvents:
    """Return a batch's spans and marks as separate events. `start_ns` is the run's start."""
    spans, opened, marks = batch.spans, batch.opened, batch.marks
    new = np.flatnonzero(spans.begin_order >= 0)  # an earlier batch had the begins of the others
    order = np.concatenate([spans.end_order, spans.begin_order[new], opened.order, marks.order])
    order = order.argsort(kind="stable")
    counts = [len(spans.track), len(new) + len(opened.track), len(marks.track)]

    def for_ends_only(column: IntArray, default: int) -> IntArray:
        if (column == default).all():
            return np.full(len(order), default)
        return np.append(column, np.full(sum(counts[1:]), default))[order]

    times = [spans.end_ns, spans.start_ns[new], opened.time_ns, marks.time_ns]
    return SpanEvents(
        (np.concatenate(times)[order] - start_ns).clip(0),
        np.repeat([END, BEGIN, MARK], counts)[order],
        np.concatenate([spans.track, spans.track[new], opened.track, marks.track])[order],
        np.concatenate([spans.label, spans.label[new], opened.label, marks.label])[order],
        for_ends_only(spans.unfinished, 0),
        for_ends_only(spans.bytes, -1),
        for_ends_only(spans.flops, -1),
    )


def group_by_arguments(events: SpanEvents) -> Iterator[tuple[Rows, bool, dict[str, IntArray]]]:
    """Group the events by which optional arguments they have, so that each group has one layout.

    Yields each group's rows, whether its spans are unfinished, and its metrics' values by name.
    """
    metrics = {"bytes": events.bytes, "flops": events.flops}
    # One bit for each optional argument.
    layouts = events.unfinished << 2 | (events.bytes >= 0) << 1 | (events.flops >= 0)
    if not layouts.any():
        yield ALL_ROWS, False, {}
        return
    for layout in np.flatnonzero(np.bincount(layouts)).tolist():
        rows = np.flatnonzero(layouts == layout)
        known = {name: column[rows] for name, column in metrics.items() if column[rows[0]] >= 0}
        yield rows, bool(events.unfinished[rows[0]]), known


def display_name(label: SpanLabel) -> str:
    """Return the name to export for a span or a mark, with control characters escaped."""
    # A compilation has its function's name. Viewers label and colour spans by name, so without a
    # suffix it would look like a call.
    return visible(label.name) + (" (compiling)" if label.kind == "compile" else "")


def frame_name(frame: SampleFrame) -> str:
    """Return the name to export for a sampled frame, such as "step (heat.py:42, compiled)".

    Viewers show only names in their flame graphs, so the name has the line or the library too.
    """
    location = os.path.basename(frame.file) + (
        f":{frame.line}" if frame.file and frame.line else ""
    )
    origin = "compiled" if frame.compiled else ""
    details = ", ".join(filter(None, [location, frame.library, origin]))
    return visible(f"{frame.function} ({details})" if details else frame.function)


class ExportSource:
    """A stream of spans to export, with names and pids for its processes. Iterate it only once.

    In all text that it returns, control characters and lone surrogates are escaped.
    """

    def __init__(self, stream: SpanStream, scratch: str | None = None) -> None:
        self.stream = stream
        self.scratch = scratch  # the folder for temporary files
        self.spans = 0  # the number read so far
        self.samples = 0  # the same
        self._batches = self._count_spans()
        run = stream.run
        self.process_names = [self._process_name(index) for index in range(len(run.processes))]
        # Viewers identify a process by its pid. But a pid can recur on another host or after an
        # exec, so later processes with that pid get an unused one.
        self.pids: list[int] = []
        taken = {process.header.pid for process in run.processes}
        self.spare_pids = (pid for pid in itertools.count(1) if pid not in taken)
        seen = set()
        for pid in (process.header.pid for process in run.processes):
            is_usable = pid not in seen and 0 < pid < 1 << 31
            self.pids.append(pid if is_usable else next(self.spare_pids))
            seen.add(pid)

    def _count_spans(self) -> Iterator[TimelineBatch]:
        for batch in self.stream:
            self.spans += len(batch.spans.track)
            self.samples += len(batch.samples.stack)
            yield batch

    def __iter__(self) -> Iterator[TimelineBatch]:
        return self._batches

    def skip_to(self, is_wanted: Callable[[TimelineBatch], bool]) -> bool:
        """Discard batches until one `is_wanted`. Return whether there is such a batch."""
        for batch in self._batches:
            if is_wanted(batch):
                self._batches = itertools.chain([batch], self._batches)
                return True
        return False

    @property
    def first_ns(self) -> int:
        """When the window starts, counted from the run's start."""
        return max(self.stream.window.from_ns - self.stream.start_ns, 0)

    @property
    def command(self) -> str:
        """The profiled command line, or "" if it is unknown."""
        run = self.stream.run
        commands = [launch.command for launch in run.launches]
        commands += [
            get_typed(process.header.meta, "command", list) or [] for process in run.processes
        ]
        return visible(shlex.join(next(filter(None, commands), [])))

    @property
    def losses(self) -> list[str]:
        """The messages about lost events. They are known only after the last batch."""
        return [visible(loss["message"]) for loss in self.stream.losses]

    @property
    def folding_note(self) -> str:
        """What the window lacks because it was folded, or "". It is known after the last batch."""
        missing = self.stream.missing_in_window
        return f"{missing.message}." if missing else ""

    def metadata(self) -> dict[str, Any]:
        """Return the description of the run to store in the export, after the last batch."""
        stream = self.stream
        from_ns, to_ns = (
            None if limit_ns == no_limit else limit_ns - stream.start_ns
            for limit_ns, no_limit in zip(stream.window, Window(), strict=True)
        )
        return {
            "version": __version__,
            "command": self.command,
            "complete": not stream.losses,
            "dropped_events": sum(process.header.dropped for process in stream.run.processes),
            "losses": self.losses,
            "from_ns": from_ns,
            "to_ns": to_ns,
            "timeline_from_ns": stream.missing.until_ns if stream.missing else 0,
        }

    def thread_name(self, process_index: int, thread_id: int) -> str:
        """Return the name of a sampled thread, given its id in the operating system."""
        is_main = thread_id == self.stream.run.processes[process_index].header.pid
        return "the main thread" if is_main else f"tid {thread_id}"

    def _process_name(self, index: int) -> str:
        process = self.stream.run.processes[index]
        words = [] if process.rank is None else [f"rank {process.rank}"]
        if process.is_worker:
            words.append("worker")
        host = f" on {visible(process.host)}" if process.host else ""
        return f"{' '.join(words) or 'main'} (pid {process.header.pid}{host})"
