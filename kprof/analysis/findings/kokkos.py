"""Adding what Kokkos reported to a summary: its metadata, and whether it fenced its kernels."""

from collections.abc import Mapping, Sequence

from kprof.analysis.schema import KERNEL_KINDS, Row, SummaryData, finding
from kprof.analysis.sparse import nonzero
from kprof.common.devices import HOST_SPACES
from kprof.common.units import plural
from kprof.tracefile import layout as fmt


def add_kokkos_results(summary: SummaryData, process_metadata: Sequence[Mapping[str, str]]) -> None:
    """Add declared metadata, the Kokkos version and any `launch-only` finding to `summary`.

    `process_metadata` has the metadata records of each process, in the summary's process order.
    """
    meta = summary["meta"]
    for metadata in process_metadata:
        for key, value in metadata.items():
            if key.startswith(fmt.METADATA_KEY_PREFIX):  # if processes disagree, the first one wins
                meta["metadata"].setdefault(key.removeprefix(fmt.METADATA_KEY_PREFIX), value)
    if version := meta["metadata"].get("Kokkos Version"):
        meta["versions"]["kokkos"] = version

    fencing = [metadata.get(fmt.KOKKOS_FENCING) for metadata in process_metadata]
    if not any(fencing):
        return
    for row in summary["rows"]:
        _mark_launch_only(row, fencing)
    if launches := [row for row in summary["rows"] if row["launch_only"]]:
        spaces = sorted({row["space"] for row in launches})
        message = (
            f"For {plural(len(launches), 'kernel')} on {' and '.join(spaces)}, these are launch "
            "times only. Kokkos did not wait for the device, so the time of the work appears in "
            "later fences and copies. To time each kernel, use `kprof run --fence`, or set "
            "KPROF_FENCE=1 in a job script. Kernels will then no longer overlap."
        )
        summary["findings"].append(
            finding("launch-only", "warning", "", message, spaces=spaces, kernels=len(launches))
        )


def _mark_launch_only(row: Row, fencing: Sequence[str | None]) -> None:
    """If `row` is a Kokkos kernel, set whether its time covers only the launch.

    `fencing` has each process's setting: "1" if Kokkos fenced after every kernel, "0" if it did
    not, and None if the process did not use Kokkos.
    """
    if row["kind"] not in KERNEL_KINDS or row["file"] is not None or row["device_ns"] is not None:
        return
    # Use the settings of the processes that ran the kernel, or of all if it took no time.
    settings = {fencing[index] for index in nonzero(row["per_process_ns"])} or set(fencing)
    if settings != {None}:
        row["launch_only"] = "0" in settings and row["space"] not in HOST_SPACES
