"""kprof attach: record a Python process that is already running."""

import argparse
import functools

from kprof.cli import flags, run, times
from kprof.core import options

_DEFAULT_TIMEOUT_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("pid", type=flags.positive_int, metavar="PID", help="the id of the process")
    flags.add_trace_options(parser)
    add(
        "--duration",
        type=times.parse_seconds,
        metavar="SECONDS",
        help="stop recording after this long, such as 30 or 5min (default: at Ctrl-C, or when the "
        "process ends)",
    )
    add(
        "--timeout",
        type=times.parse_seconds,
        default=_DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long to wait for the process to return to the Python interpreter "
        f"(default: {_DEFAULT_TIMEOUT_SECONDS})",
    )
    options.add_flags(parser, options.ATTACH, argparse.ArgumentTypeError)
    parser.epilog = (
        "kprof must be installed in the process's Python, and before Python 3.14 so must gdb. The "
        "report goes to stderr, and the process runs on."
    )


def execute(arguments: argparse.Namespace) -> int:
    from kprof.launcher.attach import session

    attach_options = session.AttachOptions(
        recording=options.from_flags(arguments, options.ATTACH),
        output=arguments.output,
        force=arguments.force,
        live=arguments.live,
        duration=arguments.duration,
        timeout=arguments.timeout,
    )
    report = functools.partial(run.print_report, keep_empty_trace=arguments.output is not None)
    session.profile_process(arguments.pid, attach_options, report)
    return 0
