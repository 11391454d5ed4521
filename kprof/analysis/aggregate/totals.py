"""The table of aggregators, and `Totals`, which holds one of each.

An aggregator may add a top-level key to the summary. JSON then has it, but no other view draws it
until that view is given code for it.
"""

import copy
from typing import TypeVar, cast

from kprof.analysis.aggregate.aggregator import Aggregator
from kprof.analysis.aggregate.compilations import CompilationAggregator
from kprof.analysis.aggregate.declared import DeclaredWorkAggregator
from kprof.analysis.aggregate.devices import DeviceAggregator
from kprof.analysis.aggregate.history import HistoryAggregator
from kprof.analysis.aggregate.lines import LineAggregator
from kprof.analysis.aggregate.loops import LoopAggregator
from kprof.analysis.aggregate.marks import MarkAggregator
from kprof.analysis.aggregate.memory import MemoryAggregator
from kprof.analysis.aggregate.rolling import RecentHistory
from kprof.analysis.aggregate.samples import SampleAggregator
from kprof.analysis.aggregate.sections import SectionAggregator
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.pairing.call_tree import CallTree
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.batch import IntArray

#: The table of aggregators. They run in this order, so one may use what an earlier one contributed.
AGGREGATORS: tuple[type[Aggregator], ...] = (
    SpanAggregator,
    SectionAggregator,
    LoopAggregator,
    HistoryAggregator,  # the three above give it their spans, also as they finish a file
    MarkAggregator,
    DeviceAggregator,
    DeclaredWorkAggregator,  # its rates need the device times
    CompilationAggregator,
    MemoryAggregator,
    SampleAggregator,
    LineAggregator,
)

#: The timed kinds of record that deliberately have no aggregator, with the reasons.
IGNORED_KINDS = {
    fmt.PAUSE: "`intervals.Coverage` measures the paused time",
    fmt.RESUME: "`intervals.Coverage` measures the paused time",
    fmt.SECTION_CREATE: "a section's starts and stops carry its label",
    fmt.SECTION_DESTROY: "a section's starts and stops carry its label",
    fmt.DUAL_VIEW_MODIFY: "only listeners and `kprof events` use it",
    fmt.DUAL_VIEW_SYNC: "only listeners and `kprof events` use it",
    fmt.METADATA: "the summary reads the same item from a META record",
}

_A = TypeVar("_A", bound=Aggregator)


class Totals:
    """Everything that has been added up from some trace files: one aggregator of each class.

    `recent`, which only the live viewer passes, also collects the times of the last minute.
    """

    def __init__(self, recent: RecentHistory | None = None) -> None:
        self.recent = recent
        self.tree = CallTree()
        self._by_class = {cls: cls(self.tree) for cls in AGGREGATORS}

    def __getitem__(self, cls: type[_A]) -> _A:
        return cast(_A, self._by_class[cls])

    @property
    def aggregators(self) -> list[Aggregator]:
        """The aggregators, in the order of the table."""
        return list(self._by_class.values())

    def merge(self, other: "Totals") -> tuple[IntArray, IntArray]:
        """Add the totals of other files. Return the numbers that their rows and nodes have here."""
        rows, nodes = self.tree.merge(other.tree)
        for cls, aggregator in self._by_class.items():
            aggregator.merge(other[cls], rows, nodes)
        return rows, nodes

    def copy(self) -> "Totals":
        """Return totals into which files can be finished without changing these.

        The two share the call tree, which only ever grows.
        """
        other = copy.copy(self)
        other._by_class = {cls: aggregator.copy() for cls, aggregator in self._by_class.items()}
        if self.recent is not None:
            other.recent = self.recent.copy()
        return other
