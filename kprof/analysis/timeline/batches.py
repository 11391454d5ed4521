"""What a stream of spans is made of. Times are the trace's, in nanoseconds."""

from typing import NamedTuple, TypeVar

import numpy as np

from kprof.tracefile.header import MAX_TIME_NS
from kprof.tracefile.read.batch import Column

_Columns = TypeVar("_Columns", bound=tuple[Column, ...])


class Name(NamedTuple):
    """What a span or a mark is called, and where it is in the source."""

    name: str
    kind: str  # as in the summary's rows; also "mark", and "pause" for pausing and resuming
    space: str
    file: str  # "" if unknown
    line: int  # 0 if unknown


class Window(NamedTuple):
    """A stretch of time, with both of its ends."""

    from_ns: int = -2 * MAX_TIME_NS
    to_ns: int = 2 * MAX_TIME_NS - 1


class TimelineSpans(NamedTuple):
    track: Column  # places in the stream's `tracks`
    label: Column  # places in its `labels`
    thread: Column  # the number of the thread that emitted it
    depth: Column  # how many spans are open round it on its track
    start_ns: Column
    end_ns: Column
    self_ns: Column  # less the spans inside it on its track
    compile_ns: Column  # of the compilations inside it
    unfinished: Column  # it never ended, so `end_ns` is when its record did
    continued: Column  # part of a call that another span counts, as a generator's steps are
    bytes: Column  # -1 if unknown
    flops: Column
    # Sorted by these, a track's begins, ends and marks nest rightly even where times are equal.
    begin_order: Column  # -1 if it was among an earlier piece's `opened`
    end_order: Column


class Moments(NamedTuple):
    track: Column
    label: Column
    time_ns: Column
    order: Column


class Levels(NamedTuple):
    """The bytes alive in a memory space after each change. Each space has a track."""

    track: Column
    time_ns: Column
    bytes: Column


class Piece(NamedTuple):
    """Some of what one process did. Any of its parts may be empty."""

    process: int  # its place in `run.processes`
    spans: TimelineSpans  # those that ended, in no particular order
    opened: Moments  # the begins of spans that a later piece ends
    marks: Moments
    levels: Levels


_NONE = np.zeros(0, np.int64)
NO_SPANS = TimelineSpans(*[_NONE] * len(TimelineSpans._fields))._replace(
    unfinished=np.zeros(0, bool), continued=np.zeros(0, bool)
)
NO_MOMENTS = Moments(_NONE, _NONE, _NONE, _NONE)
NO_LEVELS = Levels(_NONE, _NONE, _NONE)


def joined(parts: list[_Columns], nothing: _Columns) -> _Columns:
    if len(parts) < 2:
        return parts[0] if parts else nothing
    return type(nothing)(*map(np.concatenate, zip(*parts, strict=True)))
