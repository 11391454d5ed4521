"""Writing to a terminal, or to whatever stands in its place."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData
    from kprof.report.canvas import Canvas

_NARROWEST, _WIDEST = 60, 120
_WORTH_A_BAR = 48 << 20  # bytes of trace; less is read before a bar could be seen


def print_report(summary: "SummaryData", output: TextIO, top: int | None = None) -> None:
    from kprof.report.text import draw_report

    print_canvas(lambda canvas: draw_report(summary, canvas, top), output)


def print_canvas(draw: "Callable[[Canvas], Canvas]", output: TextIO) -> None:
    from kprof.report.canvas import Canvas

    canvas = draw(Canvas(_width(output), output.encoding or "utf-8"))
    if not _is_terminal(output) or os.environ.get("NO_COLOR"):
        print(canvas.plain(), file=output)
        return

    from rich.console import Console
    from rich.text import Text

    lines = (Text.assemble(*line) for line in canvas.lines)
    Console(file=output).print(Text("\n").join(lines), soft_wrap=True)


def tolerant(output: TextIO) -> TextIO:
    """Make a stream spell out what its encoding lacks, where it would have raised."""
    if hasattr(output, "reconfigure"):
        output.reconfigure(errors="backslashreplace")
    return output


@contextlib.contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None] | None]:
    """Yield a function that advances a bar on stderr, or None if no bar is called for."""
    if total_bytes < _WORTH_A_BAR or not _is_terminal(sys.stderr):
        yield None
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("Reading the trace", total=total_bytes)
        yield lambda count: progress.advance(task, count)


def _is_terminal(output: TextIO | None) -> bool:
    return output is not None and output.isatty() and os.environ.get("TERM") != "dumb"


def _width(output: TextIO) -> int:
    width = 0
    with contextlib.suppress(OSError, ValueError):
        width = os.get_terminal_size(output.fileno()).columns
    with contextlib.suppress(KeyError, ValueError):
        width = int(os.environ["COLUMNS"])
    return min(max(width or 80, _NARROWEST), _WIDEST)
