"""The call tree, which numbers the rows and the nodes.

A row is all the spans of one name, kind and space. A node is a row at one position in the tree.
"""

from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import distinct_with_index, padded_to
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import IntArray
from kprof.tracefile.row_keys import row_key_of

# Two nodes that have no row.
ROOT = 0  # the parent of the outermost spans
OUTSIDE = 1  # the parent of the spans that do not nest: sections and parallel loops
_STRIDE = 128  # the number of levels that a search for an ancestor can skip in one step


class RowKey(NamedTuple):
    """What identifies a row. `space` is the execution space, or "" for a kind that has none."""

    name: str
    kind: str
    space: str


def row_key(label: Label) -> RowKey:
    """Return the key of the row that a label's spans belong to."""
    return RowKey(*row_key_of(label.category, label.name, label.dev_id))


class CallTree:
    """Numbers rows and nodes. A span directly inside one of the same row shares its node."""

    def __init__(self) -> None:
        self.rows: dict[RowKey, int] = {}
        #: For each row, the label that gives its source location: the first process's lowest id.
        #: The order of definitions would not do, since the sampler's stream defines labels too.
        self.source_labels: list[Label] = []
        self._origins: list[tuple[int, int]] = []  # the process index and id of each such label
        self.is_compile = np.zeros(0, bool)  # by row
        self.parent_of = [ROOT, OUTSIDE]  # by node
        self.row_of = [-1, -1]  # by node
        self.is_recursive = np.zeros(2, bool)  # by node: its row is also an ancestor's
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and row
        self._rows_with_children: set[int] = set()
        self._depth_of = [0, 0]
        # For nodes whose depth is a multiple of _STRIDE: the rows of that many levels up from the
        # node, and the ancestor above those levels.
        self._strides: dict[int, tuple[set[int], int]] = {}

    def row(self, label: Label, process_index: int = 0, label_id: int = 0) -> int:
        """Return the number of a label's row, adding the row if it is new."""
        return self._row(row_key(label), label, (process_index, label_id))

    def merge(self, other: "CallTree") -> tuple[IntArray, IntArray]:
        """Add another tree's rows and nodes, and return the numbers that they have in this one."""
        rows = list(map(self._row, other.rows, other.source_labels, other._origins))
        nodes = [ROOT, OUTSIDE]
        for node in range(OUTSIDE + 1, len(other.row_of)):  # a parent comes before its children
            nodes.append(self.node(nodes[other.parent_of[node]], rows[other.row_of[node]]))
        return np.array(rows, np.int64), np.array(nodes, np.int64)

    def _row(self, key: RowKey, label: Label, origin: tuple[int, int]) -> int:
        row = self.rows.setdefault(key, len(self.rows))
        if row == len(self.source_labels):
            self.source_labels.append(label)
            self._origins.append(origin)
            self.is_compile = padded_to(self.is_compile, row + 1)
            self.is_compile[row] = label.category == fmt.COMPILE
        elif origin < self._origins[row]:
            self.source_labels[row], self._origins[row] = label, origin
        return row

    def nodes(self, parents: IntArray, rows: IntArray) -> IntArray:
        """Return the node for each row under each parent node."""
        count = len(self.rows)
        pairs, index = distinct_with_index(parents * count + rows)
        nodes: IntArray = np.array([self.node(*divmod(pair, count)) for pair in pairs.tolist()])
        return nodes.take(index)

    def node(self, parent: int, row: int) -> int:
        """Return the node for a row under the node `parent`, adding the node if it is new."""
        if self.row_of[parent] == row:
            return parent
        node = self._nodes.setdefault((parent, row), len(self.row_of))
        if node == len(self.row_of):
            self.parent_of.append(parent)
            self.row_of.append(row)
            self._depth_of.append(self._depth_of[parent] + 1)
            self.is_recursive = padded_to(self.is_recursive, node + 1)
            self.is_recursive[node] = self._has_ancestor(parent, row)
            self._rows_with_children.add(self.row_of[parent])
        return node

    def _has_ancestor(self, node: int, row: int) -> bool:
        """Return whether `node`, or any node above it, has this row."""
        if row not in self._rows_with_children:
            return False
        while node > OUTSIDE and self.row_of[node] != row:
            if self._depth_of[node] % _STRIDE:
                node = self.parent_of[node]
                continue
            rows, node = self._strides.get(node) or self._stride(node)
            if row in rows:
                return True
        return node > OUTSIDE

    def _stride(self, start: int) -> tuple[set[int], int]:
        """Compute, store and return the entry of `_strides` for the node `start`."""
        rows, node = set(), start
        for _ in range(_STRIDE):
            rows.add(self.row_of[node])
            node = self.parent_of[node]
        return self._strides.setdefault(start, (rows, node))
