"""Summarising a whole run."""

from collections.abc import Collection, Sequence

from kprof.analysis.aggregate import samples
from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.filter.result import FilterResult
from kprof.analysis.findings import data_loss, kokkos, memory, speed
from kprof.analysis.intervals import length_of_union
from kprof.analysis.parallel.map_reduce import ClusterError, Read, read_files, tasks_of
from kprof.analysis.schema import Mark, Narrowing, SummaryData, gravest_first
from kprof.analysis.summary import ranks, repeats
from kprof.analysis.summary.headers_only import outline
from kprof.analysis.summary.rows import build_rows, build_tree
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.reader import Advance
from kprof.tracefile.read.run import Run, open_run


def summarize(
    run: Run,
    advance: Advance | None = None,
    narrowing: Narrowing | None = None,
    read: Read = read_files,
) -> SummaryData:
    """Read every file once, those of the run's other repeats too."""
    summary = _summarize_one(run, advance, narrowing, read, needs_part=True)
    if run.series is None:
        return summary
    narrowing = summary["narrowing"]
    figures, problems = {}, []
    for repeat in run.series.repeats:
        try:
            own = summary
            if repeat is not run.series.shown:
                other = open_run(repeat.path).with_most_labels(run.most_labels)
                own = _summarize_one(other, advance, narrowing, read, needs_part=False)
            figures[repeat.number] = repeats.figures_of(own, repeat.number)
        except ClusterError:
            raise
        except TraceError as error:
            problems.append(str(error))
    return repeats.combine(run.series, summary, figures, problems)


def _summarize_one(
    run: Run, advance: Advance | None, narrowing: Narrowing | None, read: Read, needs_part: bool
) -> SummaryData:
    partial = read(tasks_of(run, narrowing), advance)
    if narrowing and needs_part:
        if whole := partial.part.whole_name(narrowing):
            narrowing = Narrowing(within=whole, skip_first=narrowing["skip_first"])
            partial = read(tasks_of(run, narrowing), advance)
        partial.part.check(narrowing, run.path, len(run.processes))
    # Whoever read a file may have known it by another path.
    results = [partial.results[at]._replace(process=one) for at, one in enumerate(run.processes)]
    return assemble(run, partial.totals, results, narrowing=narrowing, part=partial.part)


def assemble(
    run: Run,
    totals: Totals,
    results: Sequence[ProcessResult],
    running: Collection[str] = (),
    narrowing: Narrowing | None = None,
    part: FilterResult | None = None,
) -> SummaryData:
    """Use the totals up. The processes whose paths are in `running` are known to be alive."""
    launched = [(one.start_ns, one.end_ns) for one in run.launches if one.end_ns is not None]
    wall_ns = length_of_union(launched + [_interval(life) for life in results])
    accounted_ns, paused_ns = _accounted(results)
    untracked_ns = max(wall_ns - accounted_ns, 0)
    if narrowing and part:
        wall_ns, untracked_ns, paused_ns = part.times(narrowing, wall_ns, untracked_ns, paused_ns)
    losses = data_loss.losses_after_pass(run, results, running)
    marks = sorted(totals.marks.items(), key=lambda mark: (-mark[1], mark[0]))
    threads = [life.by_thread for life in results]
    totals.discount_workers(threads)
    summary = outline(run, [life.notes for life in results], wall_ns)
    calibrated = summary["overhead_ns"] is not None
    if calibrated:
        summary["overhead_ns"] = int(totals.by_node["overhead_ns"].sum()) + totals.marks_ns
    summary.update(
        {
            "complete": not losses,
            "untracked_ns": untracked_ns,
            "paused_ns": paused_ns,
            "rows": build_rows(totals, threads, wall_ns, calibrated),
            "tree": build_tree(totals),
            "marks": [Mark(name=name, count=count) for name, count in marks],
            "memory": totals.memory.build(),
            "samples": totals.samples.build(regions_only=bool(narrowing)),
            "findings": losses
            + data_loss.earlier_workers(results)
            + data_loss.pairing(totals.faults),
            "narrowing": narrowing,
        }
    )
    if any(process.header.meta.get("memory") is True for process in run.processes):
        for row in summary["rows"]:
            if row["kind"] not in ("loop", "section"):  # nothing is ever charged to these
                row["allocated_bytes"] = row["allocated_bytes"] or 0
    kokkos.annotate(summary, [life.notes for life in results])
    ranks.add_to(summary, run)
    summary["findings"] += data_loss.too_many_names(totals.tree.sources)
    summary["findings"] += speed.advise(summary)
    summary["findings"] += memory.advise(summary, results)
    if summary["overhead_ns"] is not None:  # only now: the advice on spans must not count it
        summary["overhead_ns"] += memory.overhead_ns(results)
    summary["findings"] += part.findings(narrowing) if narrowing and part else []
    summary["findings"] += samples.problems(life.notes for life in results)
    summary["findings"].sort(key=gravest_first)
    return summary


def _interval(life: ProcessResult) -> tuple[int, int]:
    return life.process.start_ns, life.end_ns


def _accounted(results: Sequence[ProcessResult]) -> tuple[int, int]:
    """Return the wall time that is not untracked, and the part of it that was paused.

    Workers are left out. Where main processes overlap, as ranks do, this is their mean.
    """
    mains = [life for life in results if not life.process.is_worker] or results
    mains = [life for life in mains if life.process.rank is not None] or mains  # not their launcher
    intervals = [_interval(life) for life in mains]
    union, summed = length_of_union(intervals), sum(end - start for start, end in intervals)
    if not summed:
        return 0, 0
    paused_ns = sum(life.paused_ns for life in mains)
    others_ns = sum(life.covered_ns + life.blind_ns for life in mains)
    return (paused_ns + others_ns) * union // summed, paused_ns * union // summed
