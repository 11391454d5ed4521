"""Findings about speed. docs/reference/summary.md lists the thresholds."""

from collections.abc import Callable, Iterator, Mapping

from kprof.analysis.findings import compilation, loops, short_spans
from kprof.analysis.findings.savings import largest_of_each, row_finding
from kprof.analysis.findings.slowdown import getting_slower
from kprof.analysis.findings.transfers import implicit_copies, repeated_copies
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import KERNEL_KINDS, Finding, Node, Row, SummaryData
from kprof.common.units import duration
from kprof.tracefile.layout import OVERFLOW_NAME


def advise(
    summary: SummaryData,
    origins: Mapping[RowKey, int],
    source_of: Callable[[str], str] = lambda path: "",
) -> list[Finding]:
    """Return the findings about speed, at most a few of each code: those that save the most.

    `origins` is from `SpanAggregator.origins`. `source_of` gives a file's saved text, if any.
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
        compilation.compile_heavy(summary, source_of),
        compilation.recompiled(summary, rows),
        compilation.unused_compile(summary),
        short_spans.tiny_kernels(summary, rows, origins),
        getting_slower(summary, rows),
    ]
    return largest_of_each(checks)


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
