"""The rows, and the tree of the paths by which they were reached."""

from typing import NamedTuple

import numpy as np

from kprof.analysis.sums import distinct, grown
from kprof.common.devices import space_name
from kprof.tracefile import layout as fmt
from kprof.tracefile.layout import Label
from kprof.tracefile.read.batch import Column

ROOT = 0
OUTSIDE = 1  # the parent of what does not nest: sections
_STRIDE = 128  # levels


class RowKey(NamedTuple):
    name: str
    kind: str
    space: str


def row_key(label: Label) -> RowKey:
    has_space = fmt.is_numbered(label.category) or label.category in (fmt.LOOP, fmt.COPY)
    space = space_name(label.dev_id) if has_space else ""
    return RowKey(label.name, fmt.category_name(label.category), space)


class CallTree:
    """Hands out row and node numbers. A function that calls itself stays in one node."""

    def __init__(self) -> None:
        self.rows: dict[RowKey, int] = {}
        self.sources: list[Label] = []  # for each row, the first of its labels
        self._places: list[int] = []  # and the place in the run of the process that had it
        self.is_compile = np.zeros(0, bool)  # by row
        self.parent_of = [ROOT, OUTSIDE]
        self.row_of = [-1, -1]
        self.is_recursive = np.zeros(2, bool)  # by node: its row is also an ancestor's
        self._nodes: dict[tuple[int, int], int] = {}
        self._rows_with_children: set[int] = set()
        self._depth_of = [0, 0]
        # For some deep nodes: the rows of the next levels up, and the node above those.
        self._strides: dict[int, tuple[set[int], int]] = {}

    def row(self, label: Label, place: int = 0) -> int:
        return self._row(row_key(label), label, place)

    def merge(self, other: "CallTree") -> tuple[Column, Column]:
        """Take in another's rows and nodes. Return the numbers that each has here."""
        rows = list(map(self._row, other.rows, other.sources, other._places))
        nodes = [ROOT, OUTSIDE]
        for node in range(OUTSIDE + 1, len(other.row_of)):  # a parent comes before its children
            nodes.append(self.node(nodes[other.parent_of[node]], rows[other.row_of[node]]))
        return np.array(rows, np.int64), np.array(nodes, np.int64)

    def _row(self, key: RowKey, label: Label, place: int) -> int:
        row = self.rows.setdefault(key, len(self.rows))
        if row == len(self.sources):
            self.sources.append(label)
            self._places.append(place)
            self.is_compile = grown(self.is_compile, row + 1)
            self.is_compile[row] = label.category == fmt.COMPILE
        elif place < self._places[row]:
            self.sources[row], self._places[row] = label, place
        return row

    def nodes(self, parents: Column, rows: Column) -> Column:
        """Return the node for each row under each parent node."""
        count = len(self.rows)
        pairs, index = distinct(parents * count + rows)
        found: Column = np.array([self.node(*divmod(pair, count)) for pair in pairs.tolist()])
        return found.take(index)

    def node(self, parent: int, row: int) -> int:
        if self.row_of[parent] == row:
            return parent
        node = self._nodes.setdefault((parent, row), len(self.row_of))
        if node == len(self.row_of):
            self.parent_of.append(parent)
            self.row_of.append(row)
            self._depth_of.append(self._depth_of[parent] + 1)
            self.is_recursive = grown(self.is_recursive, node + 1)
            self.is_recursive[node] = self._is_under(parent, row)
            self._rows_with_children.add(self.row_of[parent])
        return node

    def _is_under(self, node: int, row: int) -> bool:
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
        rows, node = set(), start
        for _ in range(_STRIDE):
            rows.add(self.row_of[node])
            node = self.parent_of[node]
        return self._strides.setdefault(start, (rows, node))
