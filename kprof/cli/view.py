"""kprof view: watch a run as it happens, or browse a finished one."""

import argparse
import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from kprof.cli import flags, times
from kprof.cli.report import limit_blas_threads
from kprof.cli.terminal import escaping_stdout, is_broken_pipe
from kprof.cli.usage import UsageError
from kprof.common.console import is_terminal, print_notice
from kprof.launcher import signals
from kprof.launcher.live import ATTACHED_VARIABLE, INTERRUPT_STATUS, LAUNCHER_PID_VARIABLE
from kprof.live.loading import loading_line, loading_text

if TYPE_CHECKING:
    from kprof.analysis.live.follow import LiveAnalysis
    from kprof.tracefile.read.run import Run

_NICENESS = 5  # when cores are short, the profiled program has priority over the viewer


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_traces(parser)
    parser.add_argument(
        "--plain",
        action="store_true",
        help="print lines of progress instead of the full-screen viewer (the default if stdout is "
        "not a terminal)",
    )
    parser.add_argument(
        "--interval",
        type=times.parse_seconds,
        default=1.0,
        metavar="SECONDS",
        help="the time between lines of progress (default: 1)",
    )


def execute(arguments: argparse.Namespace) -> int:
    traces = flags.select_repeats(arguments.traces, following=True)
    run = flags.open_traces(traces)  # so that a bad path is reported before the slow imports
    launcher_pid = os.environ.get(LAUNCHER_PID_VARIABLE)  # set under `--live`

    def keep_running() -> bool:
        """A viewer that the launcher started must end if the launcher is killed."""
        return launcher_pid is None or launcher_pid == str(os.getppid())

    if not arguments.plain and is_terminal(sys.stdout):
        return _run_full_screen(run, traces, launcher_pid is not None, keep_running)
    output = escaping_stdout()
    if launcher_pid is not None:
        output.write(f"{loading_text(run)}\n")  # in one write, as the program shares this stream
        output.flush()
    analysis = _load_analysis(traces)
    from kprof.live.plain import print_lines

    print_lines(
        analysis, output, arguments.interval, lambda: keep_running() and not is_broken_pipe(output)
    )
    return 0


def _load_analysis(traces: list[str]) -> "LiveAnalysis":
    """Lower this process's priority, and then import the analysis, which is slow."""
    limit_blas_threads()
    with contextlib.suppress(OSError, AttributeError):
        os.nice(_NICENESS)
    from kprof.analysis.live.follow import LiveAnalysis

    return LiveAnalysis(*traces)


def _run_full_screen(
    run: "Run", traces: list[str], has_launcher: bool, keep_running: Callable[[], bool]
) -> int:
    """Run the full-screen viewer until the user quits, a signal comes or `keep_running` is false.

    Return the exit status. `has_launcher` says that a command with `--live` started this process.
    """
    with loading_line(run, sys.stdout):
        analysis = _load_analysis(traces)
        from kprof.live.app import Viewer
        from kprof.live.feed import Feed

        feed = Feed(analysis)

    # The viewer polls for these, so that it can restore the terminal before the process ends.
    received_signals: list[int] = []
    for number in signals.STOP_SIGNALS:
        signal.signal(number, lambda received, _: received_signals.append(received))
    _connect_textual_to_terminal()
    owns_program = has_launcher and ATTACHED_VARIABLE not in os.environ
    with feed:
        viewer = Viewer(
            feed, owns_program, sys.stdout.encoding, lambda: keep_running() and not received_signals
        )
        choice = viewer.run(mouse=False)  # so that the user can still select text
    if feed.error:
        raise UsageError(f"the viewer failed with {feed.error!r}; try `kprof report`")
    if analysis.running and not (has_launcher or analysis.ended):
        print_notice(
            "the program is still running, and still recorded; "
            f"come back with `kprof view {shlex.join(traces)}`"
        )
    if choice == "interrupt":
        return INTERRUPT_STATUS
    if received_signals:
        return signals.SIGNAL_STATUS_BASE + received_signals[0]
    return viewer.return_code or 0


def _connect_textual_to_terminal() -> None:
    """Textual reads keys from stdin and draws on stderr, so point both at stdout's terminal."""
    for name in ("COLUMNS", "LINES"):  # with these set, Textual would not notice a resize
        os.environ.pop(name, None)
    os.dup2(1, 2)
    if not os.isatty(0):
        os.dup2(1, 0)
        with contextlib.suppress(OSError):  # open it again, since stdout may be write-only
            os.dup2(os.open(os.ttyname(1), os.O_RDWR | os.O_NOCTTY), 0)
