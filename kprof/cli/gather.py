"""kprof gather: collect a killed run's files, and finish its trace."""

import argparse
import contextlib

from kprof.cli.report import limit_blas_threads
from kprof.cli.usage import UsageError
from kprof.common.console import print_notice
from kprof.common.units import plural
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.staging import StagingFolder
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.run import open_run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a trace folder")
    parser.epilog = (
        "With --local-dir, or on a network file system, each host records to its own disk, and "
        "the files are moved into the trace when the run ends. If a kill prevented that, run this "
        "command on each host. It also saves the names of the sampled library functions in the "
        "trace, so that other machines can show them."
    )


def execute(arguments: argparse.Namespace) -> int:
    """Return 1 if some of this host's files no longer exist."""
    trace = arguments.trace
    contents = folder.scan(trace)
    if not (contents.files or contents.manifests or contents.stages):
        raise UsageError(f"{trace} holds no kprof trace; pass one written by `kprof run -o`")
    stages = list(contents.stages)
    for repeat_folder in contents.repeats.values():
        stages += folder.scan(repeat_folder).stages
    reachable = [stage for stage in stages if stage.is_accessible]
    unreachable = [stage for stage in stages if stage not in reachable]
    if any(map(_is_being_recorded, reachable)):
        raise UsageError(f"{trace} is still being recorded; wait for the program to end")

    this_host = host.host_name()
    count = sum(stage.gather() for stage in reachable)
    print_notice(f"gathered {plural(count, 'file')} on {this_host}")
    _finish(trace)
    lost = [stage for stage in unreachable if stage.host == this_host]
    for stage in lost:
        print_notice(stage.lost_message)
    other_hosts = sorted({stage.host for stage in unreachable} - {this_host})
    if other_hosts:
        print_notice(f"there are more on {', '.join(other_hosts)}; run this there too")
    return 1 if lost else 0


def _finish(trace: str) -> None:
    """Save the trace's symbols and pyinstrument sessions, which a killed run has not done."""
    limit_blas_threads()
    from kprof.report.finish import finish_trace

    with contextlib.suppress(TraceError):  # the files may all be on other hosts, or lost
        finish_trace(trace)


def _is_being_recorded(stage: StagingFolder) -> bool:
    """Return whether a main process still writes to the staging folder.

    Workers do not count, because they can outlive the program.
    """
    for path in stage.files():
        try:
            processes = open_run(path).processes
        except TraceError:
            continue
        if any(not process.is_worker and liveness.is_writing(process) for process in processes):
            return True
    return False
