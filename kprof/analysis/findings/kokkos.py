"""What Kokkos has said of a run: its metadata, and whether it waited for its kernels."""

from collections.abc import Mapping, Sequence

from kprof.analysis.schema import KERNEL_KINDS, SummaryData, finding
from kprof.common.devices import HOST_SPACES
from kprof.common.units import plural
from kprof.tracefile import layout as fmt


def annotate(summary: SummaryData, notes: Sequence[Mapping[str, str]]) -> None:
    """Add to a summary what the notes of its processes, in their order, say."""
    meta = summary["meta"]
    for own in notes:
        for key, value in own.items():
            if key.startswith(fmt.METADATA_NOTE):  # the first process has the last word
                meta["metadata"].setdefault(key.removeprefix(fmt.METADATA_NOTE), value)
    if version := meta["metadata"].get("Kokkos Version"):
        meta["versions"]["kokkos"] = version
    fencing = [own.get(fmt.KOKKOS_FENCING) for own in notes]
    if not any(fencing):
        return
    for row in summary["rows"]:
        if row["kind"] in KERNEL_KINDS and row["file"] is None and row["device_ns"] is None:
            by_process = zip(fencing, row["per_process_ns"], strict=True)
            settings = {setting for setting, ns in by_process if ns} or set(fencing)
            if settings != {None}:
                row["launch_only"] = "0" in settings and row["space"] not in HOST_SPACES
    if launches := [row for row in summary["rows"] if row["launch_only"]]:
        spaces = sorted({row["space"] for row in launches})
        message = (
            f"For {plural(len(launches), 'kernel')} on {' and '.join(spaces)}, these are launch "
            "times: Kokkos did not wait, so the work itself shows in later fences and copies. To "
            "time each kernel, at the cost of their overlap, use `kprof run --fence`, or "
            "KPROF_FENCE=1 in a job script."
        )
        summary["findings"].append(
            finding("launch-only", "warning", "", message, spaces=spaces, kernels=len(launches))
        )
