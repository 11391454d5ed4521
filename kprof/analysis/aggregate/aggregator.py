"""What an aggregator is, and what the pass over a file gives it.

Each family of records has one aggregator, which is listed in `totals.AGGREGATORS`. To analyse a
new kind of record, add the kind to `layout.KINDS`, subclass `Aggregator`, and list the subclass.
`marks.py` is the shortest example.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from kprof.analysis.aggregate.folded_totals import FoldedTotals
from kprof.analysis.pairing.call_tree import CallTree
from kprof.analysis.pairing.labels import LabelTable
from kprof.analysis.pairing.nested import PairedSpans
from kprof.analysis.schema import Row, SummaryData
from kprof.analysis.sums import KeyedSums
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Batch, IntArray, has_kind
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import span_costs

if TYPE_CHECKING:
    from kprof.analysis.aggregate.totals import Totals

THREAD_BITS = 32
_State = TypeVar("_State")


class Aggregator:
    """Adds up one family of records, over any number of trace files.

    The result must not depend on how the files are divided among aggregators that are then merged,
    nor on the order of merging. An aggregator is pickled to be merged in another process, so it
    keeps only sums. What it needs while reading one file belongs in `FileContext.state`.
    """

    #: The kinds of record that it reads.
    kinds: ClassVar[frozenset[int]]
    #: Whether it needs `Records.nodes` for the records of those kinds.
    needs_nodes: ClassVar[bool] = False

    def __init__(self, tree: CallTree) -> None:
        #: Numbers the rows and nodes. All the aggregators of one `Totals` share it.
        self.tree = tree

    def wants(self, kinds: frozenset[int], file: "FileContext") -> bool:
        """Return whether to call `add` for a batch that has records of these `kinds`."""
        return not self.kinds.isdisjoint(kinds)

    def restore(self, folded: FoldedTotals, file: "FileContext") -> None:
        """Add the totals of a folded file, as if `add` had been given the records in them.

        This is called before the file's first batch.
        """

    def add(self, records: "Records", file: "FileContext") -> None:
        """Add the next batch of a file's records."""
        raise NotImplementedError

    def finish(self, end: "FileEnd", file: "FileContext") -> None:
        """Add whatever had to wait for the end of a file.

        This must not change the file's state: the live viewer finishes a file into a copy of the
        aggregator for each snapshot, and then reads on.
        """

    def merge(self, other: Self, rows: IntArray, nodes: IntArray) -> None:
        """Add the sums of `other`. `rows` and `nodes` map its numbers to those of this tree."""

    def contribute(self, summary: SummaryData, rows: Mapping[int, Row]) -> None:
        """Write the results into `summary`, and into its `rows`, which are given by number."""

    def copy(self) -> Self:
        """Return an independent aggregator with the same sums and the same tree."""
        other = type(self)(self.tree)
        other.merge(self, np.arange(len(self.tree.rows)), np.arange(len(self.tree.row_of)))
        return other


class Records(NamedTuple):
    """One batch of a file's records, with what pairing its begins and ends has shown."""

    batch: Batch
    #: The kinds in the batch. BEGIN and END are both listed if either occurs.
    kinds: frozenset[int]
    #: The spans that end in the batch, or None if it needed no pairing.
    spans: PairedSpans | None
    #: For each record, the node of the innermost span that was open on its track just before it,
    #: or ROOT. Only the entries for the kinds of aggregators with `needs_nodes` are valid.
    nodes: IntArray

    def select(self, *kinds: int) -> Batch:
        """Return the records of the given kinds."""
        return self.batch[has_kind(self.batch.kind, kinds)]


class FileEnd(NamedTuple):
    """What an aggregator needs to know when a file ends."""

    time_ns: int  # the file says what its process did up to this time
    abandoned: PairedSpans | None  # the spans that were still open, ended at that time
    had_time_to_pop: bool  # the process exited normally, so it should have popped its regions
    running: bool  # the process is still running, and this is only a snapshot


class ByThread(NamedTuple):
    """The times of one process, in nanoseconds, that are kept for each of its threads."""

    #: The total time of each row. The key is `row << THREAD_BITS | thread`.
    rows: KeyedSums
    #: The time in the outermost spans of a parallel loop's workers. The key is
    #: `node << THREAD_BITS | thread`, with the node of the span that launched the loop.
    workers: KeyedSums

    def copy(self) -> "ByThread":
        return ByThread(self.rows.copy(), self.workers.copy())

    def renumbered(self, rows: IntArray, nodes: IntArray) -> "ByThread":
        """Return a copy for another tree, in which its rows and nodes have the given numbers."""
        result = ByThread(KeyedSums(), KeyedSums())
        result.rows.merge(self.rows, rows, THREAD_BITS)
        result.workers.merge(self.workers, nodes, THREAD_BITS)
        return result


class FileContext:
    """The file that is being read, as its aggregators see it."""

    def __init__(
        self,
        reader: Reader,
        totals: "Totals",
        process_index: int,
        history_from_ns: int | None,
        keeps_stacks: bool,
    ) -> None:
        self.reader = reader
        #: The totals that the file is added to, for an aggregator that needs another.
        self.totals = totals
        #: The position of the file's process in its run. Ties go to the lowest process index.
        self.process_index = process_index
        #: When the rows' histories begin, on the trace's clock, or None if none are kept.
        self.history_from_ns = history_from_ns
        #: Whether the time of each whole sampled stack is kept, for a flame graph.
        self.keeps_stacks = keeps_stacks
        self.labels = LabelTable(reader.labels, totals.tree, process_index)
        self.by_thread = ByThread(KeyedSums(), KeyedSums())
        #: The overhead of one span in nanoseconds, for each of `layout.ORIGINS`.
        self.span_costs = np.array(span_costs(reader.process) or [0] * len(fmt.ORIGINS))
        self._states: dict[object, Any] = {}

    def state(self, make: Callable[..., _State], *arguments: object) -> _State:
        """Return this file's instance of the class `make`. The first call creates it."""
        if make not in self._states:
            self._states[make] = make(*arguments)
        state: _State = self._states[make]
        return state

    def overhead_ns(self, begins: Batch) -> IntArray:
        """Return what it cost to record a span from the origin of each begin or mark."""
        return self.span_costs.take((begins.flags & fmt.ORIGIN_MASK) >> fmt.ORIGIN_SHIFT)

    def count_labels(
        self, label_ids: IntArray, counts: IntArray | int = 1
    ) -> Iterator[tuple[Label, int]]:
        """Yield each distinct label among `label_ids`, and the sum of its `counts`."""
        sums = KeyedSums()
        sums.add(label_ids, counts)
        for label_id, count in sums.as_dict().items():
            yield self.reader.labels[label_id], count


def merge_by_row(sums: Counter[int], other: Counter[int], rows: IntArray) -> None:
    """Add to `sums` the sums of another tree. `rows` maps that tree's rows to this one's."""
    sums.update({int(rows[row]): amount for row, amount in other.items()})
