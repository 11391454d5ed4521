"""The mapping from one trace file's label ids to the rows and nodes of a call tree."""

import itertools
from collections.abc import Mapping

import numpy as np

from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.analysis.sums import padded_to
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import IntArray

# The line sampler's labels name no spans, so they all share this one's row, which stays empty.
_SAMPLER_LABEL = Label(fmt.STACK, 0, "", "", 0)


class LabelTable:
    """Gives each of a file's labels a row in `tree`, and each of its paths a node.

    `labels` is the reader's dictionary, which grows as the file is read, so call `update` before
    using each batch. `process_index` is the position of the file's process in its run.
    """

    def __init__(self, labels: dict[int, Label], tree: CallTree, process_index: int = 0) -> None:
        self._labels, self._tree, self._process_index = labels, tree, process_index
        self._seen = 0
        #: The row of each label, indexed by its id.
        self.rows = np.zeros(0, np.int64)
        # The node of each PATH label. Other labels have ROOT, and so does the last entry, which
        # stands for every higher id.
        self._path_nodes = np.full(1, ROOT, np.int64)

    def update(self) -> Mapping[int, Label]:
        """Add the labels that were defined since the last call, and return them by id, in order."""
        # Going backwards avoids walking over all the labels that are already known.
        count = len(self._labels) - self._seen
        newest_first = list(itertools.islice(reversed(self._labels.items()), count))
        new = dict(reversed(newest_first))
        self._seen = len(self._labels)
        tree = self._tree
        for label_id, label in new.items():
            self.rows = padded_to(self.rows, label_id + 1)
            if label.category == fmt.FRAME and tree.rows:
                continue  # sampled stacks are many, and need no rows of their own
            if label.category in fmt.SAMPLER_CATEGORIES:
                label = _SAMPLER_LABEL
            self.rows[label_id] = tree.row(label, self._process_index, label_id)
            if label.category == fmt.PATH and label.last_label in self._labels:
                self._path_nodes = padded_to(self._path_nodes, label_id + 2, ROOT)
                parent = int(self._path_nodes.take(label.parent, mode="clip"))
                span = self._labels[label.last_label]
                row = tree.row(span, self._process_index, label.last_label)
                self._path_nodes[label_id] = tree.node(parent, row)
        return new

    def nodes_of_paths(self, path_ids: IntArray) -> IntArray:
        """Return the node of each PATH label, or ROOT for an id that is not that of a path."""
        return self._path_nodes.take(path_ids, mode="clip")
