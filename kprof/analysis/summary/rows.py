"""Building the summary's rows and call tree from the sums of the spans."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from kprof.analysis import columns
from kprof.analysis.aggregate.aggregator import THREAD_BITS, ByThread
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, CallTree, RowKey
from kprof.analysis.schema import Node, Row, ranked_ns
from kprof.analysis.sparse import SparseList

MAX_TREE_DEPTH = 100  # JSON readers and writers are recursive, and fail on much deeper trees


def build_rows(
    spans: SpanAggregator, processes: Sequence[ByThread], wall_ns: int
) -> dict[int, Row]:
    """Return the rows that have spans, by row number.

    Each has a key for every column, in the order of the table of columns. This fills in what
    identifies the row, its times by thread and by process, and the columns that name a `source`.
    The others are None until an aggregator, or a later step, contributes them.
    """
    tree = spans.tree
    sourced = _sourced_columns(spans.row_sums())
    empty_row = dict.fromkeys(column.key for column in columns.COLUMNS)
    edges, process_of, thread_ns = _threads_by_row(processes, len(tree.rows))
    rows = {}
    for (name, kind, space), number in tree.rows.items():
        start, end = edges[number : number + 2]
        if start == end:
            continue  # no span used this name
        per_process_ns: defaultdict[int, int] = defaultdict(int)
        for index in range(start, end):
            per_process_ns[process_of[index]] += thread_ns[index]
        label = tree.source_labels[number]
        row: dict[str, Any] = empty_row | {
            "name": name,
            "kind": kind,
            "space": space,
            "file": label.file or None,
            "line": label.line or None,
            "threads": end - start,
            "per_thread_ns": thread_ns[start:end],
            "per_process_ns": SparseList(len(processes), per_process_ns),
        }
        for key, sums in sourced.items():
            row[key] = sums[number]
        row["share"] = row["total_ns"] / wall_ns if wall_ns else None
        rows[number] = cast(Row, row)
    return rows


def row_order(row: Row) -> tuple[int, str, str, str]:
    """Return a key that sorts rows longest first."""
    return -ranked_ns(row), row["name"], row["kind"], row["space"]


def _sourced_columns(sums: Mapping[str, Sequence[int | None]]) -> dict[str, Sequence[int | None]]:
    """Return the values, by row, of each column that names one of the `sums` as its source."""
    sourced = {}
    for column in columns.COLUMNS:
        if column.source is None:
            continue
        if column.source not in sums:
            raise KeyError(
                f"the source {column.source!r} of the column {column.key!r} is not a sum; use one "
                f"of {', '.join(sums)}, or add a counter to COUNTERS in kprof/tracefile/layout.py"
            )
        sourced[column.key] = sums[column.source]
    return sourced


def _threads_by_row(
    processes: Sequence[ByThread], row_count: int
) -> tuple[list[int], list[int], list[int]]:
    """Return three lists, `edges`, `process_of` and `thread_ns`, that give each row's threads.

    The entries from `edges[row]` to `edges[row + 1]` of the other two lists have the process index
    and the time of each thread that ran the row.
    """
    results = [process.rows.result() for process in processes]
    empty = np.zeros(0, np.int64)
    rows = np.concatenate([empty, *(keys >> THREAD_BITS for keys, _ in results)])
    times = np.concatenate([empty, *(amounts for _, amounts in results)])
    process_of = np.repeat(np.arange(len(results)), [len(keys) for keys, _ in results])
    order = np.argsort(rows, kind="stable")
    edges = np.searchsorted(rows[order], np.arange(row_count + 1))
    return edges.tolist(), process_of[order].tolist(), times[order].tolist()


def build_tree(spans: SpanAggregator) -> list[Node]:
    """Return the top-level nodes of the call tree, longest first.

    The tree is cut at MAX_TREE_DEPTH levels, and the time below the last level counts as that
    level's self time. Sections and parallel loops are left out, since they do not nest.
    """
    tree, keys = spans.tree, list(spans.tree.rows)
    sums = {name: spans.node_sums(name).tolist() for name in spans.by_node}
    root = _empty_node(RowKey("", "", ""))
    entry_and_depth = {ROOT: (root, 0)}  # by node number
    entries: dict[tuple[int, int], Node] = {}  # by the id of the parent's entry, and the row
    for node in _nodes_with_spans(tree, sums):  # a parent comes before its children
        row = tree.row_of[node]
        parent, depth = entry_and_depth.get(tree.parent_of[node], (root, MAX_TREE_DEPTH))
        if keys[row].kind == "compile" and parent["kind"] != "compile":
            # A caller's time leaves out compilation, so that is shown at the top level.
            parent, depth = root, 0
        if depth == MAX_TREE_DEPTH:
            continue
        entry = entries.get((id(parent), row))
        if entry is None:
            entry = entries[id(parent), row] = _empty_node(keys[row])
            parent["children"].append(entry)
        for name in ("calls", "unfinished", "total_ns", "compile_ns"):
            entry[name] += sums[name][node]
        is_last_level = depth + 1 == MAX_TREE_DEPTH
        entry["self_ns"] += sums["total_ns" if is_last_level else "self_ns"][node]
        entry_and_depth[node] = (entry, depth + 1)
    for entry in (root, *entries.values()):
        entry["children"].sort(key=_node_order)
    return root["children"]


def _nodes_with_spans(tree: CallTree, sums: Mapping[str, Sequence[int]]) -> list[int]:
    """Return, in order, the nodes that have spans, and their ancestors.

    A sample's call path can add a node that no span has, as when the two were read at once.
    """
    used: set[int] = set()
    for node in reversed(range(OUTSIDE + 1, len(tree.row_of))):
        if node in used or any(sums[name][node] for name in ("calls", "unfinished", "total_ns")):
            used.update((node, tree.parent_of[node]))
    return sorted(used - {ROOT, OUTSIDE})


def _empty_node(key: RowKey) -> Node:
    return Node(
        name=key.name,
        kind=key.kind,
        space=key.space,
        calls=0,
        unfinished=0,
        total_ns=0,
        self_ns=0,
        compile_ns=0,
        children=[],
    )


def _node_order(node: Node) -> tuple[int, str, str, str]:
    return -node["total_ns"], node["name"], node["kind"], node["space"]
