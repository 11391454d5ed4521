"""kprof report: say where a recorded run's time went."""

import argparse
import os
import sys
from typing import TYPE_CHECKING, TextIO

from kprof.cli import narrowing, series
from kprof.cli import output as page
from kprof.cli.output import Destination
from kprof.cli.terminal import print_report, progress_bar, tolerant
from kprof.cli.usage import UsageError, add_traces, complain, positive
from kprof.tracefile.layout import PRINTED_LABELS
from kprof.tracefile.read.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.schema import Narrowing, SummaryData

_FORMATS = ("text", "json", "csv", "html")


def configure(parser: argparse.ArgumentParser) -> None:
    add_traces(parser)
    parser.add_argument(
        "--format", choices=_FORMATS, help="default: text, or what the ending of FILE says"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, not to stdout")
    parser.add_argument("--top", type=positive, metavar="N", help="rows in each table of the text")
    narrowing.add_arguments(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-j",
        "--jobs",
        type=positive,
        metavar="N",
        help="read the files with this many processes (default: as many as pay)",
    )
    where.add_argument(
        "--scheduler", metavar="ADDRESS", help="read them on the Dask cluster at this address"
    )


def execute(options: argparse.Namespace) -> int:
    path = options.output
    destination = None if path is None else Destination(path)
    ending = os.path.splitext(path or "")[1][1:].lower()
    form = options.format or ("text" if ending in ("", "txt", "log") else ending)
    if form not in _FORMATS:
        raise UsageError(
            f"no format goes with .{ending}; add --format text, json, csv or html, "
            "or see `kprof export` for other tools' formats"
        )

    browsable = page.browsable(destination) if form == "html" else None
    traces = options.traces
    if len(set(map(os.path.realpath, traces))) > 1:
        traces = series.one_run_each(traces, following=False)
    if options.scheduler is not None:
        import logging

        logging.disable(logging.ERROR)  # Dask's tracebacks would bury kprof's one line
    part, for_text = narrowing.of(options), form == "text"
    summary = read_summary(traces, part, options.jobs, options.scheduler, for_text)
    if browsable:
        page.write(summary, traces, browsable)
    elif destination is None:
        _write(summary, form, tolerant(sys.stdout), options.top)
    else:
        with destination.open_text() as file:
            _write(summary, form, file, options.top)
    if form != "text":
        for finding in summary["findings"]:
            if finding["severity"] == "error":
                complain(finding["message"])
    return 0


def spare_blas_threads() -> None:
    """The analysis uses no BLAS, whose threads are a good part of NumPy's import time."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def read_summary(
    trace: str | list[str],
    part: "Narrowing | None" = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    for_text: bool = False,
) -> "SummaryData":
    run = open_run(trace) if isinstance(trace, str) else open_run(*trace)
    if for_text and not (part and part["within"]):  # a million rows take minutes and gigabytes
        run = run.with_most_labels(PRINTED_LABELS)
    spare_blas_threads()
    from kprof.analysis.parallel.choose import readers
    from kprof.analysis.summary.build import summarize

    size = sum(process.header.size for process in run.processes)
    size *= len(run.series.repeats) if run.series else 1
    with readers(jobs, scheduler) as read, progress_bar(size) as advance:
        return summarize(run, advance, part, read)


def _write(summary: "SummaryData", form: str, output: TextIO, top: int | None) -> None:
    from kprof.report.json_csv import write_csv, write_json

    if form == "text":
        print_report(summary, output, top)
    else:
        (write_json if form == "json" else write_csv)(summary, output)
