"""One report for a job whose ranks each run under a `kprof run` of their own."""

import shlex
import signal
import sys
import time
from collections.abc import Callable

from kprof.cli.usage import complain
from kprof.tracefile import job
from kprof.tracefile.claim import Claim

_LINGER_SECONDS = 2.0


def report_if_last(claim: Claim, path: str, force: bool, report: Callable[[], None]) -> None:
    """Call it once the rank's end is in its manifest."""
    standing, status = job.standing(claim), claim.manifest.get("exit_status")
    again = f"`kprof report {shlex.quote(path)}`"
    if standing.is_over and job.take_report(claim, standing, force):
        try:
            report()
            sys.stderr.flush()
        finally:
            job.is_first(claim, "printed")
        return
    if status and not standing.is_over and job.is_first(claim, "failure"):
        how = f"exit status {status}" if status > 0 else f"signal {-status}"
        complain(f"rank {claim.rank} ended with {how}; if no report follows, use {again}")
    elif standing.is_early and job.is_first(claim, "early"):
        complain(
            f"{standing.absent:,} of the {claim.size:,} ranks have not started, and the last to "
            f"end will report; if they do not run kprof, use {again}"
        )
    # Open MPI leaves a second between SIGTERM and SIGKILL, but cuts it short when a rank exits.
    deadline = time.monotonic() + _LINGER_SECONDS * (status == -signal.SIGTERM)
    while time.monotonic() < deadline and not job.has_happened(claim, "printed"):
        time.sleep(0.02)
