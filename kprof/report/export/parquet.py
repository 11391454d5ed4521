"""Spans as a Parquet table. It needs pyarrow."""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kprof.analysis.timeline.batches import NO_SPANS, TimelineSpans, joined
from kprof.analysis.timeline.table import Figures, Texts, table_of
from kprof.report.export.source import Source
from kprof.tracefile.read.batch import Column

_GROUP = 1 << 16  # rows, at least
_TIMES = ("start_ns", "end_ns", "duration_ns", "self_ns")


class _Collector(io.RawIOBase):
    """Takes what the writer writes. After a failure, its footer thus goes nowhere."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(bytes(data))
        return len(self.parts[-1])

    def take(self) -> bytes:
        parts, self.parts = self.parts, []
        return b"".join(parts)


def encode(source: Source) -> Iterator[bytes]:
    schema, sink = _table(source, NO_SPANS).schema, _Collector()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in _TIMES],
        column_encoding=dict.fromkeys(_TIMES, "DELTA_BINARY_PACKED"),
        store_schema=False,  # or pandas would read the text as categories
    ) as writer:
        for spans in _groups(source):
            writer.write_table(_table(source, spans))
            yield sink.take()
        facts = source.facts()
        for_pandas = json.dumps({"kprof": facts})  # it becomes the frame's `attrs`
        writer.add_key_value_metadata({"kprof": json.dumps(facts), "PANDAS_ATTRS": for_pandas})
    yield sink.take()


def _groups(source: Source) -> Iterator[TimelineSpans]:
    waiting: list[TimelineSpans] = []
    count = 0
    for piece in source:
        if len(piece.spans.track):
            waiting.append(piece.spans)
            count += len(piece.spans.track)
        if count >= _GROUP:
            yield joined(waiting, NO_SPANS)
            waiting, count = [], 0
    if waiting:
        yield joined(waiting, NO_SPANS)


def _table(source: Source, spans: TimelineSpans) -> Any:
    columns = table_of(source.stream, spans)
    arrays = [_array(column) for column in columns.values()]
    return pa.Table.from_arrays(arrays, list(columns))


def _array(column: Column | Texts | Figures) -> Any:
    if isinstance(column, Figures):
        return _numbers(column.values, column.values >= 0)
    if not isinstance(column, Texts):
        return _numbers(column)
    known = np.array([text is not None for text in column.values], bool).take(column.index_of_row)
    texts = [(text or "").encode() for text in column.values]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    values = pa.Array.from_buffers(pa.large_string(), len(texts), buffers)
    return pa.DictionaryArray.from_arrays(_numbers(column.index_of_row, known), values)


def _numbers(values: Column, known: Column | None = None) -> Any:
    """Do what `pa.array` does, without its import of pandas: that costs 50 MB and a good while."""
    bits = None if known is None or known.all() else _bits(known)
    data = _bits(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [bits, data])


def _bits(values: Column) -> Any:
    return pa.py_buffer(np.packbits(values, bitorder="little"))
