"""Writing to a terminal, or to whatever stands in its place."""

import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData
    from kprof.report.canvas import Canvas

_NARROWEST, _WIDEST = 60, 120
_WORTH_A_BAR = 256 << 20  # bytes of trace; less is read before a bar could be seen


def print_report(summary: "SummaryData", output: TextIO, top: int | None = None) -> None:
    from kprof.report.text.summary import draw_report

    print_canvas(lambda canvas: draw_report(summary, canvas, top), output)


def print_canvas(draw: "Callable[[Canvas], Canvas]", output: TextIO) -> None:
    from kprof.report.canvas import Canvas

    canvas = draw(Canvas(_width(output), output.encoding or "utf-8"))
    if not is_terminal(output) or os.environ.get("NO_COLOR"):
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


def reader_has_gone(output: TextIO) -> bool:
    """Whether it is a pipe that nobody reads any more. A quiet follower would never find out."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(output, select.POLLERR)
    return bool(poller.poll(0))


@contextlib.contextmanager
def progress_bar(
    total_bytes: int, title: str = "Reading the trace", least_bytes: int | None = None
) -> Iterator[Callable[[int], None] | None]:
    """Yield a function that advances a bar on stderr, or None if no bar is called for."""
    least_bytes = _WORTH_A_BAR if least_bytes is None else least_bytes
    if total_bytes < least_bytes or not is_terminal(sys.stderr):
        yield None
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total_bytes)
        yield lambda count: progress.advance(task, count)


def is_terminal(output: TextIO | None) -> bool:
    return output is not None and output.isatty() and os.environ.get("TERM") != "dumb"


def _width(output: TextIO) -> int:
    width = 0
    with contextlib.suppress(OSError, ValueError):
        width = os.get_terminal_size(output.fileno()).columns
    with contextlib.suppress(KeyError, ValueError):
        width = int(os.environ["COLUMNS"])
    return min(max(width or 80, _NARROWEST), _WIDEST)
