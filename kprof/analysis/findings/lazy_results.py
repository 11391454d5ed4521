"""Marking the rows whose spans ended before their work was done, as under JAX and Dask."""

from collections.abc import Mapping, Sequence

from kprof.analysis.schema import SummaryData, finding
from kprof.common.units import duration
from kprof.tracefile import layout as fmt

# For each reason: what happened, and what to do.
_EXPLANATIONS = {
    fmt.JAX_PENDING: (
        "ended while JAX was still computing its result",
        "Call jax.block_until_ready on the result inside it, or use `kprof run --fence`.",
    ),
    fmt.JAX_TRACED: (
        "ran while JAX was tracing it, as under jit, grad or vmap",
        "Put the annotation above jax.jit, and wait for the result inside it or with "
        "`kprof run --fence`.",
    ),
    fmt.DASK_GRAPH: (
        "returned a Dask collection, so it only built a task graph",
        "Annotate the function that runs on each chunk, as with map_blocks, or the call of "
        "compute.",
    ),
}
_UNKNOWN_REASON = ("ended before its work was done", "Wait for the result inside it.")
_MAX_FINDINGS = 3  # the other rows are marked all the same


def mark_launches(summary: SummaryData, process_metadata: Sequence[Mapping[str, str]]) -> None:
    """Set `launch_only` in such rows and remove their rates. Add `launch-only` findings.

    `process_metadata` has the metadata records of each process.
    """
    reasons = {
        key.removeprefix(fmt.LAUNCH_ONLY_KEY_PREFIX): reason
        for metadata in reversed(process_metadata)  # if processes disagree, the first one wins
        for key, reason in metadata.items()
        if key.startswith(fmt.LAUNCH_ONLY_KEY_PREFIX)
    }
    if not reasons:
        return
    marked = [(row, reasons.get(f"{row['kind']}:{row['name']}")) for row in summary["rows"]]
    launches = [(row, reason) for row, reason in marked if reason is not None]
    # Rows that have lost a rate come first, since their readers will look for it.
    launches.sort(key=lambda item: item[0]["bytes"] is None and item[0]["flops"] is None)
    for row, _ in launches:
        row["launch_only"] = True
        row["gb_per_s"] = row["gflop_per_s"] = None
    for row, reason in launches[:_MAX_FINDINGS]:
        cause, advice = _EXPLANATIONS.get(reason, _UNKNOWN_REASON)
        declares = row["bytes"] is not None or row["flops"] is not None
        message = (
            f'"{row["name"]}" {cause}. Its time of {duration(row["total_ns"])} leaves out that '
            f"work{', so it has no rate' if declares else ''}. {advice}"
        )
        name, file, line = row["name"], row["file"], row["line"]
        summary["findings"].append(
            finding("launch-only", "warning", name, message, file=file, line=line, reason=reason)
        )
