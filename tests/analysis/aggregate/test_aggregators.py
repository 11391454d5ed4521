"""The table of aggregators: it covers every kind of record, and a new line in it is enough."""

from collections import Counter

import kprof
from kprof.analysis.aggregate import totals
from kprof.analysis.aggregate.aggregator import Aggregator, merge_by_row
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.parallel.map_reduce import read_files
from kprof.analysis.summary.build import summarize
from kprof.tracefile import layout as fmt
from kprof.tracefile.read.run import open_run
from support.forged import File, label


def test_each_timed_kind_has_an_aggregator_or_is_deliberately_ignored():
    aggregated = {kind for aggregator in totals.AGGREGATORS for kind in aggregator.kinds}
    assert aggregated | totals.IGNORED_KINDS.keys() == fmt.TIMED_KINDS
    assert aggregated.isdisjoint(totals.IGNORED_KINDS)


class SyncAggregator(Aggregator):
    """Counts the DualView syncs that happen directly inside each row."""

    kinds = frozenset({fmt.DUAL_VIEW_SYNC})
    needs_nodes = True

    def __init__(self, tree):
        super().__init__(tree)
        self.counts = Counter()

    def add(self, records, file):
        nodes = records.nodes[records.batch.kind == fmt.DUAL_VIEW_SYNC]
        self.counts.update(self.tree.row_of[node] for node in nodes.tolist())

    def merge(self, other, rows, nodes):
        merge_by_row(self.counts, other.counts, rows)

    def contribute(self, summary, rows):
        for number, row in rows.items():
            row["syncs"] = self.counts[number]


def test_a_new_aggregator_is_run_merged_copied_and_summarised(monkeypatch):
    monkeypatch.setattr(totals, "AGGREGATORS", (*totals.AGGREGATORS, SyncAggregator))
    for pid, names in enumerate(["aab", "bca"], 1):  # the files number their rows differently
        file = File("t", pid)
        for name in names:
            file.put(fmt.BEGIN, label(name))
            file.put(fmt.DUAL_VIEW_SYNC, label("view", fmt.MEMORY))
            file.put(fmt.END, label(name))
        file.end()

    def read_separately(tasks, _):
        merged = read_files(tasks[1:])
        merged.merge(read_files(tasks[:1]))
        return merged

    live = LiveAnalysis("t")
    live.read()
    for summary in (
        kprof.load("t").summary().to_dict(),
        summarize(open_run("t"), read=read_separately),
        live.snapshot().summary,
        live.snapshot().summary,
    ):
        assert {row["name"]: row["syncs"] for row in summary["rows"]} == {"a": 3, "b": 2, "c": 1}
