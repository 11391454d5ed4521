"""The aggregator of allocations. The work of following each block is in `analysis/memory/`."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np

from kprof.analysis.aggregate.aggregator import (
    Aggregator,
    FileContext,
    FileEnd,
    Records,
    merge_by_row,
)
from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.memory.totals import MemoryTotals, ProcessMemory
from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import exact_sums
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import PARENT, IntArray, has_kind


def memory_of(file: FileContext) -> ProcessMemory:
    """Return the ledgers of a file's memory spaces."""
    return file.state(ProcessMemory, file.reader)


class MemoryAggregator(Aggregator):
    """Finds each memory space's peak and allocation sites, and what each row allocated."""

    kinds = frozenset({fmt.ALLOCATE, fmt.DEALLOCATE, fmt.RENAME})
    needs_nodes = True

    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        self._spaces = MemoryTotals()  # of the files that have been finished
        self._allocated_bytes: Counter[int] = Counter()  # by row
        self._tracked_arrays = False  # whether any process was recorded with `--memory`

    def restore(self, folded: FoldedTotals, file: FileContext) -> None:
        memory_of(file).restore(folded.checkpoint, folded.nodes)
        sites = folded.checkpoint[fold.SITE]
        rows = folded.rows[sites["node"]].tolist()
        for row, size in zip(rows, sites.wide_sums("bytes"), strict=True):
            if row >= 0:
                self._allocated_bytes[row] += size

    def add(self, records: Records, file: FileContext) -> None:
        indexes = np.flatnonzero(has_kind(records.batch.kind, self.kinds))
        blocks, nodes = records.batch[indexes], records.nodes[indexes]
        if (paths := blocks.fields.get(PARENT)) is not None:
            # What a loop's worker allocates outside its own spans counts for the launching span.
            nodes = np.where(nodes == ROOT, file.labels.nodes_of_paths(paths), nodes)
        memory_of(file).add(blocks, nodes)
        if blocks.time[-1] < file.reader.process.window_start_ns:
            memory_of(file).restart_counts()
            return
        in_span = (blocks.kind == fmt.ALLOCATE) & (nodes != ROOT)
        sizes = exact_sums(nodes[in_span], blocks.field(fmt.FIELD_BYTES)[in_span])
        for node, size in sizes.items():
            self._allocated_bytes[self.tree.row_of[node]] += max(size, 0)

    def finish(self, end: FileEnd, file: FileContext) -> None:
        is_cut = bool(file.reader.damage) or file.reader.process.header.lost_from_ns is not None
        if end.time_ns >= file.reader.process.window_start_ns:
            self._spaces.add(memory_of(file), self.tree, file.process_index, is_cut)
        self._tracked_arrays |= file.reader.process.header.meta.get("memory") is True

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        self._spaces.merge(other._spaces)
        merge_by_row(self._allocated_bytes, other._allocated_bytes, rows)
        self._tracked_arrays |= other._tracked_arrays

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        summary["memory"] = self._spaces.build()
        for number, row in rows.items():
            # No allocation is ever attributed to a loop or a section, so theirs stay unknown.
            is_known = self._tracked_arrays and row["kind"] not in ("loop", "section")
            row["allocated_bytes"] = self._allocated_bytes.get(number, 0 if is_known else None)
