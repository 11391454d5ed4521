"""Adding up the bytes or the flops that a batch's spans declare."""

from collections.abc import Iterator

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.accelerator import scan
from kprof.tracefile.batch import Batch, Column, refs_of


def declarations(
    batch: Batch, tag: int, row_of_label: Column, row_count: int
) -> Iterator[tuple[int, int, int]]:
    """Yield a row, how many of its spans have the field, and their exact sum."""
    sums = np.zeros((row_count, 3), np.int64)  # the halves are summed apart, so nothing overflows
    head, amounts = map(np.ascontiguousarray, (batch.head, batch.fields[tag]))
    (scan.declare if scan else _sum_columns)(head, amounts, row_of_label, sums)
    rows = np.flatnonzero(sums[:, 0])
    for row, (spans, low, high) in zip(rows.tolist(), sums[rows].tolist(), strict=True):
        yield row, spans, low + (high << 32)


def _sum_columns(head: Column, amounts: Column, row_of_label: Column, sums: Column, /) -> None:
    chosen = np.flatnonzero((amounts >= 0) & (head.astype(np.uint8) == fmt.BEGIN))
    rows, amounts = row_of_label[refs_of(head[chosen])], amounts[chosen]
    np.add.at(sums[:, 0], rows, 1)
    np.add.at(sums[:, 1], rows, amounts & 0xFFFFFFFF)
    np.add.at(sums[:, 2], rows, amounts >> 32)
