"""The aggregator of work on devices: device times, launch shapes and the spaces of copies."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import Aggregator, FileContext, Records, merge_by_row
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import exact_sums
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import Batch, IntArray

_COPY_TAGS = (fmt.FIELD_DST, fmt.FIELD_SRC)
_SHAPE_TAGS = (fmt.FIELD_GRID, fmt.FIELD_BLOCK)
_COUNTED_TAGS = (*_COPY_TAGS, *_SHAPE_TAGS, fmt.FIELD_IMPLICIT)

_Value = int | str  # a field's value, or for a copy's source or destination, its memory space


class _CountedValues(dict[tuple[int, int], set[_Value]]):
    """The values that one file has had counted, by row and tag.

    Their number is limited, since a kernel may be launched with a new grid in every call. The limit
    applies to each file, so that the result does not depend on which files are read together.
    """


class DeviceAggregator(Aggregator):
    """Adds up each row's device times, and counts the values of the fields on its begins."""

    kinds = frozenset({fmt.BEGIN, fmt.DEVICE_TIME})

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        #: The time on the device, by row.
        self.device_ns: Counter[int] = Counter()
        self._device_calls: Counter[int] = Counter()
        # By row and tag: how many begins had each value.
        self._value_counts: defaultdict[tuple[int, int], Counter[_Value]] = defaultdict(Counter)

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        for tag in _COUNTED_TAGS:
            tallies = folded.checkpoint.tallies(fmt.BEGIN, tag)
            tallies = tallies.where(tallies["value"] >= 0)
            tallies = tallies.replace(row=folded.rows[tallies["node"]])
            self._add_values(sorted(tallies.tuples("row", "value", "count")), tag, file)
        times = folded.checkpoint.tallies(fmt.DEVICE_TIME)
        rows = file.labels.rows[times["value"]]
        self.device_ns.update(exact_sums(rows, times["sum_low"].clip(0)))
        self._device_calls.update(exact_sums(rows, times["count"]))

    def add(self, records: Records, file: FileContext) -> None:
        for tag in records.batch.fields.keys() & _COUNTED_TAGS:
            self._count_values(records.batch, tag, file)
        if fmt.DEVICE_TIME in records.kinds:
            self._add_times(records.select(fmt.DEVICE_TIME), file)

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        merge_by_row(self.device_ns, other.device_ns, rows)
        merge_by_row(self._device_calls, other._device_calls, rows)
        for (row, tag), counts in other._value_counts.items():
            self._value_counts[int(rows[row]), tag].update(counts)

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        rows_with_values = {number for number, _ in self._value_counts}
        for number, row in rows.items():
            row["device_ns"] = self.device_ns.get(number)
            row["device_calls"] = self._device_calls.get(number)
            if row["kind"] == "copy":
                row["implicit"] = (number, fmt.FIELD_IMPLICIT) in self._value_counts
            if number in rows_with_values:
                grids, blocks = (self._value_counts.get((number, tag)) for tag in _SHAPE_TAGS)
                row["grid"], row["block"] = _commonest_shape(grids), _commonest_shape(blocks)
                if grids or blocks:
                    row["shapes_vary"] = len(grids or ()) > 1 or len(blocks or ()) > 1
                row["src_space"] = _only_space(self._value_counts.get((number, fmt.FIELD_SRC)))
                row["dst_space"] = _only_space(self._value_counts.get((number, fmt.FIELD_DST)))

    def _add_times(self, times: Batch, file: FileContext) -> None:
        rows, busy_ns = file.labels.rows[times.label], times.field(fmt.FIELD_BUSY)
        self.device_ns.update(exact_sums(rows, busy_ns.clip(0)))
        self._device_calls.update(exact_sums(rows, np.ones_like(rows)))
        if file.totals.recent is not None:
            start_ns = times.field(fmt.FIELD_STARTED).clip(0, times.time)
            file.totals.recent.add_device_times(rows, start_ns, busy_ns.clip(0, times.time))

    def _count_values(self, batch: Batch, tag: int, file: FileContext) -> None:
        """Count, for each row, how many of its begins have each value in the field `tag`."""
        begins = batch[(batch.fields[tag] >= 0) & (batch.kind == fmt.BEGIN)]
        pairs = np.stack([file.labels.rows[begins.label], begins.fields[tag]], axis=1)
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        self._add_values(np.column_stack([pairs, counts]).tolist(), tag, file)

    def _add_values(self, counts: Iterable[Sequence[int]], tag: int, file: FileContext) -> None:
        """Add `counts`, each of which is a row, a value of the field `tag`, and how many had it."""
        labels, counted_values = file.reader.labels, file.state(_CountedValues)
        for row, field, count in counts:
            value: _Value = field
            if tag in _COPY_TAGS:
                value = labels[field].memory_space if field in labels else ""
            values = counted_values.setdefault((row, tag), set())
            if value in values or len(values) < fold.MAX_FIELD_VALUES:
                values.add(value)
                self._value_counts[row, tag][value] += count


def _commonest_shape(counts: Counter[_Value] | None) -> list[int] | None:
    """Return the grid or block that a row was launched with most often."""
    if not counts:
        return None
    return fmt.unpack_shape(int(max(counts, key=lambda shape: (counts[shape], shape))))


def _only_space(counts: Counter[_Value] | None) -> str | None:
    """Return the memory space of a row's sources or destinations, if they all had the same."""
    if counts is None or len(counts) != 1:
        return None
    return str(next(iter(counts)))
