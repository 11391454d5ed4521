"""Choosing one repeat of a trace, for the commands that show a single run."""

import shlex

from kprof.cli.usage import complain
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read.run import open_run


def one_run_each(traces: list[str], following: bool) -> list[str]:
    """Return the path of one run for each trace. Of a repeated trace, say which that is."""
    return [_one_run(trace, following) for trace in dict.fromkeys(traces)]


def _one_run(trace: str, following: bool) -> str:
    try:
        found = open_run(trace).series
    except TraceError:
        return trace  # the command will say so, after it has checked its own options
    if found is None:
        return trace
    last = found.repeats[-1]
    chosen = last if following and last.wall_ns is None else found.shown
    which = "the median by wall time" if chosen.exit_status == 0 else "the latest"
    complain(
        f"this is repeat {chosen.number} of {found.planned}, {which}; for another, name its "
        f"folder, as in {shlex.quote(found.repeats[0].path)}"
    )
    return chosen.path
