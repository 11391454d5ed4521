"""What a run's headers and manifests say, without its events. It needs no NumPy."""

from collections.abc import Mapping, Sequence

from kprof.analysis.schema import SCHEMA, Meta, ProcessFacts, SummaryData
from kprof.tracefile import layout as fmt
from kprof.tracefile.header import typed
from kprof.tracefile.read.run import Run, span_costs


def outline(run: Run, notes: Sequence[Mapping[str, str]], wall_ns: int) -> SummaryData:
    """Return the summary that the run would have with no events. `notes` follow its processes."""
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
        meta=_meta(run, notes),
        rows=[],
        tree=[],
        marks=[],
        memory=[],
        samples=[],
        findings=[],
        narrowing=None,
        repeats=[],
        ranks=[],
    )


def if_uneventful(run: Run) -> SummaryData | None:
    """Return the summary of one launched process that emitted nothing and ended well."""
    if len(run.processes) != 1 or len(run.launches) != 1 or run.problems or run.series:
        return None
    (process,), (launch,) = run.processes, run.launches
    header = process.header
    if header.size > header.header_size or header.flags or header.dropped or header.loss_causes:
        return None
    if header.ending != fmt.EXITED or launch.exit_status != 0 or process.rank is not None:
        return None
    if launch.end_ns is None or not launch.start_ns <= process.start_ns <= launch.end_ns:
        return None
    return outline(run, [{}], launch.end_ns - launch.start_ns)


def _meta(run: Run, notes: Sequence[Mapping[str, str]]) -> Meta:
    versions: dict[str, str] = {}
    # The first process has the last word.
    for process, own in reversed(list(zip(run.processes, notes, strict=True))):
        recorded = typed(process.header.meta, "versions", dict) or {}
        versions |= {name: str(version) for name, version in recorded.items()}
        for key, value in own.items():
            if key.startswith("version:"):
                versions[key.removeprefix("version:")] = value
    commands = [launch.command for launch in run.launches]
    commands += [typed(process.header.meta, "command", list) or [] for process in run.processes]
    statuses = [launch.exit_status for launch in run.launches if launch.exit_status is not None]
    hosts = [process.host for process in run.processes] + [launch.host for launch in run.launches]
    return Meta(
        command=commands[0] if commands else [],
        exit_status=next((status for status in statuses if status), 0) if statuses else None,
        hosts=sorted(set(hosts)),
        versions=versions,
        metadata={},
        processes=[
            ProcessFacts(
                pid=process.header.pid,
                host=process.host,
                rank=process.rank,
                worker=process.is_worker,
                engine=typed(process.header.meta, "engine", str),
            )
            for process in run.processes
        ],
    )
