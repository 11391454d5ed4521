"""The parts of a summary that come from file headers and manifests, not from events.

This module does not import NumPy, so that `kprof run` can report on an empty trace quickly.
"""

from collections.abc import Mapping, Sequence

from kprof.analysis.findings import cores
from kprof.analysis.schema import SCHEMA, Meta, SummaryData
from kprof.analysis.summary import selection
from kprof.analysis.summary.processes import process_info
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import get_typed
from kprof.tracefile.read.run import Run, span_costs


def empty_summary(
    run: Run, metadata: Sequence[Mapping[str, str]], ends_ns: Sequence[int], wall_ns: int
) -> SummaryData:
    """Return the summary that the run would have if it had no events.

    `metadata` and `ends_ns` have each process's metadata and end time, in the order
    of `run.processes`.
    """
    calibrated = bool(run.processes) and all(map(span_costs, run.processes))
    return SummaryData(
        schema=SCHEMA,
        complete=True,
        wall_ns=wall_ns,
        untracked_ns=wall_ns,
        paused_ns=0,
        overhead_ns=0 if calibrated else None,
        processes=len(run.processes),
        dropped_events=sum(process.header.dropped for process in run.processes),
        meta=_build_meta(run, metadata, ends_ns),
        rows=[],
        tree=[],
        marks=[],
        memory=[],
        samples=[],
        findings=[],
        narrowing=None,
        repeats=[],
        ranks=[],
        lines=[],
        functions=[],
        sampling=None,
        running=run.running,
        unrecorded_ns=0,
        section_only_ns=0,
        overlap_ns=0,
        compiled_loops=[],
        compile_time=None,
        compilations=[],
        folded_spans=0,
        folding=None,
        selection=selection.describe(run, metadata),
    )


def summary_from_headers(run: Run) -> SummaryData | None:
    """Return the full summary if the headers are enough to build it, and otherwise None.

    They are enough when `kprof run` started one process, which wrote no records, lost none, and
    exited with status 0.
    """
    if len(run.processes) != 1 or len(run.launches) != 1 or run.problems or run.series:
        return None
    (process,) = run.processes
    (launch,) = run.launches
    header = process.header
    if header.size > header.header_size or header.flags or header.dropped or header.loss_causes:
        return None
    if header.ending != fmt.EXITED or launch.exit_status != 0 or process.rank is not None:
        return None
    if launch.left_running or process.pauses:
        return None
    if launch.end_ns is None or not launch.start_ns <= process.start_ns <= launch.end_ns:
        return None
    wall_ns = launch.end_ns - launch.start_ns
    summary = empty_summary(run, [{}], [header.end_ns + process.shift_ns], wall_ns)
    summary["findings"] += cores.advise(summary, run.processes, wall_ns)
    summary["findings"] += selection.findings(summary)
    return summary


def _build_meta(run: Run, metadata: Sequence[Mapping[str, str]], ends_ns: Sequence[int]) -> Meta:
    """Return the summary's `meta`: the command, its exit status, hosts, versions and processes."""
    versions: dict[str, str] = {}
    # In reverse, so that if processes report different versions, the first process's is kept.
    for process, process_metadata in reversed(list(zip(run.processes, metadata, strict=True))):
        recorded = get_typed(process.header.meta, "versions", dict) or {}
        versions |= {name: str(version) for name, version in recorded.items()}
        for key, value in process_metadata.items():
            if key.startswith(fmt.VERSION_KEY_PREFIX):
                versions[key.removeprefix(fmt.VERSION_KEY_PREFIX)] = value
    statuses = [launch.exit_status for launch in run.launches if launch.exit_status is not None]
    hosts = [process.host for process in run.processes] + [launch.host for launch in run.launches]
    run_start_ns = run.start_ns
    return Meta(
        command=run.command,
        exit_status=next((status for status in statuses if status), 0) if statuses else None,
        hosts=sorted(set(hosts)),
        versions=versions,
        metadata={},
        processes=[
            process_info(process, run_start_ns, end_ns)
            for process, end_ns in zip(run.processes, ends_ns, strict=True)
        ],
    )
