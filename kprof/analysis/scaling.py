"""Comparing runs of one program on different numbers of threads."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypedDict

from kprof.analysis.schema import Row, SummaryData

SCHEMA = 1


class Curve(TypedDict):
    """Each list follows the thread counts. An entry is null where the row did not occur."""

    name: str
    kind: str
    space: str
    elapsed_ns: list[int | None]
    speedup: list[float | None]
    efficiency: list[float | None]
    serial_share: float | None


class Limit(TypedDict):
    name: str
    kind: str
    serial_ns: int


class Scaling(TypedDict):
    schema: int
    complete: bool
    command: list[str]
    threads: list[int]
    repeats: int
    whole: Curve
    tracked: Curve
    untracked: Curve
    rows: list[Curve]
    limits: list[Limit]


def compare(runs: Mapping[int, Sequence[SummaryData]]) -> Scaling:
    """Take the runs for each thread count. Times are medians, and leave compilation out."""
    threads = sorted(runs)
    summaries = [summary for count in threads for summary in runs[count]]

    def curve(key: tuple[str, str, str], times: Mapping[int, list[int]]) -> Curve:
        medians = [round(statistics.median(times[n])) if times.get(n) else None for n in threads]
        return _curve(key, threads, medians)

    totals: dict[tuple[str, str, str], dict[int, list[int]]] = {}
    own: dict[tuple[str, str, str], dict[int, list[int]]] = {}
    for count in threads:
        for row in (row for summary in runs[count] for row in summary["rows"]):
            if row["kind"] != "compile":
                key, elapsed_ns = (row["name"], row["kind"], row["space"]), _elapsed_ns(row)
                totals.setdefault(key, {}).setdefault(count, []).append(elapsed_ns)
                self_ns = elapsed_ns * row["self_ns"] // max(row["total_ns"], 1)
                own.setdefault(key, {}).setdefault(count, []).append(self_ns)

    whole = {n: [_running_ns(summary) for summary in runs[n]] for n in threads}
    # While workers compile, the main process is untracked; that time is left out here too.
    untracked = {
        n: [min(run["untracked_ns"], _running_ns(run)) for run in runs[n]] for n in threads
    }
    tracked = {n: [a - b for a, b in zip(whole[n], untracked[n], strict=True)] for n in threads}
    rows = [curve(key, times) for key, times in totals.items()]
    rows.sort(key=lambda row: (-(row["elapsed_ns"][0] or 0), row["name"]))
    outside = curve(("(untracked)", "", ""), untracked)
    # Own times do not overlap, so these are the parts of the whole. Loops and sections do overlap.
    parts = [curve(key, times) for key, times in own.items() if key[1] not in ("loop", "section")]
    return Scaling(
        schema=SCHEMA,
        complete=all(summary["complete"] for summary in summaries),
        command=summaries[0]["meta"]["command"],
        threads=threads,
        repeats=len(runs[threads[0]]),
        whole=curve(("(whole program)", "", ""), whole),
        tracked=curve(("(in spans)", "", ""), tracked),
        untracked=outside,
        rows=rows,
        limits=_limits(threads, [outside, *parts]),
    )


def _elapsed_ns(row: Row) -> int:
    """A row that several threads ran takes as long as the busiest of them."""
    return row["total_ns"] if row["kind"] == "loop" else max(row["per_thread_ns"], default=0)


def _running_ns(summary: SummaryData) -> int:
    """Return the wall time, less pauses and the compilation of the thread that did most of it."""
    compiling = [node for node in summary["tree"] if node["kind"] == "compile"]
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    busiest = {row["name"]: _elapsed_ns(row) / max(row["total_ns"], 1) for row in rows}
    compile_ns = sum(round(node["total_ns"] * busiest[node["name"]]) for node in compiling)
    return max(summary["wall_ns"] - summary["paused_ns"] - compile_ns, 0)


def _curve(key: tuple[str, str, str], threads: list[int], times: list[int | None]) -> Curve:
    base = times[0]
    speedups = [base / time if base and time else None for time in times]
    fit = _fit(threads, times)
    return Curve(
        name=key[0],
        kind=key[1],
        space=key[2],
        elapsed_ns=times,
        speedup=speedups,
        efficiency=[s and s * threads[0] / n for s, n in zip(speedups, threads, strict=True)],
        serial_share=fit[0] / sum(fit) if fit and sum(fit) else None,
    )


def _fit(threads: list[int], times: list[int | None]) -> tuple[float, float] | None:
    """Return the serial and parallel times of Amdahl's law, time = serial + parallel / threads."""
    points = [(1 / n, time) for n, time in zip(threads, times, strict=True) if time is not None]
    if len(points) < 2:
        return None
    inverses, known = zip(*points, strict=True)
    parallel, serial = statistics.linear_regression(inverses, known)
    return (statistics.fmean(known), 0.0) if parallel <= 0 else (max(serial, 0.0), parallel)


def _limits(threads: list[int], parts: list[Curve]) -> list[Limit]:
    fits = ((part, _fit(threads, part["elapsed_ns"])) for part in parts)
    limits = [
        Limit(name=part["name"], kind=part["kind"], serial_ns=round(fit[0]))
        for part, fit in fits
        if fit and round(fit[0])
    ]
    return sorted(limits, key=lambda limit: (-limit["serial_ns"], limit["name"]))
