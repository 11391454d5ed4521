"""Findings about speed. docs/reference/summary.md lists the thresholds."""

from collections import Counter
from collections.abc import Iterator, Mapping

from kprof.analysis.findings import loops, short_spans
from kprof.analysis.findings.savings import processes_wall_ns, row_finding, row_wall_ns
from kprof.analysis.findings.transfers import implicit_copies, repeated_copies
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import KERNEL_KINDS, Finding, Node, Row, SummaryData
from kprof.analysis.sparse import nonzero
from kprof.common.units import duration
from kprof.tracefile.layout import OVERFLOW_NAME

_MS = 10**6
_MAX_FINDINGS_PER_CODE = 3

_MIN_COMPILE_NS = 100 * _MS
_MIN_COMPILE_SHARE = 0.25  # of the wall time
_MIN_COMPILATIONS = 3  # of one function, in each process


def advise(summary: SummaryData, origins: Mapping[RowKey, int]) -> list[Finding]:
    """Return the findings about speed, at most a few of each code: those that save the most.

    `origins` is from `SpanAggregator.origins`.
    """
    # The overflow row adds up many unrelated names, so advice about it would be wrong.
    rows = [row for row in summary["rows"] if row["name"] != OVERFLOW_NAME]
    checks = [
        short_spans.high_overhead(summary, origins),
        loops.imbalance(summary, rows),
        loops.launch_heavy(summary, rows),
        _launch_only(summary),
        implicit_copies(summary, rows),
        repeated_copies(summary, rows),
        _compile_heavy(summary),
        _recompiled(summary, rows),
        short_spans.tiny_kernels(summary, rows, origins),
    ]
    ranked = (sorted(check, key=lambda item: -(item["saving_ns"] or 0)) for check in checks)
    return [result for results in ranked for result in results[:_MAX_FINDINGS_PER_CODE]]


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
