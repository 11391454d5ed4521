"""`kprof report --format html`."""

from typing import TYPE_CHECKING

from kprof.cli.destination import Destination
from kprof.cli.terminal import progress_bar
from kprof.cli.usage import UsageError
from kprof.tracefile.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData


def browsable(destination: Destination | None) -> Destination:
    destination = destination or Destination("-")
    if destination.is_terminal:
        raise UsageError("an HTML report is for a browser; add -o report.html")
    return destination


def write(summary: "SummaryData", traces: list[str], destination: Destination) -> None:
    from kprof.report.html.page import page

    run = open_run(*traces)
    size = sum(process.header.size for process in run.processes)
    with progress_bar(size, "Drawing the timeline") as advance:
        content = page(summary, run, advance)
    with destination.open() as file:
        file.write(content)
