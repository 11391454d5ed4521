"""kprof resume: record a job again, after `kprof pause`."""

import argparse

from kprof.cli.pause import note_other_hosts, processes_text
from kprof.common.console import print_notice
from kprof.common.units import duration


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="the folder that the job is recording to")
    parser.epilog = "A process that has called kprof.pause() stays paused until its kprof.resume()."


def execute(arguments: argparse.Namespace) -> int:
    from kprof.launcher import control

    outcome = control.resume(arguments.trace)
    after = f", after {duration(outcome.paused_ns)}" if outcome.paused_ns else ""
    print_notice(f"resumed the recording of {processes_text(outcome)}{after}")
    note_other_hosts(outcome)
    return 0
