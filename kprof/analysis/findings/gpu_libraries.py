"""The findings about GPU work that is missing from the trace."""

from collections.abc import Sequence

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.schema import Finding, finding
from kprof.tracefile import layout as fmt


def unrecorded_gpu_work(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding for each way in which the program ran GPU work that kprof cannot see."""
    return [*_other_libraries(results), *_graphs(results)]


def _graphs(results: Sequence[ProcessResult]) -> list[Finding]:
    if not any(fmt.CUDA_GRAPH in result.metadata for result in results):
        return []
    message = (
        "The program captured kernels or copies into a CUDA graph. Each counts as one call with no "
        "device time, however often the graph ran, since kprof cannot see a graph's launches. To "
        "time the graph, put its launch and then kprof.fence() in a region. To time each kernel, "
        "run the program once without the graph."
    )
    return [finding("unrecorded-graph", "warning", "", message)]


def _other_libraries(results: Sequence[ProcessResult]) -> list[Finding]:
    """Return a finding if the program used a GPU through a library that kprof has no hooks for."""
    statuses = {
        (key.removeprefix(fmt.GPU_LIBRARY_KEY_PREFIX), status)
        for result in results
        for key, status in result.metadata.items()
        if key.startswith(fmt.GPU_LIBRARY_KEY_PREFIX)
        # Kokkos reports its own kernels, and would account for a CUDA context of unknown origin.
        and (key != fmt.GPU_LIBRARY_KEY_PREFIX or fmt.KOKKOS_FENCING not in result.metadata)
    }
    used = {name for name, status in statuses if status == fmt.GPU_USED}
    names = used or {name for name, status in statuses if status == fmt.GPU_IMPORTED}
    if not names:
        return []
    libraries = sorted(names - {""})
    message = (
        f"The program {'used' if used else 'may have used'} a GPU through "
        f"{' and '.join(libraries) or 'a library that calls the CUDA driver itself'}, whose "
        "kernels, copies and device memory kprof cannot see. Such work runs in the background, so "
        "its time appears on whichever line next waits for it. To time a span, wait for the GPU "
        "at its end. To see each kernel, use a GPU profiler such as Nsight Systems."
    )
    return [finding("unrecorded-gpu", "warning", "", message, libraries=libraries)]
