"""Findings about copies between host and device. docs/guides/gpu.md lists the thresholds."""

from collections.abc import Iterator
from typing import Any

from kprof.analysis.findings.savings import row_finding, row_wall_ns
from kprof.analysis.schema import KERNEL_KINDS, Finding, Row, SummaryData
from kprof.analysis.sparse import nonzero
from kprof.common.units import duration, plural, size

_MIN_COPIES = 10  # in each process, for a copy to count as repeated
_MIN_SHARE = 0.05  # of the kernels' device time; copies that take less are not reported


def implicit_copies(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each CUDA kernel whose host arguments numba copied, largest first."""
    by_kernel: dict[str, list[Row]] = {}
    for row in rows:
        if row["kind"] == "copy" and row["implicit"] and row["calls"]:
            # An implicit copy is named like "KERNEL: x to device".
            kernel = row["name"].rpartition(": ")[0] or row["name"]
            by_kernel.setdefault(kernel, []).append(row)
    for kernel, copies in sorted(by_kernel.items(), key=lambda item: -_total_bytes(item[1])):
        cost, data = _describe_cost(copies)
        message = (
            f'"{kernel}" was given host arrays, so numba made '
            f"{plural(data['calls'], 'copy', 'copies')} {cost}. Copy each array once with "
            "cuda.to_device, and pass the device array. Or, if the kernel only reads an array, "
            "wrap it in cuda.In; if it only writes the array, wrap it in cuda.Out."
        )
        saving_ns = row_wall_ns(summary, copies[0], data["device_ns"] or data["total_ns"])
        result = row_finding("implicit-copy", "warning", copies[0], message, saving_ns, **data)
        result["name"] = kernel
        yield result


def repeated_copies(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each explicit copy between spaces that is made often, largest first."""
    kernel_ns = sum(row["device_ns"] or 0 for row in rows if row["kind"] in KERNEL_KINDS)
    copies = (row for row in rows if row["kind"] == "copy" and not row["implicit"])
    for row in sorted(copies, key=lambda row: -(row["bytes"] or 0)):
        processes = max(len(nonzero(row["per_process_ns"])), 1)
        if row["calls"] < _MIN_COPIES * processes or row["src_space"] == row["dst_space"]:
            continue
        cost, data = _describe_cost([row])
        if data["device_ns"] is not None and data["device_ns"] < _MIN_SHARE * kernel_ns:
            continue
        message = (
            f'"{row["name"]}" made {row["calls"]:,} copies from {row["src_space"]} to '
            f"{row['dst_space']} {cost}. If the data stays the same, copy it once, before the "
            "loop. If not, keep it on the device between steps, or move it in fewer, larger "
            "copies from pinned memory, on a separate stream."
        )
        # Each process would still copy the data once.
        avoidable_ns = (data["device_ns"] or data["total_ns"]) * (1 - processes / row["calls"])
        saving_ns = row_wall_ns(summary, row, avoidable_ns)
        yield row_finding("repeated-copy", "info", row, message, saving_ns, **data)


def _total_bytes(copies: list[Row]) -> int:
    return sum(row["bytes"] or 0 for row in copies)


def _describe_cost(copies: list[Row]) -> tuple[str, dict[str, Any]]:
    """Return the size and time of `copies`, as text for a message and as a finding's data.

    On the host, a copy's time includes waiting for earlier kernels. So use the device's time if it
    was measured for every call.
    """
    all_timed = all(row["device_calls"] == row["calls"] for row in copies)
    device_ns = sum(row["device_ns"] or 0 for row in copies) if all_timed else None
    total_ns = sum(row["total_ns"] for row in copies)
    moved = _total_bytes(copies)
    time = (
        f"{duration(device_ns)} on the device" if all_timed else f"{duration(total_ns)} on the host"
    )
    calls = sum(row["calls"] for row in copies)
    data = {"calls": calls, "bytes": moved, "total_ns": total_ns, "device_ns": device_ns}
    return f"({size(moved)} in all, taking {time})", data
