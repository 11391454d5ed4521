"""Findings about copies between host and device. docs/guides/gpu.md lists the thresholds."""

from collections.abc import Iterator
from typing import Any

from kprof.analysis.schema import KERNEL_KINDS, Finding, Row, finding
from kprof.common.units import duration, plural, size

_REPEATS = 10
_NEGLIGIBLE = 0.05


def implicit_copies(rows: list[Row]) -> Iterator[Finding]:
    by_kernel: dict[str, list[Row]] = {}
    for row in rows:
        if row["kind"] == "copy" and row["implicit"] and row["calls"]:
            by_kernel.setdefault(row["name"].rpartition(": ")[0] or row["name"], []).append(row)
    for kernel, copies in sorted(by_kernel.items(), key=lambda item: -_bytes(item[1])):
        cost, data = _cost(copies)
        message = (
            f'"{kernel}" was given host arrays, so numba made '
            f"{plural(data['calls'], 'copy', 'copies')} {cost}. Move each array once with "
            "cuda.to_device, and pass the result. Or wrap one that is only read in cuda.In, and "
            "one that is only written in cuda.Out."
        )
        yield finding("implicit-copy", "warning", kernel, message, **data)


def repeated_copies(rows: list[Row]) -> Iterator[Finding]:
    kernel_ns = sum(row["device_ns"] or 0 for row in rows if row["kind"] in KERNEL_KINDS)
    copies = (row for row in rows if row["kind"] == "copy" and not row["implicit"])
    for row in sorted(copies, key=lambda row: -(row["bytes"] or 0)):
        processes = max(sum(map(bool, row["per_process_ns"])), 1)
        if row["calls"] < _REPEATS * processes or row["src_space"] == row["dst_space"]:
            continue
        cost, data = _cost([row])
        if data["device_ns"] is not None and data["device_ns"] < _NEGLIGIBLE * kernel_ns:
            continue
        message = (
            f'"{row["name"]}" made {row["calls"]:,} copies from {row["src_space"]} to '
            f"{row['dst_space']} {cost}. If the data stays the same, copy it once, before the "
            "loop. If not, keep it on the device between steps, or move it in fewer, larger "
            "copies from pinned memory, on a stream of their own."
        )
        yield finding("repeated-copy", "info", row["name"], message, **data)


def _bytes(copies: list[Row]) -> int:
    return sum(row["bytes"] or 0 for row in copies)


def _cost(copies: list[Row]) -> tuple[str, dict[str, Any]]:
    """The host's time for a copy includes its wait for earlier kernels, so prefer the device's."""
    whole = all(row["device_calls"] == row["calls"] for row in copies)
    device_ns = sum(row["device_ns"] or 0 for row in copies) if whole else None
    total_ns, moved = sum(row["total_ns"] for row in copies), _bytes(copies)
    time = f"{duration(device_ns)} on the device" if whole else f"{duration(total_ns)} on the host"
    calls = sum(row["calls"] for row in copies)
    data = {"calls": calls, "bytes": moved, "total_ns": total_ns, "device_ns": device_ns}
    return f"({size(moved)} in all, taking {time})", data
