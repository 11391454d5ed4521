"""Summarising a whole run."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from kprof.analysis import advice, findings, memory_advice, repeats, samples
from kprof.analysis.memory import build_memory
from kprof.analysis.narrowing import Part
from kprof.analysis.process import Life, ProcessPass, span_costs
from kprof.analysis.rows import build_rows, build_tree
from kprof.analysis.schema import SCHEMA, Mark, Meta, Narrowing, ProcessFacts, SummaryData
from kprof.analysis.totals import Totals
from kprof.tracefile.errors import TraceError
from kprof.tracefile.header import typed
from kprof.tracefile.reader import Advance, Reader
from kprof.tracefile.run import Run, open_run


def summarize(
    run: Run, advance: Advance | None = None, narrowing: Narrowing | None = None
) -> SummaryData:
    """Read every file once, those of the run's other repeats too."""
    summary = _summarize_one(run, advance, narrowing, needs_part=True)
    if run.series is None:
        return summary
    figures, problems = {}, []
    for repeat in run.series.repeats:
        try:
            own = summary
            if repeat is not run.series.shown:
                own = _summarize_one(open_run(repeat.path), advance, narrowing, needs_part=False)
            figures[repeat.number] = repeats.figures_of(own, repeat.number)
        except TraceError as error:
            problems.append(str(error))
    return repeats.combine(run.series, summary, figures, problems)


def _summarize_one(
    run: Run, advance: Advance | None, narrowing: Narrowing | None, needs_part: bool
) -> SummaryData:
    keep_freed_memory()
    totals, exits = Totals(), exit_times(run)
    lives: list[Life] = []
    part = Part(narrowing, run.processes) if narrowing else None
    for index, process in enumerate(run.processes):
        reading = ProcessPass(part.readers[index] if part else Reader(process), totals)
        for batch in reading.reader.batches(advance=advance):
            reading.add(batch)
        life = reading.finish(exits.get(process.path))
        lives.append(part.readers[index].whole(life, exits.get(process.path)) if part else life)
    if part and needs_part:
        part.check(run.path)
    return assemble(run, totals, lives, part=part)


def keep_freed_memory() -> None:
    # Freeing one large block tells glibc to keep freed memory. Otherwise it returns each batch's
    # arrays to the system, and faulting them in again takes half of the time.
    np.empty(16 << 20, np.uint8)


def exit_times(run: Run) -> dict[str, int | None]:
    """Return, by the path of its last file, when a launcher saw each process end."""
    exits = {(launch.host, launch.pid): launch.end_ns for launch in run.launches}
    last = {(process.host, process.header.pid): process.path for process in run.processes}
    return {path: exits.get(key) for key, path in last.items()}


def assemble(
    run: Run,
    totals: Totals,
    lives: Sequence[Life],
    running: Collection[str] = (),
    part: Part | None = None,
) -> SummaryData:
    """Use the totals up. The processes whose paths are in `running` are known to be alive."""
    launched = [(one.start_ns, one.end_ns) for one in run.launches if one.end_ns is not None]
    wall_ns = _length_of_union(launched + [_interval(life) for life in lives])
    accounted_ns, paused_ns = _accounted(lives)
    untracked_ns = max(wall_ns - accounted_ns, 0)
    if part:
        wall_ns, untracked_ns, paused_ns = part.times(wall_ns, untracked_ns, paused_ns)
    losses = findings.losses_after_pass(run, lives, running)
    marks = sorted(totals.marks.items(), key=lambda mark: (-mark[1], mark[0]))
    threads = [life.by_thread for life in lives]
    totals.discount_workers(threads)
    calibrated = bool(lives) and all(map(span_costs, run.processes))
    summary = SummaryData(
        schema=SCHEMA,
        complete=not losses,
        wall_ns=wall_ns,
        untracked_ns=untracked_ns,
        paused_ns=paused_ns,
        overhead_ns=int(totals.by_node["overhead_ns"].sum()) + totals.marks_ns
        if calibrated
        else None,
        processes=len(lives),
        dropped_events=sum(process.header.dropped for process in run.processes),
        meta=_meta(run, lives),
        rows=build_rows(totals, threads, wall_ns, calibrated),
        tree=build_tree(totals),
        marks=[Mark(name=name, count=count) for name, count in marks],
        memory=build_memory((life.memory for life in lives), totals.tree),
        samples=samples.build_samples((life.samples for life in lives), totals.tree, bool(part)),
        findings=losses + findings.earlier_workers(lives) + findings.pairing(totals.faults),
        narrowing=part.narrowing if part else None,
        repeats=[],
    )
    if any(process.header.meta.get("memory") is True for process in run.processes):
        for row in summary["rows"]:
            if row["kind"] not in ("loop", "section"):  # nothing is ever charged to these
                row["allocated_bytes"] = row["allocated_bytes"] or 0
    summary["findings"] += advice.advise(summary)
    summary["findings"] += memory_advice.advise(summary, lives, totals.tree)
    if summary["overhead_ns"] is not None:  # only now: the advice on spans must not count it
        summary["overhead_ns"] += memory_advice.overhead_ns(lives)
    summary["findings"] += part.findings() if part else []
    summary["findings"] += samples.problems(life.notes for life in lives)
    summary["findings"].sort(
        key=lambda found: ("error", "warning", "info").index(found["severity"])
    )
    return summary


def _interval(life: Life) -> tuple[int, int]:
    return life.process.start_ns, life.end_ns


def _length_of_union(intervals: Iterable[tuple[int, int]]) -> int:
    length, reached = 0, None
    for start, end in sorted(intervals):
        reached = start if reached is None else max(reached, start)
        length += max(end - reached, 0)
        reached = max(reached, end)
    return length


def _accounted(lives: Sequence[Life]) -> tuple[int, int]:
    """Return the wall time that is not untracked, and the part of it that was paused.

    Workers are left out. Where main processes overlap, as ranks do, this is their mean.
    """
    mains = [life for life in lives if not life.process.is_worker] or lives
    intervals = [_interval(life) for life in mains]
    union, summed = _length_of_union(intervals), sum(end - start for start, end in intervals)
    if not summed:
        return 0, 0
    paused_ns = sum(life.paused_ns for life in mains)
    others_ns = sum(life.covered_ns + life.blind_ns for life in mains)
    return (paused_ns + others_ns) * union // summed, paused_ns * union // summed


def _meta(run: Run, lives: Sequence[Life]) -> Meta:
    versions: dict[str, str] = {}
    for life in reversed(lives):  # the first process has the last word
        recorded = typed(life.process.header.meta, "versions", dict) or {}
        versions |= {name: str(version) for name, version in recorded.items()}
        for key, value in life.notes.items():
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
