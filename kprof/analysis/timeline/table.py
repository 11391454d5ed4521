"""Spans as a table: the columns of `trace.spans()` and of a Parquet export."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from kprof.analysis.sums import distinct
from kprof.analysis.timeline.batches import NO_SPANS, TimelineSpans, joined
from kprof.analysis.timeline.stream import SpanStream
from kprof.common.text import visible
from kprof.tracefile.read.batch import Column


class Texts(NamedTuple):
    values: list[str | None]
    index_of_row: Column


class Figures(NamedTuple):
    values: Column  # below 0 where unknown


def table_of(stream: SpanStream, spans: TimelineSpans) -> dict[str, Column | Texts | Figures]:
    """Return the columns, in their order. Rows are sorted by start, outermost first."""
    order = np.lexsort((spans.depth, spans.start_ns))
    spans = TimelineSpans(*(column[order] for column in spans))
    label, track = _Lookup(stream.labels, spans.label), _Lookup(stream.tracks, spans.track)
    process_of_row = track.numbers(lambda one: one.process)
    process = _Lookup(stream.run.processes, process_of_row)
    return {
        "name": label.texts(lambda one: one.name),
        "kind": label.texts(lambda one: one.kind),
        "space": label.texts(lambda one: one.space),
        "start_ns": spans.start_ns - stream.start_ns,
        "end_ns": spans.end_ns - stream.start_ns,
        "duration_ns": spans.end_ns - spans.start_ns,
        "self_ns": spans.self_ns,
        "compile_ns": spans.compile_ns,
        "depth": spans.depth,
        "unfinished": spans.unfinished,
        "continued": spans.continued,
        "track": track.texts(lambda one: one.name),
        "track_kind": track.texts(lambda one: one.kind),
        "thread": spans.thread,
        "process": process_of_row,
        "pid": process.numbers(lambda one: one.header.pid),
        "host": process.texts(lambda one: one.host),
        "rank": Figures(process.numbers(lambda one: -1 if one.rank is None else one.rank)),
        "file": label.texts(lambda one: one.file or None),
        "line": Figures(label.numbers(lambda one: one.line or -1)),
        "bytes": Figures(spans.bytes),
        "flops": Figures(spans.flops),
    }


def read_table(stream: SpanStream) -> dict[str, Column]:
    """Return all of a stream's spans as plain NumPy arrays."""
    spans = joined([piece.spans for piece in stream], NO_SPANS)
    return {name: _plain(column) for name, column in table_of(stream, spans).items()}


def _plain(column: Column | Texts | Figures) -> Column:
    if isinstance(column, Texts):
        return np.array(column.values, object).take(column.index_of_row)
    if isinstance(column, Figures):
        return np.where(column.values < 0, np.nan, column.values)
    return column


class _Lookup:
    """Columns made from the items that the rows refer to, with one look at each item."""

    def __init__(self, items: list[Any], places: Column) -> None:
        used, self._index = distinct(places) if len(places) else (places, places)
        self._items = [items[place] for place in used.tolist()]

    def numbers(self, get: Callable[[Any], int]) -> Column:
        return self._spread(map(get, self._items))

    def texts(self, get: Callable[[Any], str | None]) -> Texts:
        places: dict[str | None, int] = {}
        # Arrow, and so pandas, cannot hold a lone surrogate.
        texts = (text and visible(text) for text in map(get, self._items))
        index = self._spread(places.setdefault(text, len(places)) for text in texts)
        return Texts(list(places), index)

    def _spread(self, values: Iterable[int]) -> Column:
        return np.fromiter(values, np.int64, len(self._items)).take(self._index)
