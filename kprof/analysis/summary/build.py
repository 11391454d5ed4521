"""Building the summary of a whole run."""

from collections.abc import Collection, Sequence

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.lines import LineAggregator
from kprof.analysis.aggregate.samples import sampling_problems
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.filter.result import EmptySelectionError, FilterResult
from kprof.analysis.filter.window import window_of
from kprof.analysis.findings import (
    cores,
    data_loss,
    gpu_libraries,
    kokkos,
    lazy_results,
    memory,
    sampler,
    savings,
    speed,
)
from kprof.analysis.parallel.map_reduce import (
    ClusterError,
    PartialResult,
    ReadFiles,
    read_files,
    tasks_of,
)
from kprof.analysis.schema import Finding, Narrowing, SummaryData, drops_calls, finding_order
from kprof.analysis.summary import execs, folding, ranks, repeats, selection, wall_time
from kprof.analysis.summary.details import Details
from kprof.analysis.summary.headers_only import empty_summary
from kprof.analysis.summary.processes import without_usage
from kprof.analysis.summary.rows import build_rows, build_tree, row_order
from kprof.common.units import duration, exact_duration
from kprof.tracefile.errors import OvertakenError, TraceError
from kprof.tracefile.read.present import as_of_now
from kprof.tracefile.read.reader import ProgressCallback
from kprof.tracefile.read.run import Run, open_run


def summarize(
    run: Run,
    on_progress: ProgressCallback | None = None,
    narrowing: Narrowing | None = None,
    read: ReadFiles = read_files,
    details: Details | None = None,
) -> SummaryData:
    """Read each file of a run, and of its other repeats if it has any, and return the summary.

    `on_progress` is called with the number of bytes as they are read. `narrowing` is the filter, if
    any. `read` decides where the files are read: in this process, on other cores, or on a cluster.
    `details`, if given, is filled in for the repeat that the summary describes.
    """
    summary = _summarize_repeat(
        run, on_progress, narrowing, read, check_filter=True, details=details
    )
    if run.series is None:
        return summary
    narrowing = summary["narrowing"]  # with the full name, if `within` was a short one
    metrics, problems = {}, []
    for repeat in run.series.repeats:
        try:
            repeat_summary = summary
            if repeat is not run.series.shown:
                other = open_run(repeat.path).with_max_labels(run.max_labels)
                repeat_summary = _summarize_repeat(
                    other, on_progress, narrowing, read, check_filter=False
                )
            metrics[repeat.number] = repeats.repeat_summary(repeat_summary, repeat.number)
        except ClusterError:
            raise
        except TraceError as error:
            problems.append(str(error))
    return repeats.add_repeats(run.series, summary, metrics, problems)


def _summarize_repeat(
    run: Run,
    on_progress: ProgressCallback | None,
    narrowing: Narrowing | None,
    read: ReadFiles,
    check_filter: bool,
    details: Details | None = None,
) -> SummaryData:
    """Summarise one run without its other repeats.

    With `check_filter`, expand a short name in `within`, and raise an error if nothing is selected.
    """
    if details:
        read = details.reading(read, run.start_ns)
    run, merged = _read_as_of_now(run, on_progress, narrowing, read)
    if narrowing:
        folding.check_timeline(run, list(merged.results.values()), narrowing)
    if narrowing and check_filter:
        _check_window(run, list(merged.results.values()), narrowing)
    if narrowing and check_filter and drops_calls(narrowing):
        if full_name := merged.filter_result.full_name(narrowing):
            narrowing = narrowing.copy()
            narrowing["within"] = full_name
            run, merged = _read_as_of_now(run, on_progress, narrowing, read)
        merged.filter_result.check_not_empty(narrowing, run.path, len(run.processes))
    results = [merged.results[index] for index in range(len(run.processes))]
    summary = build_summary(
        run, merged.totals, results, narrowing=narrowing, filter_result=merged.filter_result
    )
    if details:
        details.collect(summary, merged.totals)
    return summary


def _read_as_of_now(
    run: Run, on_progress: ProgressCallback | None, narrowing: Narrowing | None, read: ReadFiles
) -> tuple[Run, PartialResult]:
    """Read a run up to the present. If a process begins to fold meanwhile, start again."""
    while True:
        present = as_of_now(run)
        try:
            return present, read(tasks_of(present, narrowing), on_progress)
        except OvertakenError:
            folded_before = sum(process.header.is_folded for process in run.processes)
            run = open_run(*run.paths).with_max_labels(run.max_labels)
            if sum(process.header.is_folded for process in run.processes) <= folded_before:
                raise


def _check_window(run: Run, results: Sequence[ProcessResult], narrowing: Narrowing) -> None:
    """Raise an error if the filter's window starts after the run has ended."""
    window = window_of(run, narrowing)
    if window and not wall_time.of_run(run, results, window).wall_ns:
        end_ns = max((result.end_ns for result in results), default=run.start_ns)
        raise EmptySelectionError(
            f"nothing ran in the window that starts at {exact_duration(narrowing['from_ns'])}, and "
            f"{run.path} covers {duration(end_ns - run.start_ns)}; choose an earlier one"
        )


def build_summary(
    run: Run,
    totals: Totals,
    results: Sequence[ProcessResult],
    running: Collection[str] = (),
    narrowing: Narrowing | None = None,
    filter_result: FilterResult | None = None,
) -> SummaryData:
    """Build the summary from what the passes over a run's files found. This consumes `totals`.

    `results` has an entry for each of `run.processes`. `running` has the paths of the files that
    have not been read to their end. `filter_result` is needed if there is a `narrowing`.
    """
    # Another process or machine that read a file may have known it by a different path.
    results = [
        result._replace(
            process=without_usage(process) if result.worked_after_recording else process
        )
        for result, process in zip(results, run.processes, strict=True)
    ]
    losses = data_loss.losses_after_pass(run, results, running)
    files, results = results, execs.one_per_process(results)
    run = run._replace(processes=[result.process for result in results])
    wall = wall_time.of_run(run, results)
    run_ns = wall.wall_ns
    if window := window_of(run, narrowing):
        wall = wall_time.of_run(run, results, window)
    if narrowing and filter_result and drops_calls(narrowing):
        wall = wall_time.filtered(wall, results, narrowing, filter_result)
    wall_ns = wall.wall_ns
    metadata = [result.metadata for result in results]
    spans = totals[SpanAggregator]

    summary = empty_summary(run, metadata, [result.end_ns for result in results], wall_ns)
    summary["complete"] = not losses
    summary["untracked_ns"] = wall.untracked_ns
    summary["paused_ns"] = wall.paused_ns
    summary["unrecorded_ns"] = wall.unrecorded_ns
    summary["section_only_ns"] = wall.section_only_ns
    summary["narrowing"] = narrowing
    summary["findings"] = [
        *losses,
        *data_loss.duplicate_files(run),
        *data_loss.unrecorded_workers(results),
        *data_loss.folded_after_recording(files),
        *gpu_libraries.unrecorded_gpu_work(results),
        *data_loss.pairing_findings(spans.faults),
    ]

    by_thread = [result.by_thread for result in results]
    spans.discount_workers(by_thread)
    rows = build_rows(spans, by_thread, wall_ns)
    for aggregator in totals.aggregators:
        aggregator.contribute(summary, rows)
    summary["rows"] = sorted(rows.values(), key=row_order)
    summary["tree"] = build_tree(spans)
    summary["overlap_ns"] = wall_time.overlap_ns(wall, spans, rows)

    if not narrowing:  # a filter reads only the timeline
        folding.add_to_summary(summary, run, files, totals, rows)
    kokkos.add_kokkos_results(summary, metadata)
    lazy_results.mark_launches(summary, metadata)
    ranks.add_rank_statistics(summary, run)
    summary["findings"] += data_loss.too_many_names(totals.tree.source_labels)
    summary["findings"] += cores.advise(summary, run.processes, run_ns)
    summary["findings"] += speed.advise(
        summary, spans.origins(rows), totals[LineAggregator].source_text
    )
    summary["findings"] += _advice_on_code(summary, run, totals[LineAggregator])
    summary["findings"] += memory.advise(summary, results, totals[LineAggregator].source_text)
    # The overhead of tracking arrays is added only now, so that the advice on spans ignores it.
    if summary["overhead_ns"] is not None:
        summary["overhead_ns"] += memory.overhead_ns(results)
    if narrowing and filter_result:
        summary["findings"] += filter_result.findings(narrowing)
    summary["findings"] += selection.findings(summary)
    summary["findings"] += sampling_problems(metadata)
    summary["findings"] += sampler.advise(summary, metadata)
    savings.limit_to_wall_time(summary)
    summary["findings"].sort(key=finding_order)
    return summary


def _advice_on_code(summary: SummaryData, run: Run, lines: LineAggregator) -> list[Finding]:
    """Return the findings that rest on samples and source."""
    if not (summary["lines"] or summary["compiled_loops"] or lines.import_times()):
        return []
    from kprof.analysis.findings import code  # a trace without samples does not need it

    hot_code = code.HotCode(summary, lines.source_text, lines.busiest_process_ns)
    core_count = cores.cores_for_each_process(summary, run.processes)
    return code.advise(
        hot_code, core_count, lines.hot_loops(), lines.import_times(), lines.library_times()
    )
