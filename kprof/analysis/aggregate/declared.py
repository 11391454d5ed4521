"""The aggregator of the bytes and flops that spans declare, and the rates that follow from them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, Records, merge_by_row
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import Row, SummaryData
from kprof.common.devices import HOST_SPACES
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan
from kprof.tracefile.read.batch import Batch, IntArray, refs_of

_TAGS = (fmt.FIELD_BYTES, fmt.FIELD_FLOPS)


class DeclaredWorkAggregator(Aggregator):
    """Adds up, for each row, the bytes and the flops that its begins declare."""

    kinds = frozenset({fmt.BEGIN})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        # By tag and then by row: the sum of the amounts, and how many spans declared one.
        self._amounts = {tag: Counter[int]() for tag in _TAGS}
        self._span_counts = {tag: Counter[int]() for tag in _TAGS}

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        for tag in _TAGS:
            tallies = folded.checkpoint.tallies(fmt.BEGIN, tag)
            columns = folded.rows[tallies["node"]].tolist(), tallies["count"].tolist()
            for row, span_count, amount in zip(*columns, tallies.wide_sums("sum"), strict=True):
                self._amounts[tag][row] += amount
                self._span_counts[tag][row] += span_count

    def add(self, records: Records, file: FileContext) -> None:
        batch, row_count = records.batch, len(self.tree.rows)
        for tag in batch.fields.keys() & _TAGS:
            for row, span_count, amount in declarations(batch, tag, file.labels.rows, row_count):
                self._amounts[tag][row] += amount
                self._span_counts[tag][row] += span_count

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        for tag in _TAGS:
            merge_by_row(self._amounts[tag], other._amounts[tag], rows)
            merge_by_row(self._span_counts[tag], other._span_counts[tag], rows)

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        for number, row in rows.items():
            row["bytes"], row["gb_per_s"] = self._amount_and_rate(fmt.FIELD_BYTES, number, row)
            row["flops"], row["gflop_per_s"] = self._amount_and_rate(fmt.FIELD_FLOPS, number, row)

    def _amount_and_rate(self, tag: int, number: int, row: Row) -> tuple[int | None, float | None]:
        """Return a row's bytes and GB/s, or its flops and GFLOP/s.

        The rate is None unless the amount and the time cover exactly the same calls.
        """
        amount = self._amounts[tag].get(number)
        if amount is None or row["unfinished"] or self._span_counts[tag][number] < row["calls"]:
            return amount, None
        time_ns = _working_ns(row)
        return amount, (amount / time_ns if time_ns else None)


def _working_ns(row: Row) -> int | None:
    """Return the time that all of a row's calls took to do their work, if that is known."""
    if row["device_ns"] is not None:
        return row["device_ns"] if row["device_calls"] == row["calls"] else None
    # For work on a device, the host's time is only the time to queue it.
    return row["total_ns"] if row["space"] in HOST_SPACES else None


def declarations(
    batch: Batch, tag: int, row_of_label: IntArray, row_count: int
) -> Iterator[tuple[int, int, int]]:
    """Yield each row with begins that have the field `tag`, their number, and the exact sum."""
    # The low and the high 32 bits are summed separately, so that neither sum overflows.
    sums = np.zeros((row_count, 3), np.int64)
    heads, amounts = map(np.ascontiguousarray, (batch.head, batch.fields[tag]))
    add_up = scan.declare if scan else _add_up_with_numpy
    add_up(heads, amounts, row_of_label, sums)
    rows = np.flatnonzero(sums[:, 0])
    for row, (span_count, low, high) in zip(rows.tolist(), sums[rows].tolist(), strict=True):
        yield row, span_count, low + (high << 32)


def _add_up_with_numpy(
    heads: IntArray, amounts: IntArray, row_of_label: IntArray, sums: IntArray, /
) -> None:
    """Do what `_scan.declare` does."""
    declaring = np.flatnonzero((amounts >= 0) & (heads.astype(np.uint8) == fmt.BEGIN))
    rows, amounts = row_of_label[refs_of(heads[declaring])], amounts[declaring]
    np.add.at(sums[:, 0], rows, 1)
    np.add.at(sums[:, 1], rows, amounts & 0xFFFFFFFF)
    np.add.at(sums[:, 2], rows, amounts >> 32)
