"""kprof run: run a program, record it, and report where its time went."""

import argparse
import functools
import os
import shlex
import sys
from typing import TYPE_CHECKING

from kprof.cli import flags
from kprof.common.console import print_notice
from kprof.launcher import supervisor
from kprof.launcher.options import Program
from kprof.tracefile.directory import host
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.layout import SESSION_NAME

if TYPE_CHECKING:
    from kprof.analysis.schema import SummaryData

# Modules that `print_report` needs, which are imported while the program starts. NumPy is not among
# them: it takes longer than a short program, whose end would then be timed late.
_REPORT_MODULES = (
    "kprof.analysis.summary.headers_only",
    "kprof.cli.report",
    "kprof.report.text.summary",
    # These are for a trace with events. NumPy imports the first four.
    "inspect",
    "pickle",
    "platform",
    "datetime",
    "kprof.analysis.lines.hot_loops",
    "kprof.analysis.findings.compilation",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kprof run [options] (script.py | -m module | -- command) [args]"
    flags.add_launch_options(parser)
    flags.add_program(parser)
    parser.epilog = (
        "Put kprof's options before the program: everything after it is passed to the program. "
        "The report goes to stderr, and kprof exits with the program's status."
    )


def execute(arguments: argparse.Namespace) -> int:
    return run_and_report(flags.program_of(arguments), arguments)


def run_and_report(program: Program, arguments: argparse.Namespace) -> int:
    """Profile a program with the flags of `flags.add_launch_options`. Return its exit status."""
    options = flags.launch_options_of(arguments)
    report = functools.partial(print_report, keep_empty_trace=options.output is not None)
    status = supervisor.profile_program(program, options, report, _REPORT_MODULES)
    if status and not host.rank_and_size()[0]:  # of a job's ranks, only the first
        from kprof.launcher.environments import explain_failure

        explain_failure(program)
    return status


def print_report(claim: Claim, path: str, keep_empty_trace: bool) -> None:
    """Print the report to stderr, and say how to see it again. Remove a trace that is not kept."""
    import glob

    from kprof.analysis.summary.headers_only import summary_from_headers
    from kprof.cli import report, terminal
    from kprof.tracefile.read.run import open_run

    # A trace without events is summarised without NumPy, whose import would take most of the time.
    summary = summary_from_headers(open_run(path))
    if summary is None:
        summary = report.read_summary([path], for_text=True, finish=True)
    keep_trace = keep_empty_trace or not _is_empty(summary)
    if not keep_trace:
        supervisor.discard_trace(claim)
    print(file=sys.stderr)
    terminal.print_report(summary, sys.stderr)
    if not keep_trace:
        return
    print_notice(f"the trace is saved; see it again with `kprof report {shlex.quote(path)}`")
    reported_folder = open_run(path).path  # if there are repeats, the one that was reported
    sessions = glob.glob(os.path.join(glob.escape(reported_folder), SESSION_NAME.format("*")))
    if sessions:
        print_notice(f"for whole call stacks, run `pyinstrument --load {shlex.quote(sessions[0])}`")


def _is_empty(summary: "SummaryData") -> bool:
    return not (
        summary["rows"]
        or summary["marks"]
        or summary["samples"]
        or summary["lines"]
        or summary["functions"]
        or summary["memory"]
        or summary["findings"]
    )
