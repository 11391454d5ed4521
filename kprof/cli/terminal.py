"""Printing reports and progress bars, to a terminal or to the pipe or file that replaces it."""

import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

from kprof.common.console import is_terminal

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData
    from kprof.report.canvas import Canvas
    from kprof.report.text.source import Sources

# The width of a report, in characters.
_MIN_WIDTH = 60
_DEFAULT_WIDTH = 80
_MAX_WIDTH = 250
_MAX_TEXT_WIDTH = 120  # of a paragraph
_PROGRESS_BAR_MIN_BYTES = 256 << 20  # a smaller trace is read before a bar could be seen


def print_report(
    summary: "SummaryData",
    output: TextIO,
    top: int | None = None,
    sources: "Sources | None" = None,
    full: bool = False,
) -> None:
    """Print the text report. `top` and `full` are as for the flags of those names.

    With the trace's `sources`, the annotated source of the hottest functions follows it.
    """
    from kprof.report.text.summary import draw_report

    def draw(canvas: "Canvas") -> "Canvas":
        draw_report(summary, canvas, top, full)
        if sources is not None:
            from kprof.report.text.source import draw_source_section

            draw_source_section(summary, sources, canvas, top)
        return canvas

    print_canvas(draw, output)


def print_canvas(draw: "Callable[[Canvas], Canvas]", output: TextIO) -> None:
    """Call `draw` on a canvas that fits `output`, and print it, in colour if that is wanted."""
    from kprof.report.canvas import Canvas

    canvas = draw(Canvas(_report_width(output), output.encoding or "utf-8", _MAX_TEXT_WIDTH))
    if not is_terminal(output) or os.environ.get("NO_COLOR"):
        print(canvas.plain(), file=output)
        return

    from rich.console import Console
    from rich.text import Text

    lines = (Text.assemble(*line) for line in canvas.lines)
    Console(file=output).print(Text("\n").join(lines), soft_wrap=True)


def _report_width(output: TextIO) -> int:
    width = 0
    with contextlib.suppress(OSError, ValueError):
        width = os.get_terminal_size(output.fileno()).columns
    with contextlib.suppress(KeyError, ValueError):
        width = int(os.environ["COLUMNS"])
    return min(max(width or _DEFAULT_WIDTH, _MIN_WIDTH), _MAX_WIDTH)


def escaping_stdout() -> TextIO:
    """Return stdout, set to escape the characters that its encoding lacks, instead of raising."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    return sys.stdout


def is_broken_pipe(output: TextIO) -> bool:
    """Return whether `output` is a pipe whose reader has closed it.

    A write would show that too, but a command that follows a quiet program may never write again.
    """
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(output, select.POLLERR)
    return bool(poller.poll(0))


@contextlib.contextmanager
def progress_bar(
    total_bytes: int, title: str = "Reading the trace", min_bytes: int | None = None
) -> Iterator[Callable[[int], None] | None]:
    """Show a progress bar on stderr, and yield a function that advances it by a number of bytes.

    Yield None instead if stderr is not a terminal, or `total_bytes` is below `min_bytes`.
    """
    if min_bytes is None:
        min_bytes = _PROGRESS_BAR_MIN_BYTES
    if total_bytes < min_bytes or not is_terminal(sys.stderr):
        yield None
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total_bytes)
        yield lambda count: progress.advance(task, count)
