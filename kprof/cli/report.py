"""kprof report: show where a recorded run's time and memory went."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from kprof.cli import flags
from kprof.cli.output import Destination
from kprof.cli.terminal import escaping_stdout, print_report, progress_bar
from kprof.cli.usage import UsageError
from kprof.common.console import print_notice
from kprof.tracefile.layout import PRINTED_LABELS
from kprof.tracefile.read.run import Run, open_run

if TYPE_CHECKING:
    from kprof.analysis.schema import Narrowing, SummaryData
    from kprof.analysis.summary.details import Details
    from kprof.report.text.source import Sources

_FORMATS = ("text", "json", "csv", "html")
_TEXT_EXTENSIONS = ("", "txt", "log")


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_traces(parser)
    parser.add_argument(
        "--format",
        choices=_FORMATS,
        help="the output format (default: from the extension of FILE, or else text)",
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="write to FILE instead of stdout")
    parser.add_argument(
        "--full",
        action="store_true",
        help="show every table and finding, instead of one screen of the main ones (text format "
        "only); --top does too",
    )
    flags.add_top(parser)
    parser.add_argument(
        "--source",
        action="store_true",
        help="add annotated source: the hottest functions to the text, and the whole of each "
        "sampled file to HTML, which otherwise has no source",
    )
    flags.add_filter(parser)
    file_reader = parser.add_mutually_exclusive_group()
    file_reader.add_argument(
        "-j",
        "--jobs",
        type=flags.positive_int,
        metavar="N",
        help="read the trace with N processes (default: chosen from the trace's size and the "
        "number of cores)",
    )
    file_reader.add_argument(
        "--scheduler", metavar="ADDRESS", help="read the trace on the Dask cluster at this address"
    )


def execute(arguments: argparse.Namespace) -> int:
    destination = None if arguments.output is None else Destination(arguments.output)
    output_format = arguments.format or _format_of(arguments.output or "")
    if output_format == "html":
        destination = destination or Destination("-")
        if destination.is_terminal:
            raise UsageError("an HTML report is for a browser; add -o report.html")
    elif arguments.source and output_format != "text":
        raise UsageError("--source is for text and HTML; JSON always has each line's source")

    traces = arguments.traces
    if len(set(map(os.path.realpath, traces))) > 1:  # one trace alone is reported with its repeats
        traces = flags.select_repeats(traces)
    if arguments.scheduler is not None:
        import logging

        logging.disable(logging.ERROR)  # Dask's tracebacks would bury kprof's one-line error
    details = _new_details() if output_format == "html" else None
    summary = read_summary(
        traces,
        flags.filter_of(arguments),
        jobs=arguments.jobs,
        scheduler=arguments.scheduler,
        for_text=output_format == "text",
        shows_findings=output_format == "text",
        details=details,
    )

    sources = read_sources(traces) if arguments.source and output_format == "text" else None
    if destination is None:
        _write(summary, output_format, escaping_stdout(), arguments, sources)
    elif details:
        _write_html(summary, details, traces, destination, arguments.source)
    else:
        with destination.open_text() as file:
            _write(summary, output_format, file, arguments, sources)
    if output_format != "text":  # the text report already shows them
        for finding in summary["findings"]:
            if finding["severity"] == "error":
                print_notice(finding["message"])
    return 0


def _format_of(path: str) -> str:
    extension = os.path.splitext(path)[1].removeprefix(".").lower()
    if extension in _TEXT_EXTENSIONS:
        return "text"
    if extension not in _FORMATS:
        raise UsageError(
            f"no format goes with .{extension}; add --format text, json, csv or html, "
            "or see `kprof export` for other tools' formats"
        )
    return extension


def limit_blas_threads() -> None:
    """Call this before NumPy is imported. Starting BLAS threads is slow, and kprof needs none."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def read_summary(
    traces: Sequence[str],
    span_filter: "Narrowing | None" = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    for_text: bool = False,
    finish: bool = False,
    shows_findings: bool = False,
    details: "Details | None" = None,
) -> "SummaryData":
    """Summarise the traces as one run, with a progress bar if they are large.

    `jobs` and `scheduler` are as for the flags of those names. `for_text` limits the number of
    distinct names that get a row, since the text report shows few rows, and a million rows would
    take minutes and gigabytes. With `finish`, the same pass also finishes the traces, as
    kprof/report/finish.py describes; that is only for a program that this process has just run.
    `shows_findings` says that the user will see the findings. `details` is as for `summarize`.
    """
    run = flags.open_traces(traces, shows_findings)
    needs_every_name = span_filter is not None and bool(span_filter["within"])
    if for_text and not needs_every_name:
        run = run.with_max_labels(PRINTED_LABELS)
    limit_blas_threads()
    from kprof.analysis.parallel.choose import file_reader
    from kprof.analysis.summary.build import summarize
    from kprof.report.finish import finishing

    total_bytes = sum(process.header.size for process in run.processes)
    if run.series:
        total_bytes *= len(run.series.repeats)
    with file_reader(jobs, scheduler) as read, progress_bar(total_bytes) as on_progress:
        read_files = finishing(read, is_own_run=True) if finish else read
        summary = summarize(run, on_progress, span_filter, read_files, details)
    if for_text:
        _note_python_engine(summary, run)
    return summary


def _note_python_engine(summary: "SummaryData", run: Run) -> None:
    """Add a finding if the run asked for lines, but the Python engine recorded it."""
    from kprof.analysis.schema import finding
    from kprof.report.hot_lines import PYTHON_ENGINE_NOTE

    headers = (process.header.meta for process in run.processes)
    was_refused = any(
        meta.get("lines") is True and meta.get("engine") == "python" and not meta.get("sample")
        for meta in headers
    )
    # The report of a trace without events says this in its own explanation.
    if was_refused and (summary["rows"] or summary["marks"] or summary["memory"]):
        summary["findings"].append(finding("not-sampled", "info", "", PYTHON_ENGINE_NOTE))


def read_sources(traces: Sequence[str]) -> "Sources":
    """Return the source files that the traces hold."""
    from kprof.analysis.lines.sources import saved_sources

    return saved_sources(open_run(*traces))


def _write(
    summary: "SummaryData",
    output_format: str,
    output: TextIO,
    arguments: argparse.Namespace,
    sources: "Sources | None",
) -> None:
    from kprof.report.json_csv import write_csv, write_json

    if output_format == "text":
        print_report(summary, output, arguments.top, sources, arguments.full)
    elif output_format == "json":
        write_json(summary, output)
    else:
        write_csv(summary, output)


def _new_details() -> "Details":
    limit_blas_threads()
    from kprof.analysis.summary.details import Details

    return Details()


def _write_html(
    summary: "SummaryData",
    details: "Details",
    traces: list[str],
    destination: Destination,
    source: bool,
) -> None:
    """Write the HTML report. Its timeline needs a second pass over the traces."""
    from kprof.report.html.page import page

    run = open_run(*traces)
    total_bytes = sum(process.header.size for process in run.processes)
    with progress_bar(total_bytes, "Drawing the timeline") as on_progress:
        content = page(summary, details, run, on_progress, source)
    with destination.open() as file:
        file.write(content)
