"""Turning times that are summed over threads and processes into wall time, for `saving_ns`.

Work that runs side by side saves wall time only once. These are estimates: they assume that the
threads of a process ran a row at the same time, and that processes did so while they overlapped.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from kprof.analysis.schema import Finding, Row, SummaryData, finding
from kprof.analysis.sparse import nonzero


def row_finding(
    code: str, severity: str, row: Row, message: str, saving_ns: int | None, /, **data: Any
) -> Finding:
    """Return a finding that has a row's name, file and line."""
    file, line = row["file"], row["line"]
    return finding(
        code, severity, row["name"], message, file=file, line=line, saving_ns=saving_ns, **data
    )


def row_wall_ns(summary: SummaryData, row: Row, summed_ns: float) -> int:
    """Return the wall time that `summed_ns` of a row's time stands for."""
    per_process_ns = nonzero(row["per_process_ns"])
    # A loop's times are elapsed already, and numba compiles on one thread at a time.
    if row["kind"] not in ("loop", "compile") and per_process_ns:
        summed_ns *= max(row["per_thread_ns"]) / max(per_process_ns.values())
    return processes_wall_ns(summary, per_process_ns, summed_ns)


def processes_wall_ns(summary: SummaryData, weights: Mapping[int, int], summed_ns: float) -> int:
    """Return the wall time that `summed_ns` stands for, which is never above the run's.

    The time is divided among the processes in proportion to `weights`, by process index.
    """
    processes = summary["meta"]["processes"]
    involved = [(processes[index], weight) for index, weight in weights.items() if weight]
    if involved:
        total = sum(weight for _, weight in involved)
        largest_share = max(weight for _, weight in involved) / total
        intervals = [(p["start_ns"], p["start_ns"] + p["wall_ns"]) for p, _ in involved]
        summed_ns *= max(largest_share, 1 / peak_overlap(intervals))
    return min(round(summed_ns), summary["wall_ns"])


def peak_overlap(intervals: Iterable[tuple[int, int]]) -> int:
    """Return the largest number of (start, end) intervals that cover one moment, or at least 1."""
    changes = sorted(change for start, end in intervals for change in ((start, 1), (end, -1)))
    count, peak = 0, 1
    for _, step in changes:
        count += step
        peak = max(peak, count)
    return peak


def limit_to_wall_time(summary: SummaryData) -> None:
    """Make sure that no finding offers to save more than the whole run took."""
    for item in summary["findings"]:
        if item["saving_ns"] is not None:
            item["saving_ns"] = min(max(item["saving_ns"], 0), summary["wall_ns"])
