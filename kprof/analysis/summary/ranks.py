"""Statistics of each row over the ranks of a job, and the findings about ranks.

A worker process counts as part of the rank that started it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from kprof.analysis.findings.savings import row_finding, row_wall_ns
from kprof.analysis.schema import Finding, Rank, Row, SummaryData, finding
from kprof.analysis.sparse import SparseList, nonzero
from kprof.common.units import duration, percent
from kprof.tracefile.directory import staging
from kprof.tracefile.header import get_typed
from kprof.tracefile.read.liveness import is_writing
from kprof.tracefile.read.run import Run

# An imbalance is reported if the slowest rank exceeds the mean by all three of these.
_MIN_SAVING_NS = 10**7
_MIN_IMBALANCE = 0.2  # a fraction of the mean
_MIN_SHARE_OF_WALL = 0.02
_MAX_IMBALANCE_FINDINGS = 3
_SELF_TIME_BONUS = 0.1  # see `_priority`
_MAX_LISTED_RANGES = 8


def add_rank_statistics(summary: SummaryData, run: Run) -> None:
    """Fill in the summary's `ranks` and each row's rank columns, and add the findings on ranks."""
    processes = summary["meta"]["processes"]
    process_ranks = {
        index: process["rank"]
        for index, process in enumerate(processes)
        if process["rank"] is not None
    }
    process_counts = Counter(process_ranks.values())
    # A rank's host is that of its first process.
    hosts = {process["rank"]: process["host"] for process in reversed(processes)}
    ranks = sorted(process_counts)
    summary["ranks"] = [
        Rank(rank=rank, host=hosts[rank], processes=process_counts[rank]) for rank in ranks
    ]
    rank_indices = {rank: index for index, rank in enumerate(ranks)}
    for row in summary["rows"]:
        rank_times: defaultdict[int, int] = defaultdict(int)
        for process_index, time_ns in nonzero(row["per_process_ns"]).items():
            if process_index in process_ranks:
                rank_times[rank_indices[process_ranks[process_index]]] += time_ns
        _fill_rank_columns(row, ranks, SparseList(len(ranks), rank_times))
    summary["findings"] += _missing_rank_findings(run, ranks)
    summary["findings"] += _not_gathered_findings(run)
    summary["findings"] += _imbalance_findings(summary)


def _fill_rank_columns(row: Row, ranks: list[int], times: SparseList) -> None:
    """Set a row's rank columns from `times`, its nanoseconds in each of `ranks`."""
    row["per_rank_ns"] = times
    row["rank_min_ns"] = row["rank_mean_ns"] = row["rank_max_ns"] = None
    row["slowest_rank"] = row["imbalance"] = None
    active = nonzero(times)  # by the index of each rank that spent any time in the row
    if len(ranks) < 2 or not active:
        return
    total_ns, longest_ns = sum(active.values()), max(active.values())
    row["rank_min_ns"] = min(active.values()) if len(active) == len(ranks) else 0
    row["rank_mean_ns"] = total_ns // len(ranks)
    row["rank_max_ns"] = longest_ns
    row["slowest_rank"] = min(ranks[index] for index in active if active[index] == longest_ns)
    row["imbalance"] = (longest_ns * len(ranks) - total_ns) / total_ns


def _saving_ns(row: Row) -> int:
    """Return the time that perfect load balance would save: the slowest rank's, less the mean."""
    return (row["rank_max_ns"] or 0) - (row["rank_mean_ns"] or 0)


def _priority(row: Row) -> float:
    """Return the possible saving, raised a little for a row whose time is mostly self time.

    When a kernel takes nearly all of a region's time, this reports the kernel, not the region.
    """
    self_share = row["self_ns"] / max(row["total_ns"], 1)
    return _saving_ns(row) * (1 + _SELF_TIME_BONUS * self_share)


def _imbalance_findings(summary: SummaryData) -> Iterator[Finding]:
    """Yield a finding for each of the worst imbalances, with at most one for each slow rank."""
    min_saving_ns = max(_MIN_SAVING_NS, _MIN_SHARE_OF_WALL * summary["wall_ns"])
    rows = [
        row
        for row in summary["rows"]
        if row["kind"] not in ("compile", "loop", "fence")
        and (row["imbalance"] or 0) >= _MIN_IMBALANCE
        and _saving_ns(row) >= min_saving_ns
    ]
    rows.sort(key=_priority, reverse=True)
    reported_indices: list[int] = []
    for row in rows:
        times, rank = row["per_rank_ns"], row["slowest_rank"]
        # Skip the effects of an imbalance that is already reported: that rank is also the slowest
        # in the enclosing regions, and the fastest where the other ranks wait for it.
        extremes = row["rank_min_ns"], row["rank_max_ns"]
        if any(times[index] in extremes for index in reported_indices):
            continue
        reported_indices.append(times.index(row["rank_max_ns"]))
        message = (
            f'Rank {rank} spent {duration(row["rank_max_ns"])} in "{row["name"]}", '
            f"{percent(row['imbalance'])} over the mean of {duration(row['rank_mean_ns'])}. "
            "Balance the load. If this rank is only waiting for the others there, look at what "
            "they do beforehand."
        )
        saving_ns = _saving_ns(row)
        # A rank's time is summed over its threads and its workers.
        elapsed_share = row_wall_ns(summary, row, row["total_ns"]) / (row["rank_max_ns"] or 1)
        wall_saving_ns = round(saving_ns * min(elapsed_share, 1))
        result = row_finding("imbalance", "warning", row, message, wall_saving_ns)
        result["data"] = {"rank": rank, "imbalance": row["imbalance"], "saving_ns": saving_ns}
        yield result
        if len(reported_indices) == _MAX_IMBALANCE_FINDINGS:
            return


def _missing_rank_findings(run: Run, ranks: list[int]) -> Iterator[Finding]:
    """Yield a finding if the job had more ranks than the sorted `ranks` that were recorded."""
    job_size = max(
        (get_typed(process.header.meta, "ranks", int) or 0 for process in run.processes), default=0
    )
    present = [rank for rank in ranks if rank < job_size]
    if not present or len(present) == job_size:
        return
    neighbours = zip([-1, *present], [*present, job_size], strict=True)
    gaps = [(below + 1, above - 1) for below, above in neighbours if above - below > 1]
    ranges = [
        str(first) if first == last else f"{first}-{last}"
        for first, last in gaps[:_MAX_LISTED_RANGES]
    ]
    if len(gaps) > _MAX_LISTED_RANGES:
        ranges.append("...")
    count = job_size - len(present)
    message = (
        f"The trace lacks {count:,} of the job's {job_size:,} ranks: {', '.join(ranges)}. To "
        "record them all, start kprof from the MPI launcher, as in `mpirun kprof run -o TRACE "
        "...`, with TRACE on a file system that the hosts share."
    )
    yield finding("missing-ranks", "warning", "", message, count=count, ranks=job_size)


def _not_gathered_findings(run: Run) -> Iterator[Finding]:
    """Yield a finding if finished trace files are still in a staging folder."""
    staged = [
        process
        for process in run.processes
        if staging.is_staging_folder(os.path.dirname(process.path))
        and not staging.is_staging_folder(process.trace)
    ]
    if staged and not any(map(is_writing, staged)):
        message = (
            "Some files are still on this host's local disk, where other hosts cannot read them "
            "and a clean-up may remove them. Run `kprof gather` on the trace."
        )
        yield finding("not-gathered", "info", "", message, files=len(staged))
