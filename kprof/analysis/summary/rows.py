"""From the totals to the summary's rows and tree."""

from collections.abc import Sequence

import numpy as np

from kprof.analysis.aggregate.totals import THREAD_BITS, ByThread, Totals
from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT, RowKey
from kprof.analysis.schema import Node, Row, ranked_ns
from kprof.analysis.sums import grown, percentiles
from kprof.common.devices import HOST_SPACES
from kprof.tracefile import layout as fmt

MAX_TREE_DEPTH = 100  # JSON readers and writers recurse


def build_rows(
    totals: Totals, processes: Sequence[ByThread], wall_ns: int, calibrated: bool
) -> list[Row]:
    """Return the rows, longest first."""
    count = len(totals.tree.rows)
    sums = _sums_by_row(totals)
    least, most = grown(totals.min_ns, count)[:count], grown(totals.max_ns, count)[:count]
    p50, p99 = (percentiles(totals.histogram, count, p).clip(least, most) for p in (50, 99))
    spreads = np.stack([least, most, p50, p99], axis=1).tolist()

    edges, process_of, thread_ns = _threads_by_row(processes, count)
    idle_ns, device = totals.idle_ns.as_dict(), totals.device

    rows: list[Row] = []
    for (name, kind, space), row in totals.tree.rows.items():
        start, end = edges[row : row + 2]
        if start == end:
            continue  # a name that no span used
        per_process = [0] * len(processes)
        for index in range(start, end):
            per_process[process_of[index]] += thread_ns[index]
        source, calls, total_ns = (
            totals.tree.sources[row],
            sums["calls"][row],
            sums["total_ns"][row],
        )
        min_ns, max_ns, p50_ns, p99_ns = spreads[row] if calls else [None] * 4
        rows.append(
            Row(
                name=name,
                kind=kind,
                space=space,
                file=source.file or None,
                line=source.line or None,
                calls=calls,
                unfinished=sums["unfinished"][row],
                total_ns=total_ns,
                self_ns=sums["self_ns"][row],
                compile_ns=sums["compile_ns"][row],
                share=total_ns / wall_ns if wall_ns else None,
                min_ns=min_ns,
                max_ns=max_ns,
                p50_ns=p50_ns,
                p99_ns=p99_ns,
                threads=end - start,
                per_thread_ns=thread_ns[start:end],
                per_process_ns=per_process,
                idle_ns=idle_ns.get(row),
                overhead_ns=sums["overhead_ns"][row] if calibrated else None,
                cached=sums["cached"][row] if kind == "compile" else None,
                bytes=totals.declared[fmt.FIELD_BYTES].get(row),
                flops=totals.declared[fmt.FIELD_FLOPS].get(row),
                allocated_bytes=totals.allocated.get(row),
                device_ns=device.ns.get(row),
                device_calls=device.calls.get(row),
                grid=device.shape(row, fmt.FIELD_GRID),
                block=device.shape(row, fmt.FIELD_BLOCK),
                shapes_vary=device.shapes_vary(row),
                src_space=device.side(row, fmt.FIELD_SRC),
                dst_space=device.side(row, fmt.FIELD_DST),
                implicit=device.is_implicit(row) if kind == "copy" else None,
                gb_per_s=None,
                gflop_per_s=None,
                launch_only=None,
            )
        )
        new = rows[-1]
        new["gb_per_s"] = _rate(new, new["bytes"], totals.declaring[fmt.FIELD_BYTES][row])
        new["gflop_per_s"] = _rate(new, new["flops"], totals.declaring[fmt.FIELD_FLOPS][row])
    rows.sort(key=lambda row: (-ranked_ns(row), row["name"], row["kind"], row["space"]))
    return rows


def _rate(row: Row, amount: int | None, declaring: int) -> float | None:
    """Return billions a second, if the amount and the time are those of the same calls."""
    if amount is None or row["unfinished"] or declaring < row["calls"]:
        return None
    if row["device_ns"] is not None:
        time_ns = row["device_ns"] * (row["device_calls"] == row["calls"])
    else:  # the host's time for work on a device is only that of queueing it
        time_ns = row["total_ns"] * (row["space"] in HOST_SPACES)
    return amount / time_ns if time_ns else None


def _threads_by_row(
    processes: Sequence[ByThread], row_count: int
) -> tuple[list[int], list[int], list[int]]:
    """Return where each row's threads start in two lists: of their processes, and their times."""
    results = [process.rows.result() for process in processes]
    none = np.zeros(0, np.int64)
    rows = np.concatenate([none, *(keys >> THREAD_BITS for keys, _ in results)])
    times = np.concatenate([none, *(amounts for _, amounts in results)])
    process_of = np.repeat(np.arange(len(results)), [len(keys) for keys, _ in results])
    order = np.argsort(rows, kind="stable")
    edges = np.searchsorted(rows[order], np.arange(row_count + 1))
    return edges.tolist(), process_of[order].tolist(), times[order].tolist()


def _sums_by_row(totals: Totals) -> dict[str, list[int]]:
    tree = totals.tree
    nodes = slice(OUTSIDE + 1, len(tree.row_of))
    row_of = np.array(tree.row_of[nodes], np.int64)
    sums = {}
    for name, by_node in totals.by_node.items():
        amounts = by_node[nodes]
        if name in ("total_ns", "compile_ns"):  # an ancestor has counted these already
            amounts = amounts * ~tree.is_recursive[nodes]
        by_row = np.zeros(len(tree.rows), np.int64)
        np.add.at(by_row, row_of, amounts)
        sums[name] = by_row.tolist()
    return sums


def build_tree(totals: Totals) -> list[Node]:
    """Return the top-level nodes. Time below the deepest level kept counts as that level's own."""
    tree, keys = totals.tree, list(totals.tree.rows)
    sums = {name: by_node.tolist() for name, by_node in totals.by_node.items()}
    top = _empty_node(RowKey("", "", ""))
    placed = {ROOT: (top, 0)}
    entries: dict[tuple[int, int], Node] = {}
    for node in range(OUTSIDE + 1, len(tree.row_of)):  # a parent comes before its children
        row = tree.row_of[node]
        parent, depth = placed.get(tree.parent_of[node], (top, MAX_TREE_DEPTH))
        if keys[row].kind == "compile" and parent["kind"] != "compile":
            parent, depth = top, 0  # it is no part of its caller's time, so no child of its node
        if depth == MAX_TREE_DEPTH:
            continue
        entry = entries.get((id(parent), row))
        if entry is None:
            entry = entries[id(parent), row] = _empty_node(keys[row])
            parent["children"].append(entry)
        for name in ("calls", "unfinished", "total_ns", "compile_ns"):
            entry[name] += sums[name][node]
        entry["self_ns"] += sums["self_ns" if depth + 1 < MAX_TREE_DEPTH else "total_ns"][node]
        placed[node] = (entry, depth + 1)
    for entry in (top, *entries.values()):
        entry["children"].sort(key=_longest_first)
    return top["children"]


def _empty_node(key: RowKey) -> Node:
    name, kind, space = key
    return Node(
        name=name,
        kind=kind,
        space=space,
        calls=0,
        unfinished=0,
        total_ns=0,
        self_ns=0,
        compile_ns=0,
        children=[],
    )


def _longest_first(item: Node) -> tuple[int, str, str, str]:
    return -item["total_ns"], item["name"], item["kind"], item["space"]
