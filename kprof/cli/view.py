"""kprof view: watch a run as it goes on, or browse a finished one."""

import argparse
import contextlib
import math
import os
import shlex
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from kprof.cli.report import spare_blas_threads
from kprof.cli.terminal import is_terminal, reader_has_gone, tolerant
from kprof.cli.usage import UsageError, add_traces, complain
from kprof.launcher import process
from kprof.tracefile.read.run import open_run

if TYPE_CHECKING:
    from kprof.analysis.live.follow import LiveAnalysis

LAUNCHER = "_KPROF_LAUNCHER"  # set by `kprof run --live` to its pid
INTERRUPT_STATUS = 10  # asks that launcher to interrupt its program


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_traces(parser)
    add("--plain", action="store_true", help="print lines, as when there is no terminal")
    add(
        "--interval",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="the time between those lines (default: 1)",
    )


def execute(options: argparse.Namespace) -> int:
    open_run(*options.traces)
    spare_blas_threads()
    with contextlib.suppress(OSError, AttributeError):
        os.nice(5)  # where cores are short, the program comes first
    from kprof.analysis.live.follow import LiveAnalysis

    watch, launcher = LiveAnalysis(*options.traces), os.environ.get(LAUNCHER)

    def wanted() -> bool:
        return launcher in (None, str(os.getppid()))

    if not options.plain and is_terminal(sys.stdout):
        return _show(watch, options.traces, launcher is not None, wanted)
    from kprof.live.plain import print_lines

    output = tolerant(sys.stdout)
    print_lines(watch, output, options.interval, lambda: wanted() and not reader_has_gone(output))
    return 0


def _show(
    watch: "LiveAnalysis", traces: list[str], launched: bool, wanted: Callable[[], bool]
) -> int:
    from kprof.live.app import Viewer
    from kprof.live.feed import Feed

    caught: list[int] = []
    for number in process.STOPPING:
        signal.signal(number, lambda number, _: caught.append(number))
    _give_textual_the_terminal()
    with Feed(watch) as feed:
        viewer = Viewer(feed, launched, sys.stdout.encoding, lambda: wanted() and not caught)
        choice = viewer.run(mouse=False)  # so that text can still be selected
    if feed.error:
        raise UsageError(f"the viewer failed with {feed.error!r}; try `kprof report`")
    if watch.running and not (launched or watch.ended):
        complain(
            "the program is still running, and still recorded; "
            f"come back with `kprof view {shlex.join(traces)}`"
        )
    if choice == "interrupt":
        return INTERRUPT_STATUS
    return 128 + caught[0] if caught else viewer.return_code or 0


def _give_textual_the_terminal() -> None:
    """It reads keys from stdin and draws on stderr, and these variables would hide a resize."""
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)
    os.dup2(1, 2)
    if not os.isatty(0):
        os.dup2(1, 0)
        with contextlib.suppress(OSError):  # stdout may be open for writing only
            os.dup2(os.open(os.ttyname(1), os.O_RDWR | os.O_NOCTTY), 0)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
