"""kprof gather: bring home the files that a killed run left on this host's disk."""

import argparse

from kprof.cli.usage import UsageError, complain
from kprof.tracefile.directory import folder, host
from kprof.tracefile.directory.staging import Stage
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.run import open_run


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a trace folder")


def execute(options: argparse.Namespace) -> int:
    contents = folder.scan(options.trace)
    if not (contents.files or contents.manifests or contents.stages):
        raise UsageError(
            f"{options.trace} holds no kprof trace; pass one written by `kprof run -o`"
        )
    parts = [contents, *map(folder.scan, contents.repeats.values())]
    stages = [stage for part in parts for stage in part.stages]
    near = [stage for stage in stages if stage.is_in_reach]
    if any(map(_is_in_use, near)):
        raise UsageError(f"{options.trace} is still being recorded; wait for the program to end")
    count = sum(stage.gather() for stage in near)
    complain(f"gathered {count:,} file{'s' * (count != 1)} on {host.host_name()}")
    far = [stage for stage in stages if stage not in near]
    lost = [stage for stage in far if stage.host == host.host_name()]
    for stage in lost:
        complain(stage.loss)
    if hosts := sorted({stage.host for stage in far if stage not in lost}):
        complain(f"there are more on {', '.join(hosts)}; run this there too")
    return 1 if lost else 0


def _is_in_use(stage: Stage) -> bool:
    """Workers that linger do not count."""
    for path in stage.files():
        try:
            processes = open_run(path).processes
        except TraceError:
            continue
        if any(not process.is_worker and liveness.is_writing(process) for process in processes):
            return True
    return False
