"""Turning times that are summed over threads and processes into wall time, for `saving_ns`.

Work that runs side by side saves wall time only once. These are estimates: they assume that the
threads of a process ran a row at the same time, and that processes did so while they overlapped.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from kprof.analysis.schema import Finding, ProcessInfo, Row, SummaryData, finding, finding_order
from kprof.analysis.sparse import nonzero

#: A smaller saving is lost in the variation between two runs of a Python program.
MIN_SAVING_NS = 100 * 10**6
_MAX_FINDINGS_PER_CODE = 3


def row_finding(
    code: str, severity: str, row: Row, message: str, saving_ns: int | None, /, **data: Any
) -> Finding:
    """Return a finding that has a row's name, file and line."""
    file, line = row["file"], row["line"]
    return finding(
        code, severity, row["name"], message, file=file, line=line, saving_ns=saving_ns, **data
    )


def largest_of_each(checks: Iterable[Iterable[Finding]]) -> list[Finding]:
    """Return the few findings of each check that save the most."""
    ranked = (sorted(check, key=finding_order) for check in checks)
    return [result for results in ranked for result in results[:_MAX_FINDINGS_PER_CODE]]


def working_ns(summary: SummaryData) -> int:
    """Return the wall time without pauses, compilation and imports.

    The last two do not grow with the problem, so they must not hide a cause in a short trial run.
    """
    compilations = (row for row in summary["rows"] if row["kind"] == "compile")
    start_up_ns = sum(row_wall_ns(summary, row, row["self_ns"]) for row in compilations)
    if (sampling := summary["sampling"]) and sampling["import_ns"]:
        # Imports are sampled as CPU time, and take longer than that on busy cores.
        summed_ns = sampling["import_ns"] / running_share(summary)
        equal_weights = dict.fromkeys(range(len(summary["meta"]["processes"])), 1)
        import_ns = processes_wall_ns(summary, equal_weights, summed_ns)
        start_up_ns += min(import_ns, summary["untracked_ns"])
    return max(summary["wall_ns"] - summary["paused_ns"] - start_up_ns, 0)


def running_share(summary: SummaryData) -> float:
    """Return the share of the time in which a thread that wanted a core had one; 1 if unknown."""
    processes = summary["meta"]["processes"]
    cpu_ns = sum(process["cpu_ns"] or 0 for process in processes)
    wait_ns = sum(process["cpu_wait_ns"] or 0 for process in processes)
    return cpu_ns / (cpu_ns + wait_ns) if cpu_ns else 1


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
        summed_ns *= wall_share(largest_share, peak_overlap(process for process, _ in involved))
    return min(round(summed_ns), summary["wall_ns"])


def wall_share(largest_share: float, concurrent_processes: int) -> float:
    """Return how much of a time that is summed over processes is wall time.

    `largest_share` is the part of that time in the process that has the most of it.
    """
    return max(largest_share, 1 / concurrent_processes)


def peak_overlap(processes: Iterable[ProcessInfo]) -> int:
    """Return the largest number of these processes that ran at one moment, or at least 1."""
    intervals = ((each["start_ns"], each["start_ns"] + each["wall_ns"]) for each in processes)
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
