"""The line sampler's samples on a timeline, with their stacks resolved to named frames."""

import numpy as np

from kprof.analysis.lines.frames import Frame
from kprof.analysis.lines.resolver import MAX_SPANS, Stack, StackResolver
from kprof.analysis.symbols.libraries import LibrarySymbols
from kprof.analysis.timeline.batches import NO_SAMPLES, SampleFrame, TimelineSamples, Window
from kprof.tracefile import layout as fmt
from kprof.tracefile.fold_layout import MAX_SAMPLE_WEIGHT_NS
from kprof.tracefile.read.batch import PARENT, Batch
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Run

_LEFT_OUT = -1  # in place of a stack's index


class SampledStacks:
    """The distinct frames and stacks of a run's samples. They grow as a `SpanStream` is read.

    With `within`, only the samples from inside a span of that name are kept. That includes those
    of the workers of a parallel loop that was launched there.
    """

    def __init__(self, run: Run, within: str | None = None) -> None:
        self.within = within
        self.frames: list[SampleFrame] = []
        #: Each stack is indexes into `frames`, outermost first. None is empty.
        self.stacks: list[tuple[int, ...]] = []
        #: The names of the spans that were open at any sample in the window, whether kept or not.
        self.span_names: set[str] = set()
        self._symbols = LibrarySymbols(process.trace for process in run.processes if process.trace)
        self._frame_indexes: dict[SampleFrame, int] = {}
        self._stack_indexes: dict[tuple[int, ...], int] = {}

    def reader_of(self, reader: Reader, window: Window) -> "SampleReader":
        """Return what extracts the samples in `window` from the batches of one file."""
        return SampleReader(self, reader, StackResolver(reader, self._symbols), window)

    def index_of(self, stack: Stack) -> int:
        """Return the index of a stack, which is added if it is new."""
        indexes = tuple(self._frame_index(_sample_frame(frame)) for frame in stack.shown_frames)
        if indexes not in self._stack_indexes:
            self._stack_indexes[indexes] = len(self.stacks)
            self.stacks.append(indexes)
        return self._stack_indexes[indexes]

    def _frame_index(self, frame: SampleFrame) -> int:
        if frame not in self._frame_indexes:
            self._frame_indexes[frame] = len(self.frames)
            self.frames.append(frame)
        return self._frame_indexes[frame]


class SampleReader:
    """Extracts the samples from the batches of the file that `reader` reads."""

    def __init__(
        self, sampled: SampledStacks, reader: Reader, resolver: StackResolver, window: Window
    ) -> None:
        self._sampled = sampled
        self._reader = reader
        self._resolver = resolver
        self._window = window
        # By the labels of the Python stack, the native stack and the call path.
        self._stack_indexes: dict[tuple[int, int, int], int] = {}

    def add(self, records: Batch) -> TimelineSamples:
        """Return the samples among `records`. One that crosses the window's edge is cut there."""
        if fmt.FIELD_WEIGHT not in records.fields:
            return NO_SAMPLES
        weights = records.field(fmt.FIELD_WEIGHT)
        samples = records[
            (records.kind == fmt.STACK_SAMPLE) & (weights > 0) & (weights <= MAX_SAMPLE_WEIGHT_NS)
        ]
        times = samples.time + self._reader.process.shift_ns
        starts = np.maximum(times - samples.field(fmt.FIELD_WEIGHT), self._window.from_ns)
        ends = np.minimum(times, self._window.to_ns)
        in_window = starts < ends
        samples, starts, ends = samples[in_window], starts[in_window], ends[in_window]

        native_stacks = samples.field(fmt.FIELD_NATIVE_STACK).tolist()
        self._resolver.prefetch(native_stacks)
        columns = (samples.label.tolist(), native_stacks, samples.field(PARENT).tolist())
        stacks = np.array(list(map(self._stack_index, *columns)), np.int64)
        is_waiting = samples.flags & fmt.SAMPLE_WAITING > 0
        result = TimelineSamples(samples.thread, ends, ends - starts, is_waiting, stacks)
        return TimelineSamples(*(column[stacks != _LEFT_OUT] for column in result))

    def _stack_index(self, python_stack: int, native_stack: int, path: int) -> int:
        key = python_stack, native_stack, path
        if key not in self._stack_indexes:
            names = self._span_names(path)
            self._sampled.span_names |= names
            self._stack_indexes[key] = _LEFT_OUT
            if self._sampled.within is None or self._sampled.within in names:
                is_compiling = self._resolver.is_compiling(path)
                stack = self._resolver.resolve(python_stack, native_stack, is_compiling)
                self._stack_indexes[key] = self._sampled.index_of(stack)
        return self._stack_indexes[key]

    def _span_names(self, path: int) -> set[str]:
        """Return the names of the regions, kernels, fences and copies in a call path."""
        labels, names = self._reader.labels, set()
        for _ in range(MAX_SPANS):
            link = labels.get(path)
            if link is None or link.category != fmt.PATH:
                break
            if (span := labels.get(link.last_label)) and span.category <= fmt.COPY:
                names.add(span.name)
            path = link.parent
        return names


def _sample_frame(frame: Frame) -> SampleFrame:
    library = "" if frame.file else frame.library
    return SampleFrame(frame.function, frame.file, frame.line, library, frame.compiled)
