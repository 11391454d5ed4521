"""What is known of each row's work on devices: times, launch shapes and the sides of copies."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from kprof.analysis.sums import exact_sums
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Batch, Column

_SIDES = (fmt.FIELD_DST, fmt.FIELD_SRC)
_TRAITS = (*_SIDES, fmt.FIELD_IMPLICIT, fmt.FIELD_GRID, fmt.FIELD_BLOCK)
_MOST_VALUES = 64  # kept for a row of a process, which may have a new grid in every call

Kept = dict[tuple[int, int], set[int | str]]  # by row and tag


class DeviceWork:
    def __init__(self) -> None:
        self.ns: Counter[int] = Counter()  # by row
        self.calls: Counter[int] = Counter()
        self._traits: defaultdict[tuple[int, int], Counter[int | str]] = defaultdict(Counter)

    def add_times(self, rows: Column, device_ns: Column) -> None:
        self.ns.update(exact_sums(rows, device_ns))
        self.calls.update(exact_sums(rows, np.ones_like(rows)))

    def add_begins(
        self, batch: Batch, row_of_label: Column, labels: Mapping[int, Label], kept: Kept
    ) -> None:
        """`kept` is the process's own, so that it is no matter which others are read with it."""
        for tag in batch.fields.keys() & _TRAITS:
            chosen = batch[(batch.fields[tag] >= 0) & (batch.kind == fmt.BEGIN)]
            pairs = np.stack([row_of_label[chosen.label], chosen.fields[tag]], axis=1)
            pairs, counts = np.unique(pairs, axis=0, return_counts=True)
            for (row, value), count in zip(pairs.tolist(), counts.tolist(), strict=True):
                if tag in _SIDES:
                    value = labels[value].file if value in labels else ""
                values = kept.setdefault((row, tag), set())
                if value in values or len(values) < _MOST_VALUES:
                    values.add(value)
                    self._traits[row, tag][value] += count

    def merge(self, other: "DeviceWork", rows: list[int]) -> None:
        """`rows` has the number here of each of the other's rows."""
        self.ns.update({rows[row]: ns for row, ns in other.ns.items()})
        self.calls.update({rows[row]: calls for row, calls in other.calls.items()})
        for (row, tag), seen in other._traits.items():
            self._traits[rows[row], tag].update(seen)

    def shape(self, row: int, tag: int) -> list[int] | None:
        """Return the grid or block that a row was launched with most often."""
        seen = self._traits.get((row, tag))
        if not seen:
            return None
        return fmt.unpack_shape(int(max(seen, key=lambda shape: (seen[shape], shape))))

    def shapes_vary(self, row: int) -> bool | None:
        seen = [self._traits.get((row, tag), ()) for tag in (fmt.FIELD_GRID, fmt.FIELD_BLOCK)]
        return max(map(len, seen)) > 1 if any(seen) else None

    def side(self, row: int, tag: int) -> str | None:
        """Return the memory space of one side of a row's copies, if they all had the same."""
        seen = self._traits.get((row, tag), Counter())
        return str(next(iter(seen))) if len(seen) == 1 else None

    def is_implicit(self, row: int) -> bool:
        return (row, fmt.FIELD_IMPLICIT) in self._traits
