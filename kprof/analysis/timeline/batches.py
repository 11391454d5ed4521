"""The data types that a `SpanStream` yields. Times are in trace time, in nanoseconds."""

from typing import NamedTuple, TypeVar

import numpy as np

from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import IntArray

_Columns = TypeVar("_Columns", bound=tuple[IntArray, ...])


class SpanLabel(NamedTuple):
    """The name, kind, space and source location of a span or a mark."""

    name: str
    kind: str  # as in the summary's rows; also "mark", and "pause" for pausing and resuming
    space: str
    file: str  # "" if unknown
    line: int  # 0 if unknown


class Window(NamedTuple):
    """An interval of time, including both ends. The default covers every run."""

    from_ns: int = -2 * MAX_TIME_NS
    to_ns: int = 2 * MAX_TIME_NS - 1


class TimelineSpans(NamedTuple):
    """Spans as NumPy columns."""

    track: IntArray  # indexes into the stream's `tracks`
    label: IntArray  # indexes into the stream's `labels`
    node: IntArray  # its node in the stream's `tree`
    thread: IntArray  # the number of the thread that emitted the span
    depth: IntArray  # the number of spans that are open around it on its track
    start_ns: IntArray
    end_ns: IntArray
    self_ns: IntArray  # its duration, less that of the spans inside it on its track
    compile_ns: IntArray  # the time spent compiling inside it
    unfinished: IntArray  # true if it never ended; `end_ns` is then the end of the recording
    continued: IntArray  # true if another span counts this call, as with the steps of a generator
    bytes: IntArray  # -1 if unknown
    flops: IntArray  # -1 if unknown
    # Sequence numbers. In this order, a track's begins, ends and marks nest correctly even where
    # their times are equal.
    begin_order: IntArray  # -1 if an earlier batch had the begin in its `opened`
    end_order: IntArray


class TimelineInstants(NamedTuple):
    """Marks, or the begins of spans, as NumPy columns. See `TimelineSpans` for their meaning."""

    track: IntArray
    label: IntArray
    time_ns: IntArray
    order: IntArray


class MemoryLevels(NamedTuple):
    """The live bytes in memory spaces after each change. Each space has its own track."""

    track: IntArray
    time_ns: IntArray
    bytes: IntArray


class SampleFrame(NamedTuple):
    """One frame of a sampled stack: a line of Python or compiled code, or a native function."""

    function: str
    file: str  # the source file; "" if unknown, as for a native function
    line: int  # 0 if unknown
    library: str  # of a native function; otherwise ""
    compiled: bool  # numba compiled it


class TimelineSamples(NamedTuple):
    """The line sampler's samples as NumPy columns, in time order."""

    thread: IntArray  # the thread's id in the operating system
    time_ns: IntArray  # the end of the time that the sample stands for
    weight_ns: IntArray  # CPU time, or wall time if the thread was waiting
    waiting: IntArray  # true if the thread was blocked
    stack: IntArray  # indexes into `SampledStacks.stacks`


_EMPTY = np.zeros(0, np.int64)
NO_SAMPLES = TimelineSamples(_EMPTY, _EMPTY, _EMPTY, np.zeros(0, bool), _EMPTY)


class TimelineBatch(NamedTuple):
    """One batch of one process's timeline. Any of its groups of columns may be empty."""

    process: int  # its index in `run.processes`
    spans: TimelineSpans  # the spans that ended in this batch, in no particular order
    opened: TimelineInstants  # the begins of spans that end in a later batch
    marks: TimelineInstants
    levels: MemoryLevels
    samples: TimelineSamples = NO_SAMPLES  # only if the stream was asked for them


NO_SPANS = TimelineSpans(*[_EMPTY] * len(TimelineSpans._fields))._replace(
    unfinished=np.zeros(0, bool), continued=np.zeros(0, bool)
)
NO_INSTANTS = TimelineInstants(_EMPTY, _EMPTY, _EMPTY, _EMPTY)
NO_LEVELS = MemoryLevels(_EMPTY, _EMPTY, _EMPTY)


def concatenate_columns(tables: list[_Columns], empty: _Columns) -> _Columns:
    """Concatenate named tuples of columns, column by column. With no tables, return `empty`."""
    if len(tables) < 2:
        return tables[0] if tables else empty
    return type(empty)(*map(np.concatenate, zip(*tables, strict=True)))
