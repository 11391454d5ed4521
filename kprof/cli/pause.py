"""kprof pause: stop recording a running job, until `kprof resume`."""

import argparse
import shlex
from typing import TYPE_CHECKING

from kprof.common.console import print_notice
from kprof.common.units import plural

if TYPE_CHECKING:
    from kprof.launcher.control import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="the folder that the job is recording to")
    parser.epilog = (
        "The program itself runs on. This acts on all of the job's processes on this host, and on "
        "those that it starts during the pause. Reports show the time as paused."
    )


def execute(arguments: argparse.Namespace) -> int:
    from kprof.launcher import control

    outcome = control.pause(arguments.trace)
    print_notice(
        f"paused the recording of {processes_text(outcome)}; the program runs on. To record again, "
        f"run `kprof resume {shlex.quote(arguments.trace)}`"
    )
    if outcome.older_pids:
        from kprof.tracefile.read.run import name_pids

        print_notice(f"an older kprof still records {name_pids(outcome.older_pids)}")
    if outcome.dask_workers:
        print_notice(
            f"recording goes on in {plural(outcome.dask_workers, 'Dask worker')} that the job did "
            "not start; to pause those, call client.run(kprof.pause)"
        )
    if outcome.later_repeats:
        print_notice(
            f"the pause ends with this repeat, so the {plural(outcome.later_repeats, 'repeat')} "
            "after it will be recorded"
        )
    note_other_hosts(outcome)
    return 0


def processes_text(outcome: "Outcome") -> str:
    return plural(outcome.processes, "process", "processes") if outcome.processes else "the job"


def note_other_hosts(outcome: "Outcome") -> None:
    if outcome.other_hosts:
        print_notice(f"the job also runs on {', '.join(outcome.other_hosts)}; run this there too")
