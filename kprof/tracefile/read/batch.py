"""Timed records as NumPy columns."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kprof.tracefile import layout as fmt
from kprof.tracefile.read.accelerator import scan

Column: TypeAlias = NDArray[Any]

# Fields that the reader works out from the records before.
EVENT_ID = -1
PARENT = -2  # the label of the path under which a worker of a parallel loop runs


class Batch:
    """Some records. A field's column is -1 where a record lacks the field."""

    def __init__(
        self, head: Column, time: Column, context: Column, fields: dict[int, Column]
    ) -> None:
        self.head, self.time, self.context, self.fields = head, time, context, fields

    def __len__(self) -> int:
        return len(self.head)

    def __getitem__(self, index: slice | Column) -> "Batch":
        fields = {tag: column[index] for tag, column in self.fields.items()}
        return Batch(self.head[index], self.time[index], self.context[index], fields)

    @property
    def kind(self) -> Column:
        return self.head.astype(np.uint8)

    @property
    def flags(self) -> Column:
        return (self.head >> fmt.FLAGS_SHIFT).astype(np.uint8)

    @property
    def nests(self) -> Column:
        """Whether each record begins or ends a span."""
        return has_kind(self.kind, fmt.NESTING_KINDS)

    @property
    def is_native(self) -> Column:
        """Of begins, marks and blocks: whether compiled code emitted it."""
        native: Column = self.flags & fmt.BEGIN_NATIVE == fmt.BEGIN_NATIVE
        return native

    @property
    def label(self) -> Column:
        return refs_of(self.head)

    @property
    def track(self) -> Column:
        return self.context.astype(np.uint32)

    @property
    def thread(self) -> Column:
        return (self.context >> 32) & 0xFFFFFFFF

    def field(self, tag: int) -> Column:
        return self.fields[tag] if tag in self.fields else np.full(len(self), -1)


def has_kind(kinds: Column, wanted: Collection[int]) -> Column:
    """Return a mask of the `kinds` that are in `wanted`, such as `layout.NESTING_KINDS`."""
    # NumPy compares bytes so much faster than it indexes by them that this beats a lookup table.
    mask = np.zeros(len(kinds), bool)
    for kind in wanted:
        mask |= kinds == kind
    return mask


def refs_of(heads: Column) -> Column:
    return (heads >> fmt.REF_SHIFT) & 0xFFFFFFFF


def concatenate(batches: Sequence[Batch]) -> Batch:
    tags = {tag for batch in batches for tag in batch.fields}
    return Batch(
        np.concatenate([batch.head for batch in batches]),
        np.concatenate([batch.time for batch in batches]),
        np.concatenate([batch.context for batch in batches]),
        {tag: np.concatenate([batch.field(tag) for batch in batches]) for tag in tags},
    )


def merge(batches: Sequence[Batch]) -> Batch:
    """Join batches, each in time order, into one. Equal times keep the order given."""
    if len(batches) == 1:
        return batches[0]
    if not scan:
        return _merge_columns(batches)
    tags = {tag for batch in batches for tag in batch.fields}
    parts = [(one.time, one.head, one.context, *map(one.field, tags)) for one in batches]
    whole = np.empty((3 + len(tags), sum(map(len, batches))), np.int64)
    scan.merge(tuple(column for part in parts for column in part), len(whole), whole)
    time, head, context, *fields = whole
    return Batch(head, time, context, dict(zip(tags, fields, strict=True)))


def _merge_columns(batches: Sequence[Batch]) -> Batch:
    whole = concatenate(batches)
    if (whole.time[1:] < whole.time[:-1]).any():
        return whole[np.argsort(whole.time, kind="stable")]
    return whole
