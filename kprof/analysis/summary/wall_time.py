"""Dividing a run's wall time into parts that add up to it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.filter.window import Window
from kprof.analysis.intervals import length_of_union
from kprof.analysis.pairing.call_tree import OUTSIDE, ROOT
from kprof.analysis.schema import Narrowing, Row
from kprof.tracefile.read.run import Run


class WallTime(NamedTuple):
    """The wall time, and its parts that are outside the call tree. These are the summary's keys."""

    wall_ns: int
    untracked_ns: int = 0
    paused_ns: int = 0
    unrecorded_ns: int = 0
    section_only_ns: int = 0

    @property
    def in_tree_ns(self) -> int:
        """The rest of the wall time, in which a span of the call tree was open."""
        return self.wall_ns - sum(self[1:])


def of_run(run: Run, results: Sequence[ProcessResult], window: Window | None = None) -> WallTime:
    """Return the wall time of a run, or of its `window`, divided by what the main process did.

    Workers are left out, and so is a process that only started the ranks of an MPI job. Where the
    remaining processes overlap in time, as ranks do, each part is their mean.
    """
    ends = {result.process.key: result.end_ns for result in results}
    launches = [
        (launch.start_ns, launch.end_ns or max(launch.last_seen_ns, ends.get(launch.key, 0)))
        for launch in run.launches
    ]

    def clipped(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [window.clip(*interval) for interval in intervals] if window else intervals

    wall_ns = length_of_union(clipped(launches + [_interval(result) for result in results]))
    if run.problems and not results:  # the files are lost, or are still on another host
        return WallTime(wall_ns, unrecorded_ns=wall_ns)

    counted = [result for result in results if not result.process.is_worker] or results
    counted = [result for result in counted if result.process.rank is not None] or counted
    intervals = clipped([_interval(result) for result in counted])
    union_ns = length_of_union(intervals)
    summed_ns = sum(end_ns - start_ns for start_ns, end_ns in intervals)

    def mean_ns(*names: str) -> int:
        total_ns: int = sum(getattr(result, name) for result in counted for name in names)
        return total_ns * union_ns // summed_ns if summed_ns else 0

    return WallTime(
        wall_ns,
        untracked_ns=max(wall_ns - mean_ns("covered_ns", "paused_ns", "unrecorded_ns"), 0),
        paused_ns=mean_ns("paused_ns"),
        unrecorded_ns=mean_ns("unrecorded_ns"),
        section_only_ns=mean_ns("section_only_ns"),
    )


def filtered(
    whole: WallTime, results: Sequence[ProcessResult], narrowing: Narrowing, found: FilterResult
) -> WallTime:
    """Return the wall time that is left after filtering, given that of the `whole` run."""
    kept_ns = found.kept.length_ns()
    if narrowing["within"] is not None:
        return WallTime(kept_ns)
    # Here every process counts, so there may be less time outside spans than the main process has.
    outside_ns = max(whole.wall_ns - found.covered.length_ns(), 0)
    unrecorded_ns = min(whole.unrecorded_ns, outside_ns)
    paused_ns = min(whole.paused_ns, outside_ns - unrecorded_ns)
    return WallTime(
        kept_ns + outside_ns,
        untracked_ns=outside_ns - unrecorded_ns - paused_ns,
        paused_ns=paused_ns,
        unrecorded_ns=unrecorded_ns,
        section_only_ns=min(sum(result.section_only_ns for result in results), kept_ns),
    )


def overlap_ns(wall: WallTime, spans: SpanAggregator, rows: Mapping[int, Row]) -> int:
    """Return by how much the call tree, which adds up all tracks, exceeds its part of the wall."""
    tree = spans.tree
    total_ns = spans.node_sums("total_ns").tolist()
    summed_ns = sum(row["self_ns"] for row in rows.values() if row["kind"] == "compile")
    transparent = {ROOT}  # with the compilations that are inside no other kind of span
    for node in range(OUTSIDE + 1, len(tree.row_of)):  # a parent comes before its children
        if tree.parent_of[node] in transparent:
            if tree.is_compile[tree.row_of[node]]:
                transparent.add(node)
            else:
                summed_ns += total_ns[node]
    return max(summed_ns - wall.in_tree_ns, 0)


def _interval(result: ProcessResult) -> tuple[int, int]:
    return result.process.start_ns, result.end_ns
