"""Findings about spans that are too short: `high-overhead` and `tiny-kernels`.

The remedy depends on what made the span. docs/reference/summary.md lists the thresholds.
"""

import enum
from collections.abc import Iterator, Mapping

from kprof.analysis.findings.savings import MIN_SAVING_NS, row_finding, row_wall_ns, working_ns
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import KERNEL_KINDS, Finding, Row, SummaryData
from kprof.common.units import duration
from kprof.tracefile import layout as fmt

_MIN_OVERHEAD_NS = 10**6
_MIN_OVERHEAD_SHARE = 0.05  # of the time in spans
_MIN_SHARE_TO_BLAME = 0.05  # of the overhead, for a finding to name one row as its source
_MIN_TINY_CALLS = 1000
_MIN_TINY_SHARE = 0.02  # of the wall time without compilation and imports
_TINY_KERNEL_NS = 5000  # a tiny kernel's median time is below this
_NUMBA_CALL_NS = 500  # what a call from Python costs, with a few arrays as arguments
# The most that a call costs its compiled caller, once it is no longer inlined and vectorised.
_MAX_LOST_INLINING_NS = 200


class _Maker(enum.Enum):
    """What made a row's spans."""

    ANNOTATION = enum.auto()  # in Python, or one of kprof's patterns
    NUMBA = enum.auto()  # a call from Python into compiled code, which kprof found by itself
    COMPILED_ANNOTATION = enum.auto()
    PARALLEL_LOOP = enum.auto()
    CUDA = enum.auto()
    KOKKOS = enum.auto()
    NVTX = enum.auto()


_OVERHEAD_ADVICE = {
    _Maker.ANNOTATION: "Annotate the loop around those calls instead, or use kprof.pause().",
    _Maker.NUMBA: (
        "kprof times every call from Python into numba code. Put the loop around those calls "
        "under @njit too, which also saves numba's own cost for each call."
    ),
    _Maker.COMPILED_ANNOTATION: (
        "That annotation is in compiled code, where it also stops inlining and vectorisation, so "
        "its true cost can be several times this. Remove it: the hottest lines need no annotation."
    ),
    _Maker.PARALLEL_LOOP: "kprof times every parallel loop. Give each launch more work.",
    _Maker.CUDA: "kprof times every launch on the GPU. Give each launch more work.",
    _Maker.KOKKOS: (
        "Kokkos reports each of them to kprof. Merge small kernels, and keep "
        "Kokkos::Profiling::pushRegion out of inner loops."
    ),
    _Maker.NVTX: "Those are NVTX ranges. Keep them out of inner loops, or use --exclude.",
}
_TINY_ADVICE = {
    _Maker.ANNOTATION: (
        "Calling and timing so short a kernel costs about as much as its work. Give each call more "
        "elements, or make the loop around it one kernel."
    ),
    _Maker.NUMBA: (
        "Each call from Python has to check and convert its arguments, which costs about as much "
        "as this work. Move the loop that calls it into an @njit function, or pass it whole arrays."
    ),
    _Maker.COMPILED_ANNOTATION: (
        "It is annotated inside compiled code, so its caller can neither inline it nor vectorise "
        "the loop around it. That can cost several times the overhead of recording, even when "
        "nothing records. Remove the annotation, or move it to the caller. To measure its whole "
        "cost, compare with a run under KPROF_JIT=0."
    ),
    _Maker.CUDA: (
        "A launch costs more than this work. Merge neighbouring kernels, move the loop into the "
        "kernel, or give each launch more elements."
    ),
    _Maker.KOKKOS: (
        "A launch costs about as much as this work. Merge neighbouring kernels, or make the loop "
        "around it part of its range, with an MDRangePolicy or a TeamPolicy."
    ),
}


def high_overhead(summary: SummaryData, origins: Mapping[RowKey, int]) -> Iterator[Finding]:
    """Yield a finding if kprof's own overhead distorts the times of spans.

    `origins` has BEGIN_HOOK or BEGIN_NATIVE for the rows whose spans have that origin.
    """
    overhead_ns = summary["overhead_ns"] or 0
    # Compare with the time in spans. Against the wall time, start-up would hide the distortion.
    rows = (row for row in summary["rows"] if row["kind"] not in ("compile", "loop", "section"))
    timed_ns = sum(row["self_ns"] for row in rows) + summary["section_only_ns"]
    if not summary["rows"] or overhead_ns < max(_MIN_OVERHEAD_NS, _MIN_OVERHEAD_SHARE * timed_ns):
        return
    worst = max(summary["rows"], key=lambda row: row["overhead_ns"] or 0)
    is_spread = (worst["overhead_ns"] or 0) < _MIN_SHARE_TO_BLAME * overhead_ns
    if is_spread or worst["name"] == fmt.OVERFLOW_NAME:
        source = (
            "No single name caused much of it. Use fewer and longer spans, or leave the short ones "
            "out with `kprof run --exclude GLOB`."
        )
    else:
        source = (
            f'The largest part came from the {worst["calls"]:,} calls of "{worst["name"]}". '
            + _OVERHEAD_ADVICE[_maker(worst, origins)]
        )
    message = (
        f"Recording spans added about {duration(overhead_ns)}, compared with "
        f"{duration(timed_ns)} in all spans, so short spans look longer than they are. {source}"
    )
    severity = "warning"
    saving_ns: int | None = row_wall_ns(summary, worst, overhead_ns)
    if _maker(worst, origins) is _Maker.NUMBA and overhead_ns < MIN_SAVING_NS:
        severity, saving_ns = "info", None  # the program has no annotation that is worth removing
    yield row_finding("high-overhead", severity, worst, message, saving_ns, overhead_ns=overhead_ns)


def tiny_kernels(
    summary: SummaryData, rows: list[Row], origins: Mapping[RowKey, int]
) -> Iterator[Finding]:
    """Yield a finding for each kernel that is called often and does very little each time."""
    min_saving_ns = _MIN_TINY_SHARE * working_ns(summary)
    for row in rows:
        median_ns = row["p50_ns"] or 0
        if row["device_ns"] is not None:  # then the host's time covers only the launch
            median_ns = max(median_ns, row["device_ns"] // max(row["device_calls"] or 0, 1))
        is_tiny = row["calls"] >= _MIN_TINY_CALLS and median_ns < _TINY_KERNEL_NS
        if not is_tiny or row["launch_only"] or row["kind"] not in KERNEL_KINDS:
            continue
        maker, cost_ns = _maker(row, origins), row["total_ns"]
        if maker is _Maker.COMPILED_ANNOTATION:
            cost_ns += min(_self_ns_of_callers(summary, row), row["calls"] * _MAX_LOST_INLINING_NS)
        elif maker is _Maker.NUMBA:  # its work remains, and only the cost of the calls is saved
            cost_ns = min(cost_ns, row["calls"] * min(median_ns, _NUMBA_CALL_NS))
        saving_ns = row_wall_ns(summary, row, cost_ns)
        if saving_ns < min_saving_ns or (maker is _Maker.NUMBA and saving_ns < MIN_SAVING_NS):
            continue
        message = (
            f'"{row["name"]}" ran {row["calls"]:,} times in {duration(row["total_ns"])}, and half '
            f"of the calls took {duration(median_ns)} or less. {_TINY_ADVICE[maker]}"
        )
        data = {"calls": row["calls"], "p50_ns": median_ns}
        yield row_finding("tiny-kernels", "info", row, message, saving_ns, **data)


def _maker(row: Row, origins: Mapping[RowKey, int]) -> _Maker:
    origin = origins.get(RowKey(row["name"], row["kind"], row["space"]))
    if row["kind"] == "loop":
        return _Maker.PARALLEL_LOOP
    if row["file"] == fmt.NVTX_FILE:
        return _Maker.NVTX
    if origin == fmt.BEGIN_NATIVE:  # Kokkos's spans have no source file
        return _Maker.COMPILED_ANNOTATION if row["file"] else _Maker.KOKKOS
    if row["device_ns"] is not None:
        return _Maker.CUDA
    return _Maker.NUMBA if origin == fmt.BEGIN_HOOK else _Maker.ANNOTATION


def _self_ns_of_callers(summary: SummaryData, row: Row) -> int:
    """Return the self time of the nodes that have `row` as a child."""
    nodes = list(summary["tree"])
    for node in nodes:  # the list grows as the loop runs
        nodes += node["children"]
    key = row["name"], row["kind"]
    return sum(
        node["self_ns"]
        for node in nodes
        if any((child["name"], child["kind"]) == key for child in node["children"])
    )
