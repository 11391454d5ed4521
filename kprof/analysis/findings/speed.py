"""Findings about speed. docs/reference/summary.md lists the thresholds."""

from collections import Counter
from collections.abc import Iterator

from kprof.analysis.findings import loops
from kprof.analysis.findings.savings import processes_wall_ns, row_finding, row_wall_ns
from kprof.analysis.findings.transfers import implicit_copies, repeated_copies
from kprof.analysis.schema import KERNEL_KINDS, Finding, Node, Row, SummaryData
from kprof.analysis.sparse import nonzero
from kprof.common.units import duration
from kprof.tracefile.layout import OVERFLOW_NAME

_MS = 10**6
_MAX_FINDINGS_PER_CODE = 3

_MIN_OVERHEAD_NS = _MS
_MIN_OVERHEAD_SHARE = 0.05  # of the time in spans
_MIN_SHARE_TO_BLAME = 0.05  # of the overhead, for a finding to name one row as its source
_MIN_COMPILE_NS = 100 * _MS
_MIN_COMPILE_SHARE = 0.25  # of the wall time
_MIN_COMPILATIONS = 3  # of one function, in each process
_MIN_TINY_CALLS = 1000
_TINY_KERNEL_NS = 5000  # a tiny kernel's median time is below this


def advise(summary: SummaryData) -> list[Finding]:
    """Return the findings about speed, at most a few of each code: those that save the most."""
    # The overflow row adds up many unrelated names, so advice about it would be wrong.
    rows = [row for row in summary["rows"] if row["name"] != OVERFLOW_NAME]
    checks = [
        _high_overhead(summary),
        loops.imbalance(summary, rows),
        loops.launch_heavy(summary, rows),
        _launch_only(summary),
        implicit_copies(summary, rows),
        repeated_copies(summary, rows),
        _compile_heavy(summary),
        _recompiled(summary, rows),
        _tiny_kernels(summary, rows),
    ]
    ranked = (sorted(check, key=lambda item: -(item["saving_ns"] or 0)) for check in checks)
    return [result for results in ranked for result in results[:_MAX_FINDINGS_PER_CODE]]


def _high_overhead(summary: SummaryData) -> Iterator[Finding]:
    """Yield a finding if kprof's own overhead distorts the times of spans."""
    overhead_ns = summary["overhead_ns"] or 0
    # Compare with the time in spans. Against the wall time, start-up would hide the distortion.
    rows = (row for row in summary["rows"] if row["kind"] not in ("compile", "loop", "section"))
    timed_ns = sum(row["self_ns"] for row in rows) + summary["section_only_ns"]
    if not summary["rows"] or overhead_ns < max(_MIN_OVERHEAD_NS, _MIN_OVERHEAD_SHARE * timed_ns):
        return
    worst = max(summary["rows"], key=lambda row: row["overhead_ns"] or 0)
    is_spread = (worst["overhead_ns"] or 0) < _MIN_SHARE_TO_BLAME * overhead_ns
    if is_spread or worst["name"] == OVERFLOW_NAME:
        source = "No single name caused much of it. Annotate the loops around short spans instead"
    else:
        source = (
            f'The largest part came from the {worst["calls"]:,} calls of "{worst["name"]}". '
            "Annotate the loop around those calls instead"
        )
    message = (
        f"Recording spans added about {duration(overhead_ns)}, compared with "
        f"{duration(timed_ns)} in all spans, so short spans look longer than they are. {source}, "
        "or use kprof.pause()."
    )
    saving_ns = row_wall_ns(summary, worst, overhead_ns)
    yield row_finding(
        "high-overhead", "warning", worst, message, saving_ns, overhead_ns=overhead_ns
    )


def _compile_heavy(summary: SummaryData) -> Iterator[Finding]:
    """Yield a finding if compilation took a large share of the run. Cache loads do not count."""
    rows = [row for row in summary["rows"] if row["kind"] == "compile"]
    rows = [row for row in rows if row["cached"] != row["calls"] or row["unfinished"]]
    compile_ns = sum(row["self_ns"] for row in rows)
    by_process: Counter[int] = Counter()
    for row in rows:
        by_process.update(nonzero(row["per_process_ns"]))
    saving_ns = processes_wall_ns(summary, by_process, compile_ns)
    if compile_ns < _MIN_COMPILE_NS or saving_ns < _MIN_COMPILE_SHARE * summary["wall_ns"]:
        return
    message = (
        f'Compiling took {duration(compile_ns)}, and "{rows[0]["name"]}" took the longest. With '
        "cache=True on an @njit function, only the first run compiles it. Where you cannot set "
        "that, as in a library or for kprof.parallel_for, profile a longer run."
    )
    yield row_finding("compile-heavy", "info", rows[0], message, saving_ns, compile_ns=compile_ns)


def _recompiled(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each function that was compiled several times in each process."""
    for row in rows:
        times = row["calls"] - (row["cached"] or 0)
        processes = max(len(nonzero(row["per_process_ns"])), 1)
        if row["kind"] == "compile" and times >= _MIN_COMPILATIONS * processes:
            message = (
                f'"{row["name"]}" was compiled {times:,} times, in {duration(row["total_ns"])}. '
                "numba compiles again for each new combination of dtype, dimensions and layout. It "
                "also does so when a function is defined again, or when a loop body given to kprof "
                "captures a different function or string. Convert the arguments to the same types "
                "before the call. An @njit function's .signatures lists the types that it was "
                "compiled for."
            )
            # Each process would still compile it once.
            saving_ns = row_wall_ns(summary, row, row["total_ns"] * (1 - processes / times))
            yield row_finding("recompiled", "info", row, message, saving_ns, count=times)


def _tiny_kernels(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each kernel that is called often and does very little each time."""
    for row in rows:
        if row["launch_only"]:
            continue
        median_ns = row["p50_ns"] or 0
        if row["device_ns"] is not None:  # then the host's time covers only the launch
            median_ns = max(median_ns, row["device_ns"] // max(row["device_calls"] or 0, 1))
        is_tiny = row["calls"] >= _MIN_TINY_CALLS and median_ns < _TINY_KERNEL_NS
        if is_tiny and row["kind"] in KERNEL_KINDS:
            message = (
                f'"{row["name"]}" ran {row["calls"]:,} times in {duration(row["total_ns"])}, and '
                f"half of the calls took {duration(median_ns)} or less. Calling and timing so "
                "short a kernel costs about as much as its work. Give each call more work, or make "
                "the loop around it one kernel."
            )
            saving_ns = row_wall_ns(summary, row, row["total_ns"])
            yield row_finding(
                "tiny-kernels",
                "info",
                row,
                message,
                saving_ns,
                calls=row["calls"],
                p50_ns=median_ns,
            )


def _launch_only(summary: SummaryData) -> Iterator[Finding]:
    """Yield a finding for each host kernel that launches GPU work and does not wait for it."""
    kernels = {
        (row["name"], row["kind"], row["space"]): row
        for row in summary["rows"]
        if row["kind"] in KERNEL_KINDS
    }

    def kernel_of(node: Node) -> Row | None:
        return kernels.get((node["name"], node["kind"], node["space"]))

    nodes = list(summary["tree"])
    for node in nodes:  # breadth first: the list grows as the loop runs
        children = node["children"]
        nodes += children
        row = kernel_of(node)
        if row is None or row["space"] == "Cuda" or row["device_ns"] is not None:
            continue
        launched = [kernel for kernel in map(kernel_of, children) if kernel and kernel["device_ns"]]
        if launched and not any(child["kind"] in ("fence", "copy") for child in children):
            del kernels[row["name"], row["kind"], row["space"]]  # report each row only once
            message = (
                f'"{row["name"]}" launches "{launched[0]["name"]}" and does not wait for it. So '
                f"its time of {duration(row['total_ns'])}, and any rate computed from that, leave "
                "out the device's work. Put @kprof.kernel above @cuda.jit instead, or use "
                "`kprof run --fence`."
            )
            yield row_finding(
                "launch-only", "warning", row, message, None, launches=launched[0]["name"]
            )
