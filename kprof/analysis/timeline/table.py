"""Spans as a table: the columns of `trace.spans()` and of a Parquet export."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from kprof.analysis.sums import distinct_with_index
from kprof.analysis.timeline.batches import NO_SPANS, TimelineSpans, concatenate_columns
from kprof.analysis.timeline.stream import SpanStream
from kprof.common.text import visible
from kprof.tracefile.read.batch import IntArray


class TextColumn(NamedTuple):
    """A dictionary-encoded column of strings: row `i` holds `values[index_of_row[i]]`."""

    values: list[str | None]
    index_of_row: IntArray


class NullableColumn(NamedTuple):
    """A column of integers, in which a negative value means unknown."""

    values: IntArray


def table_of(
    stream: SpanStream, spans: TimelineSpans
) -> dict[str, IntArray | TextColumn | NullableColumn]:
    """Return the table's columns by name. Rows are sorted by start time, outermost span first."""
    order = np.lexsort((spans.depth, spans.start_ns))
    spans = TimelineSpans(*(column[order] for column in spans))
    labels = _Lookup(stream.labels, spans.label)
    tracks = _Lookup(stream.tracks, spans.track)
    process_of_row = tracks.numbers(lambda track: track.process)
    processes = _Lookup(stream.run.processes, process_of_row)
    return {
        "name": labels.texts(lambda label: label.name),
        "kind": labels.texts(lambda label: label.kind),
        "space": labels.texts(lambda label: label.space),
        "start_ns": spans.start_ns - stream.start_ns,
        "end_ns": spans.end_ns - stream.start_ns,
        "duration_ns": spans.end_ns - spans.start_ns,
        "self_ns": spans.self_ns,
        "compile_ns": spans.compile_ns,
        "depth": spans.depth,
        "unfinished": spans.unfinished,
        "continued": spans.continued,
        "track": tracks.texts(lambda track: track.name),
        "track_kind": tracks.texts(lambda track: track.kind),
        "thread": spans.thread,
        "process": process_of_row,
        "pid": processes.numbers(lambda process: process.header.pid),
        "host": processes.texts(lambda process: process.host),
        "rank": NullableColumn(
            processes.numbers(lambda process: -1 if process.rank is None else process.rank)
        ),
        "file": labels.texts(lambda label: label.file or None),
        "line": NullableColumn(labels.numbers(lambda label: label.line or -1)),
        "bytes": NullableColumn(spans.bytes),
        "flops": NullableColumn(spans.flops),
    }


def read_table(stream: SpanStream) -> dict[str, IntArray]:
    """Return all of a stream's spans as plain NumPy arrays."""
    spans = concatenate_columns([batch.spans for batch in stream], NO_SPANS)
    return {name: _to_numpy(column) for name, column in table_of(stream, spans).items()}


def _to_numpy(column: IntArray | TextColumn | NullableColumn) -> IntArray:
    """Return a plain array. Text becomes objects, and a nullable column becomes floats with NaN."""
    if isinstance(column, TextColumn):
        return np.array(column.values, object).take(column.index_of_row)
    if isinstance(column, NullableColumn):
        return np.where(column.values < 0, np.nan, column.values)
    return column


class _Lookup:
    """Builds columns from the attributes of `items[indexes]`, visiting each distinct item once."""

    def __init__(self, items: list[Any], indexes: IntArray) -> None:
        used, self._index = distinct_with_index(indexes) if len(indexes) else (indexes, indexes)
        self._items = [items[index] for index in used.tolist()]

    def numbers(self, get: Callable[[Any], int]) -> IntArray:
        return self._per_row(map(get, self._items))

    def texts(self, get: Callable[[Any], str | None]) -> TextColumn:
        codes: dict[str | None, int] = {}
        # Escape the text, because Arrow, and so pandas, cannot hold a lone surrogate.
        texts = (visible(text) if text else text for text in map(get, self._items))
        index = self._per_row(codes.setdefault(text, len(codes)) for text in texts)
        return TextColumn(list(codes), index)

    def _per_row(self, values: Iterable[int]) -> IntArray:
        return np.fromiter(values, np.int64, len(self._items)).take(self._index)
