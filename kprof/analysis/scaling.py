"""Comparing runs of one program on different numbers of threads."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypedDict

from kprof.analysis.schema import Row, SummaryData

SCHEMA = 1

_MIN_SLOWDOWN = 1.2  # a smaller ratio between two times is taken as noise
_MIN_SLOWDOWN_SHARE = 0.05  # of the program's time; a row that adds less is not listed

_Key = tuple[str, str, str]  # a row's name, kind and space
_TimesByThreads = dict[int, list[int]]  # for each thread count, one time in ns from each run


class Curve(TypedDict):
    """How the time of one row changes with the number of threads.

    Each list has an entry for each thread count, which is null where the row did not occur.
    Speed-up and efficiency are relative to the smallest thread count.
    """

    name: str
    kind: str
    space: str
    elapsed_ns: list[int | None]
    speedup: list[float | None]
    efficiency: list[float | None]
    serial_share: float | None  # the serial fraction in Amdahl's law, from 0 to 1
    slower_on: list[int]  # the thread counts that took clearly longer than a smaller count


class Limit(TypedDict):
    """A row whose self time has a serial part, which more threads would not shorten."""

    name: str
    kind: str
    serial_ns: int


class Slowdown(TypedDict):
    """A row whose self time is longer on `threads` threads than on `fewer_threads`."""

    name: str
    kind: str
    threads: int
    elapsed_ns: int
    fewer_threads: int
    fewer_threads_ns: int


class Scaling(TypedDict):
    """The result of `kprof scale`, as its JSON output has it."""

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
    slowdowns: list[Slowdown]  # the largest loss first


def compare(runs: Mapping[int, Sequence[SummaryData]]) -> Scaling:
    """Compare runs, given as the summaries for each thread count.

    The times in the result are medians over those runs, and exclude compilation.
    """
    threads = sorted(runs)
    summaries = [summary for count in threads for summary in runs[count]]

    def curve(key: _Key, times: _TimesByThreads) -> Curve:
        medians = [round(statistics.median(times[n])) if times.get(n) else None for n in threads]
        return _curve(key, threads, medians)

    elapsed_times: dict[_Key, _TimesByThreads] = {}
    self_times: dict[_Key, _TimesByThreads] = {}
    for count in threads:
        for row in (row for summary in runs[count] for row in summary["rows"]):
            if row["kind"] != "compile":
                key = (row["name"], row["kind"], row["space"])
                elapsed_ns = _elapsed_ns(row)
                self_ns = elapsed_ns * row["self_ns"] // max(row["total_ns"], 1)
                elapsed_times.setdefault(key, {}).setdefault(count, []).append(elapsed_ns)
                self_times.setdefault(key, {}).setdefault(count, []).append(self_ns)

    whole = {n: [_running_ns(summary) for summary in runs[n]] for n in threads}
    # While workers compile, the main process's time is untracked. The cap excludes that time too.
    untracked = {
        n: [min(run["untracked_ns"], _running_ns(run)) for run in runs[n]] for n in threads
    }
    tracked = {n: [a - b for a, b in zip(whole[n], untracked[n], strict=True)] for n in threads}
    rows = [curve(key, times) for key, times in elapsed_times.items()]
    rows.sort(key=lambda row: (-(row["elapsed_ns"][0] or 0), row["name"]))
    untracked_curve = curve(("(untracked)", "", ""), untracked)
    # Self times add up to the whole, except those of loops and sections, which overlap other rows.
    self_curves = [
        curve((name, kind, space), times)
        for (name, kind, space), times in self_times.items()
        if kind not in ("loop", "section")
    ]
    whole_curve = curve(("(whole program)", "", ""), whole)
    return Scaling(
        schema=SCHEMA,
        complete=all(summary["complete"] for summary in summaries),
        command=summaries[0]["meta"]["command"],
        threads=threads,
        repeats=len(runs[threads[0]]),
        whole=whole_curve,
        tracked=curve(("(in spans)", "", ""), tracked),
        untracked=untracked_curve,
        rows=rows,
        limits=_limits(threads, [untracked_curve, *self_curves]),
        slowdowns=_slowdowns(threads, whole_curve, [untracked_curve, *self_curves]),
    )


def _elapsed_ns(row: Row) -> int:
    """Return a row's elapsed time. If several threads ran it, that is the busiest one's time."""
    return row["total_ns"] if row["kind"] == "loop" else max(row["per_thread_ns"], default=0)


def _running_ns(summary: SummaryData) -> int:
    """Return the wall time, less pauses and the time that the busiest thread spent compiling."""
    nodes = [node for node in summary["tree"] if node["kind"] == "compile"]
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    busiest_share = {row["name"]: _elapsed_ns(row) / max(row["total_ns"], 1) for row in rows}
    compile_ns = sum(round(node["total_ns"] * busiest_share[node["name"]]) for node in nodes)
    return max(summary["wall_ns"] - summary["paused_ns"] - compile_ns, 0)


def _curve(key: _Key, threads: list[int], times: list[int | None]) -> Curve:
    """Return the curve of a row that took `times[i]` nanoseconds on `threads[i]` threads."""
    name, kind, space = key
    baseline_ns = times[0]
    speedups = [baseline_ns / time if baseline_ns and time else None for time in times]
    efficiencies = [
        None if speedup is None else speedup * threads[0] / count
        for speedup, count in zip(speedups, threads, strict=True)
    ]
    serial_ns, parallel_ns = _fit_amdahl(threads, times) or (0.0, 0.0)
    total_ns = serial_ns + parallel_ns
    return Curve(
        name=name,
        kind=kind,
        space=space,
        elapsed_ns=times,
        speedup=speedups,
        efficiency=efficiencies,
        serial_share=serial_ns / total_ns if total_ns else None,
        slower_on=_slower_counts(threads, times),
    )


def _known_times(threads: list[int], times: list[int | None]) -> dict[int, int]:
    return {count: time for count, time in zip(threads, times, strict=True) if time is not None}


def _slower_counts(threads: list[int], times: list[int | None]) -> list[int]:
    """Return the thread counts whose time is clearly above that of a smaller count."""
    known = _known_times(threads, times)
    return [
        count
        for count, time in known.items()
        if any(time > _MIN_SLOWDOWN * known[fewer] > 0 for fewer in known if fewer < count)
    ]


def _fit_amdahl(threads: list[int], times: list[int | None]) -> tuple[float, float] | None:
    """Fit time = serial + parallel / threads by least squares, and return (serial, parallel).

    Returns None if fewer than two times are known. Amdahl's law cannot explain a slowdown, so those
    counts are left out. A time that does not fall is all serial. The serial part is never more than
    the time on the fewest threads.
    """
    known = _known_times(threads, times)
    if len(known) < 2:
        return None
    for count in _slower_counts(threads, times):
        del known[count]
    fitted = list(known.values())
    parallel = serial = 0.0
    if len(fitted) > 1:
        parallel, serial = statistics.linear_regression([1 / count for count in known], fitted)
    if parallel <= 0:
        return min(statistics.fmean(fitted), fitted[0]), 0.0
    return min(max(serial, 0.0), fitted[0]), parallel


def _limits(threads: list[int], curves: list[Curve]) -> list[Limit]:
    """Return the curves that have a serial part, with the longest such part first."""
    fits = ((curve, _fit_amdahl(threads, curve["elapsed_ns"])) for curve in curves)
    limits = [
        Limit(name=curve["name"], kind=curve["kind"], serial_ns=round(fit[0]))
        for curve, fit in fits
        if fit and round(fit[0])
    ]
    return sorted(limits, key=lambda limit: (-limit["serial_ns"], limit["name"]))


def worst_slowdown(threads: list[int], curve: Curve) -> Slowdown | None:
    """Compare the longest of a curve's `slower_on` counts with the fastest smaller count."""
    if not curve["slower_on"]:
        return None
    known = _known_times(threads, curve["elapsed_ns"])
    slowest = max(curve["slower_on"], key=known.__getitem__)
    fastest = min((n for n in known if n < slowest and known[n]), key=known.__getitem__)
    return Slowdown(
        name=curve["name"],
        kind=curve["kind"],
        threads=slowest,
        elapsed_ns=known[slowest],
        fewer_threads=fastest,
        fewer_threads_ns=known[fastest],
    )


def _slowdowns(threads: list[int], whole: Curve, curves: list[Curve]) -> list[Slowdown]:
    """Return the slowdowns that add a notable share of the program's time, the largest first."""
    whole_ns = _known_times(threads, whole["elapsed_ns"])

    def added_ns(slowdown: Slowdown) -> int:
        return slowdown["elapsed_ns"] - slowdown["fewer_threads_ns"]

    slowdowns = [
        slowdown
        for curve in curves
        if (slowdown := worst_slowdown(threads, curve))
        and added_ns(slowdown) >= _MIN_SLOWDOWN_SHARE * whole_ns[slowdown["threads"]]
    ]
    return sorted(slowdowns, key=lambda slowdown: (-added_ns(slowdown), slowdown["name"]))
