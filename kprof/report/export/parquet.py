"""Spans as a Parquet table. It needs pyarrow."""

import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kprof.analysis.timeline.batches import NO_SPANS, TimelineSpans, concatenate_columns
from kprof.analysis.timeline.table import NullableColumn, TextColumn, table_of
from kprof.report.export.source import ExportSource
from kprof.tracefile.read.batch import IntArray

_MIN_ROWS_PER_GROUP = 1 << 16
_TIME_COLUMNS = ("start_ns", "end_ns", "duration_ns", "self_ns")


class _OutputBuffer(io.RawIOBase):
    """Collects what pyarrow writes, until `encode` takes it.

    pyarrow writes the footer even when it is closed by an exception. That footer stays here, so a
    failed export never looks like a complete file.
    """

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(bytes(data))
        return len(self.parts[-1])

    def take(self) -> bytes:
        """Return and forget everything that has been written since the last call."""
        parts, self.parts = self.parts, []
        return b"".join(parts)


def encode(source: ExportSource) -> Iterator[bytes]:
    """Yield the bytes of the Parquet file."""
    schema = _table(source, NO_SPANS).schema
    output = _OutputBuffer()
    with pq.ParquetWriter(
        output,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in _TIME_COLUMNS],
        column_encoding=dict.fromkeys(_TIME_COLUMNS, "DELTA_BINARY_PACKED"),
        store_schema=False,  # with it, pandas would read the text as categories
    ) as writer:
        for spans in _row_groups(source):
            writer.write_table(_table(source, spans))
            yield output.take()
        metadata = source.metadata()
        for_pandas = json.dumps({"kprof": metadata})  # pandas makes this the frame's `attrs`
        writer.add_key_value_metadata({"kprof": json.dumps(metadata), "PANDAS_ATTRS": for_pandas})
    yield output.take()


def _row_groups(source: ExportSource) -> Iterator[TimelineSpans]:
    """Yield the spans in tables that are large enough for a Parquet row group."""
    pending: list[TimelineSpans] = []
    count = 0
    for batch in source:
        if len(batch.spans.track):
            pending.append(batch.spans)
            count += len(batch.spans.track)
        if count >= _MIN_ROWS_PER_GROUP:
            yield concatenate_columns(pending, NO_SPANS)
            pending, count = [], 0
    if pending:
        yield concatenate_columns(pending, NO_SPANS)


def _table(source: ExportSource, spans: TimelineSpans) -> Any:
    columns = table_of(source.stream, spans)
    arrays = [_to_arrow(column) for column in columns.values()]
    return pa.Table.from_arrays(arrays, list(columns))


def _to_arrow(column: IntArray | TextColumn | NullableColumn) -> Any:
    if isinstance(column, NullableColumn):
        return _numeric_array(column.values, column.values >= 0)
    if not isinstance(column, TextColumn):
        return _numeric_array(column)
    is_valid = np.array([text is not None for text in column.values], bool).take(
        column.index_of_row
    )
    texts = [(text or "").encode() for text in column.values]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    values = pa.Array.from_buffers(pa.large_string(), len(texts), buffers)
    return pa.DictionaryArray.from_arrays(_numeric_array(column.index_of_row, is_valid), values)


def _numeric_array(values: IntArray, is_valid: IntArray | None = None) -> Any:
    """Return `values` as an Arrow array, with nulls where `is_valid` is false.

    `pa.array` would do the same, but it imports pandas, which is slow and takes 50 MB.
    """
    validity = None if is_valid is None or is_valid.all() else _bitmap(is_valid)
    data = _bitmap(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def _bitmap(values: IntArray) -> Any:
    return pa.py_buffer(np.packbits(values, bitorder="little"))
