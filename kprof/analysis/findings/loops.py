"""Findings about parallel loops: uneven work, and launches that cost more than the work."""

import re
from collections.abc import Iterator

from kprof.analysis.findings.savings import row_finding, row_wall_ns, working_ns
from kprof.analysis.schema import Finding, Row, SummaryData, loop_work_ns
from kprof.analysis.sparse import nonzero
from kprof.common.compilations import Kind
from kprof.common.units import duration, percent, plural

_MS = 10**6

_MIN_IDLE_NS = 10 * _MS
_MIN_IMBALANCE_SHARE = 0.2  # of the slowest worker's time
_MIN_IMBALANCE_SHARE_OF_LOOP = 0.05  # of the elapsed time
_MIN_LAUNCHES = 10  # the first launch also starts the pool's threads
_MIN_LAUNCH_NS = _MS
_MIN_LAUNCH_SHARE = 1 / 3  # of the elapsed time
_MIN_LAUNCH_SHARE_OF_PROGRAM = 0.05  # see `working_ns`
_SLOW_LAUNCH_NS = 200_000  # with free cores, a launch takes far less


def imbalance(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each loop whose workers had unequal work, apart from any preemption."""
    for row in rows:
        idle_ns, imbalance_ns = row["idle_ns"] or 0, row["imbalance_ns"] or 0
        if idle_ns < _MIN_IDLE_NS or imbalance_ns < _MIN_IMBALANCE_SHARE_OF_LOOP * row["total_ns"]:
            continue
        share = imbalance_ns / max(imbalance_ns + loop_work_ns(row), 1)
        if share < _MIN_IMBALANCE_SHARE:
            continue
        slowest_ns = max(row["total_ns"] - (row["launch_ns"] or 0), 1)
        team_size = (idle_ns + sum(row["per_thread_ns"])) / slowest_ns
        advice = (
            "Each worker gets one contiguous range of iterations. Reorder the iterations, to mix "
            "cheap and costly ones"
        )
        if _is_prange(row):
            advice += ", or call the function under `with numba.parallel_chunksize(64):`"
        elif _is_pattern(summary, row):
            advice = (
                'Launch it with schedule="dynamic", so that each worker takes more iterations when '
                "it is free. If it has that already, pass a smaller chunk, down to chunk=1"
            )
        message = (
            f'In "{row["name"]}", workers lost {duration(imbalance_ns * team_size)} '
            f"({percent(share)} of their time) waiting for the slowest worker. {advice}. If all "
            "iterations cost the same, there were too few of them to divide evenly."
        )
        saving_ns = row_wall_ns(summary, row, imbalance_ns)
        result = row_finding("imbalance", "warning", row, message, saving_ns)
        result["data"] = {"idle_ns": idle_ns, "saving_ns": saving_ns}
        yield result


def launch_heavy(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each loop that spent much of its time starting and joining workers."""
    program_ns = working_ns(summary)
    for row in rows:
        launch_ns, calls = row["launch_ns"] or 0, row["calls"]
        if calls < _MIN_LAUNCHES or launch_ns <= _MIN_LAUNCH_SHARE * row["total_ns"]:
            continue
        saving_ns = row_wall_ns(summary, row, launch_ns)
        if saving_ns < max(_MIN_LAUNCH_NS, _MIN_LAUNCH_SHARE_OF_PROGRAM * program_ns):
            continue
        serial_ns = sum(row["per_thread_ns"])
        advice = "Give each launch more work"
        if serial_ns < row["total_ns"]:
            how = "remove parallel=True" if _is_prange(row) else "pass space=kprof.Serial()"
            advice += f", or {how}: one thread would do the work in about {duration(serial_ns)}"
        cause = _describe_cause(summary, row, launch_ns / calls)
        message = (
            f'"{row["name"]}" spent {duration(launch_ns)} of its {duration(row["total_ns"])} '
            f"launching and joining its workers, {duration(launch_ns / calls)} for each of "
            f"{calls:,} launches.{cause} {advice}."
        )
        data = {"launch_ns": launch_ns, "calls": calls, "serial_ns": serial_ns}
        yield row_finding("launch-heavy", "warning", row, message, saving_ns, **data)


def _describe_cause(summary: SummaryData, row: Row, each_ns: float) -> str:
    """If a loop's workers lacked cores, return a sentence that says so, after a space."""
    indexes = nonzero(row["per_process_ns"])
    workers = row["threads"] // max(len(indexes), 1)
    masks = [summary["meta"]["processes"][index]["cores"] for index in indexes]
    if (cores := min(filter(None, masks), default=workers)) < workers:
        return (
            f" Its {workers:,} workers were allowed only {plural(cores, 'core')}, so set "
            f"NUMBA_NUM_THREADS={cores}."
        )
    if workers > 1 and each_ns > _SLOW_LAUNCH_NS:
        return " A launch is that slow when a worker has to wait for a core."
    return ""


def _is_pattern(summary: SummaryData, row: Row) -> bool:
    """Whether a loop is from `kprof.parallel_for` or its kin. It then has its body's place."""
    return any(
        (entry["kind"], entry["file"], entry["line"]) == (Kind.PATTERN, row["file"], row["line"])
        for entry in summary["compilations"]
    )


def _is_prange(row: Row) -> bool:
    """Whether a loop is from `@njit(parallel=True)`. Others are named after their kernel alone."""
    return bool(re.search(r": loop (at line )?\d+$", row["name"]))
