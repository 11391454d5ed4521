"""Findings about speed. docs/reference/summary.md lists the thresholds."""

from collections.abc import Iterator

from kprof.analysis.findings.transfers import implicit_copies, repeated_copies
from kprof.analysis.schema import KERNEL_KINDS, Finding, Node, Row, SummaryData, finding
from kprof.common.units import duration, percent
from kprof.tracefile.layout import OVERFLOW_NAME

MS = 10**6
_FOR_EACH_CODE = 3


def advise(summary: SummaryData) -> list[Finding]:
    rows = [row for row in summary["rows"] if row["name"] != OVERFLOW_NAME]  # no one thing
    checks = [
        _high_overhead(summary),
        _imbalance(sorted(rows, key=lambda row: -(row["idle_ns"] or 0))),
        _launch_only(summary),
        implicit_copies(rows),
        repeated_copies(rows),
        _compile_heavy(summary),
        _recompiled(rows),
        _tiny_kernels(sorted(rows, key=lambda row: -row["calls"])),
    ]
    return [found for check in checks for found in list(check)[:_FOR_EACH_CODE]]


def _high_overhead(summary: SummaryData) -> Iterator[Finding]:
    overhead_ns = summary["overhead_ns"] or 0
    # Against the time in spans: start-up and imports would hide what happens to the figures.
    timed_ns = sum(
        row["self_ns"] for row in summary["rows"] if row["kind"] not in ("compile", "loop")
    )
    if overhead_ns < MS or overhead_ns < 0.05 * timed_ns or not summary["rows"]:
        return
    worst = max(summary["rows"], key=lambda row: row["overhead_ns"] or 0)
    source = f'The largest part came from the {worst["calls"]:,} calls of "{worst["name"]}". '
    source += "Annotate the loop round it instead"
    if worst["name"] == OVERFLOW_NAME or (worst["overhead_ns"] or 0) < 0.05 * overhead_ns:
        source = "No one name is behind much of it. Annotate the loops round short spans instead"
    message = (
        f"kprof added about {duration(overhead_ns)}, against {duration(timed_ns)} in all spans, so "
        f"short spans look longer than they are. {source}, or use kprof.pause()."
    )
    yield finding("high-overhead", "warning", worst["name"], message, overhead_ns=overhead_ns)


def _imbalance(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        idle_ns, busy = row["idle_ns"] or 0, row["per_thread_ns"]
        share = idle_ns / max(idle_ns + sum(busy), 1)
        if idle_ns < 10 * MS or share < 0.2:
            continue
        # On busy cores most of a loop's time is a wait to be run, which even work would not save.
        saving_ns = min(round(row["total_ns"] * share), idle_ns // 2)
        message = (
            f'In "{row["name"]}", workers lost {duration(idle_ns)} ({percent(share)} of their '
            f"time) waiting for the slowest; even work could save about {duration(saving_ns)}. "
            "numba gives each worker one run of iterations, so mix cheap ones with costly ones. If "
            "they all cost the same, there were too few to share out, or the cores were busy."
        )
        yield finding(
            "imbalance", "warning", row["name"], message, idle_ns=idle_ns, saving_ns=saving_ns
        )


def _compile_heavy(summary: SummaryData) -> Iterator[Finding]:
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    rows = [row for row in rows if row["cached"] != row["calls"] or row["unfinished"]]
    compile_ns = sum(row["self_ns"] for row in rows)
    # Processes compile side by side, so compare one's share with the wall time.
    compilers = sum(map(any, zip(*(row["per_process_ns"] for row in rows), strict=True)))
    if compile_ns < 100 * MS or compile_ns < 0.25 * summary["wall_ns"] * compilers:
        return
    message = (
        f'Compiling took {duration(compile_ns)}, most of all for "{rows[0]["name"]}". With '
        "cache=True on an @njit function, only the first run pays for it. Where that cannot be "
        "set, as in a library or for kprof.parallel_for, time a longer run."
    )
    yield finding("compile-heavy", "info", rows[0]["name"], message, compile_ns=compile_ns)


def _recompiled(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        times = row["calls"] - (row["cached"] or 0)
        processes = max(sum(map(bool, row["per_process_ns"])), 1)
        if row["kind"] == "compile" and times >= 3 * processes:
            message = (
                f'"{row["name"]}" was compiled {times:,} times, in {duration(row["total_ns"])}. '
                "Each mix of dtype, dimensions and layout compiles anew, as does a function that "
                "is defined again, or a pattern's body that captures another function or string. "
                "Convert arguments before the call; an @njit function's .signatures lists them."
            )
            yield finding("recompiled", "info", row["name"], message, count=times)


def _tiny_kernels(rows: list[Row]) -> Iterator[Finding]:
    for row in rows:
        if row["launch_only"]:
            continue
        median_ns = row["p50_ns"] or 0
        if row["device_ns"] is not None:  # the host's time is only that of the launch
            median_ns = max(median_ns, row["device_ns"] // max(row["device_calls"] or 0, 1))
        if row["kind"] in KERNEL_KINDS and row["calls"] >= 1000 and median_ns < 5000:
            message = (
                f'"{row["name"]}" ran {row["calls"]:,} times in {duration(row["total_ns"])}, half '
                f"of them for {duration(median_ns)} or less. Calling and timing cost about as much "
                "as such work: give it more at once, or make the loop round it one kernel."
            )
            yield finding(
                "tiny-kernels", "info", row["name"], message, calls=row["calls"], p50_ns=median_ns
            )


def _launch_only(summary: SummaryData) -> Iterator[Finding]:
    kernels = {(r["name"], r["kind"], r["space"]): r for r in summary["rows"]}
    kernels = {key: row for key, row in kernels.items() if row["kind"] in KERNEL_KINDS}

    def row_of(node: Node) -> Row | None:
        return kernels.get((node["name"], node["kind"], node["space"]))

    nodes = list(summary["tree"])
    for node in nodes:
        nodes += node["children"]
        row, inside = row_of(node), node["children"]
        if row is None or row["space"] == "Cuda" or row["device_ns"] is not None:
            continue
        queued = [found for found in map(row_of, inside) if found and found["device_ns"]]
        if queued and not any(child["kind"] in ("fence", "copy") for child in inside):
            del kernels[row["name"], row["kind"], row["space"]]  # once is enough
            message = (
                f'"{row["name"]}" launches "{queued[0]["name"]}" and does not wait for it, so its '
                f"{duration(row['total_ns'])}, and any rate made from that, leave out the device's "
                "work. Put @kprof.kernel above @cuda.jit instead, or use `kprof run --fence`."
            )
            yield finding(
                "launch-only", "warning", row["name"], message, launches=queued[0]["name"]
            )
