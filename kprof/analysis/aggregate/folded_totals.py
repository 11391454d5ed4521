"""The totals of a folded file, placed in the analysis's own call tree.

The process that folds numbers its nodes by label, and the analysis by row. So several of a file's
nodes can be one node here.
"""

from collections.abc import Mapping

import numpy as np

from kprof.analysis.intervals import PauseClock
from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, CallTree
from kprof.analysis.pairing.labels import LabelTable
from kprof.analysis.pairing.nested import Aggregated, CounterSums, Inside, PairedSpans, Pairer
from kprof.tracefile import fold_layout as fold
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import EVENT_ID, PARENT, SAMPLE_COUNT, Batch
from kprof.tracefile.read.checkpoint import Checkpoint, make_records


class FoldedTotals:
    """A file's `checkpoint`, with the node and the row that each of its nodes has in `tree`.

    `labels` are the file's, and `table` must be up to date with them.
    """

    def __init__(
        self, checkpoint: Checkpoint, labels: Mapping[int, Label], table: LabelTable, tree: CallTree
    ) -> None:
        self.checkpoint = checkpoint
        self._table = table
        parents, label_ids = checkpoint.parent_of, checkpoint.label_of
        nodes, categories = [ROOT, OUTSIDE], [-1, -1]
        for parent, label_id in zip(*np.stack([parents, label_ids])[:, 2:].tolist(), strict=True):
            categories.append(labels[label_id].category)
            if categories[-1] == fmt.PATH:
                nodes.append(int(table.nodes_of_paths(np.array(label_id))))
            else:
                nodes.append(tree.node(nodes[parent], int(table.rows[label_id])))
        #: By the file's node: its node in the tree, and its row or -1.
        self.nodes = np.array(nodes)
        self.rows = np.array([tree.row_of[node] for node in nodes])
        is_worker = np.array(categories)[parents] == fmt.PATH  # the outermost spans of one
        self._launching_nodes = np.where(is_worker, self.nodes[parents], ROOT)
        self._is_self_call = ~is_worker & (self.nodes == self.nodes[parents])
        self._is_loop = (np.array(categories) == fmt.LOOP) & (parents == fold.OUTSIDE_NODE)

    def spans(self, of_loops: bool = False) -> PairedSpans:
        """Return the sums of the spans and sections that have ended, or else those of the loops.

        Each entry stands for any number of spans, whose durations need not be alike.
        """
        sums = self.checkpoint[fold.SPANS]
        sums = sums.where(self._is_loop[sums["node"]] == of_loops)
        nodes, unknown = sums["node"], np.zeros(len(sums), np.int64)
        labels = self.checkpoint.label_of[nodes]
        begin = make_records(fmt.BEGIN, sums["begin_flags"], labels, unknown)
        begin.context = sums["thread"] << 32
        return PairedSpans(
            begin=begin,
            end_flags=sums["end_flags"].astype(np.uint8),
            end_ns=unknown,
            row=self.rows[nodes],
            node=self.nodes[nodes],
            total_ns=sums["total_ns"],
            self_ns=sums["self_ns"],
            compile_ns=sums["compile_ns"],
            is_self_call=self._is_self_call[nodes],
            launching_node=self._launching_nodes[nodes],
            aggregated=Aggregated(sums["count"], sums["min_ns"], sums["max_ns"]),
            counters={
                tag: CounterSums(*(sums[f"{name}_{part}"] for part in ("total", "self", "spans")))
                for tag, name, _ in fmt.COUNTERS
            },
        )

    def restore_open_spans(self, pairer: Pairer, clock: PauseClock) -> None:
        """Give a new pairer, which works on `clock`, the spans that are open in the totals."""
        spans, begins = self.checkpoint.open_spans(), self.checkpoint.open_begins()
        if not len(spans):
            return
        begins.time = clock.reading(begins.time)
        launching_nodes = self._table.nodes_of_paths(begins.fields.pop(PARENT))
        begins.fields[EVENT_ID] = np.zeros(len(spans), np.int64)  # the totals have no ids
        counts = {
            tag: np.stack([spans[f"{name}_children"], spans[f"{name}_compilations"]], axis=1)
            for tag, name, _ in fmt.COUNTERS
        }
        inside = Inside(spans["child_ns"], spans["compile_ns"], counts)
        pairer.restore(begins, self._table.rows, launching_nodes, inside)

    def stack_samples(self) -> Batch:
        """Return one STACK_SAMPLE record, with a SAMPLE_COUNT, for each group of equal samples."""
        sums = self.checkpoint[fold.STACK_SAMPLES]
        times = np.zeros(len(sums), np.int64)
        samples = make_records(fmt.STACK_SAMPLE, sums["flags"], sums["stack"], times)
        samples.fields = {
            PARENT: sums["path"],
            SAMPLE_COUNT: sums["count"],
            fmt.FIELD_WEIGHT: sums["weight_ns"],
            fmt.FIELD_NATIVE_STACK: sums["native_stack"],
        }
        return samples

    def labels_of_compiled_spans(self) -> set[int]:
        """Return the labels of the spans that compiled code began."""
        labels: set[int] = set()
        for spans in (self.checkpoint[fold.SPANS], self.checkpoint[fold.OPEN_SPAN]):
            is_compiled = spans["begin_flags"] & fmt.ORIGIN_MASK == fmt.BEGIN_NATIVE
            nests = self.checkpoint.parent_of[spans["node"]] != fold.OUTSIDE_NODE
            labels.update(self.checkpoint.label_of[spans["node"][is_compiled & nests]].tolist())
        return labels
