"""Timed records as NumPy columns."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kprof.tracefile import layout as fmt
from kprof.tracefile.fold_layout import MAX_SAMPLE_WEIGHT_NS
from kprof.tracefile.read.accelerator import scan

IntArray: TypeAlias = NDArray[Any]

# The tags of fields that are not stored with a record: the reader derives them from earlier ones.
EVENT_ID = -1  # of a numbered begin
PARENT = -2  # for a parallel loop's worker, the PATH label of the spans that launched the loop
SAMPLE_COUNT = -3  # of a stack sample that stands for several folded ones, and has their weight


class Batch:
    """Some timed records, as columns with one entry for each record.

    `head` is the first word of each record, `time` is in nanoseconds, and `context` is
    `thread << 32 | track`. `fields` has a column for each tag, which is -1 for a record that lacks
    the field. Indexing a batch indexes all of its columns.
    """

    def __init__(
        self, head: IntArray, time: IntArray, context: IntArray, fields: dict[int, IntArray]
    ) -> None:
        self.head, self.time, self.context, self.fields = head, time, context, fields

    def __len__(self) -> int:
        return len(self.head)

    def __getitem__(self, index: slice | IntArray) -> "Batch":
        fields = {tag: column[index] for tag, column in self.fields.items()}
        return Batch(self.head[index], self.time[index], self.context[index], fields)

    @property
    def kind(self) -> IntArray:
        return self.head.astype(np.uint8)

    @property
    def flags(self) -> IntArray:
        return (self.head >> fmt.FLAGS_SHIFT).astype(np.uint8)

    @property
    def nests(self) -> IntArray:
        """Whether each record begins or ends a span."""
        return has_kind(self.kind, fmt.NESTING_KINDS)

    @property
    def is_native(self) -> IntArray:
        """Whether compiled code emitted each record. It is valid for begins, marks and blocks."""
        native: IntArray = self.flags & fmt.ORIGIN_MASK == fmt.BEGIN_NATIVE
        return native

    @property
    def label(self) -> IntArray:
        return refs_of(self.head)

    @property
    def track(self) -> IntArray:
        return self.context.astype(np.uint32)

    @property
    def thread(self) -> IntArray:
        return (self.context >> 32) & 0xFFFFFFFF

    def field(self, tag: int) -> IntArray:
        """Return a field's column, or a new one that is all -1 if no record has the field."""
        return self.fields[tag] if tag in self.fields else np.full(len(self), -1)


def has_kind(kinds: IntArray, wanted: Collection[int]) -> IntArray:
    """Return a mask of the `kinds` that are in `wanted`, such as `layout.NESTING_KINDS`."""
    # NumPy compares bytes so much faster than it indexes by them that this beats a lookup table.
    mask = np.zeros(len(kinds), bool)
    for kind in wanted:
        mask |= kinds == kind
    return mask


def refs_of(heads: IntArray) -> IntArray:
    """Return the reference in each head: a record's label, or a field's tag."""
    return (heads >> fmt.REF_SHIFT) & 0xFFFFFFFF


def empty_batch() -> Batch:
    """Return a new batch with no records."""
    empty = np.zeros(0, np.int64)
    return Batch(empty, empty, empty, {})


def last_of_each(keys: IntArray) -> IntArray:
    """Return the index of the last occurrence of each distinct key, in the order of the keys."""
    _, from_end = np.unique(keys[::-1], return_index=True)
    indexes: IntArray = len(keys) - 1 - from_end
    return indexes


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Return one batch with the records of each batch in turn."""
    tags = {tag for batch in batches for tag in batch.fields}
    return Batch(
        np.concatenate([batch.head for batch in batches]),
        np.concatenate([batch.time for batch in batches]),
        np.concatenate([batch.context for batch in batches]),
        {tag: np.concatenate([batch.field(tag) for batch in batches]) for tag in tags},
    )


def merge(batches: Sequence[Batch]) -> Batch:
    """Merge batches that are each in time order. Ties go to the earlier batch."""
    if len(batches) == 1:
        return batches[0]
    if not scan:
        return _merge_with_numpy(batches)
    tags = {tag for batch in batches for tag in batch.fields}
    columns = tuple(
        column
        for batch in batches
        for column in (batch.time, batch.head, batch.context, *map(batch.field, tags))
    )
    merged = np.empty((3 + len(tags), sum(map(len, batches))), np.int64)
    scan.merge(columns, len(merged), merged)
    time, head, context, *fields = merged
    return Batch(head, time, context, dict(zip(tags, fields, strict=True)))


def _merge_with_numpy(batches: Sequence[Batch]) -> Batch:
    merged = concatenate(batches)
    if (merged.time[1:] < merged.time[:-1]).any():
        return merged[np.argsort(merged.time, kind="stable")]
    return merged


def valid_samples(samples: Batch) -> tuple[Batch, IntArray, IntArray]:
    """Return the stack samples that have a plausible weight, their weights, and their counts."""
    weights, counts = samples.field(fmt.FIELD_WEIGHT), samples.field(SAMPLE_COUNT).clip(1)
    is_valid = (weights > 0) & (weights // counts <= MAX_SAMPLE_WEIGHT_NS)
    return samples[is_valid], weights[is_valid], counts[is_valid]
