"""The finalizer: a process that completes the trace even if kprof's process group is killed.

It is forked before the program starts, and waits in a session of its own. When the launcher has
finished or has been killed, it moves the files from the staging folder into the trace, and, for
one rank of a larger job, runs the report.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from kprof.common.console import print_notice
from kprof.launcher import signals
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError

_POLL_SECONDS = 0.05
_MAX_DESCRIPTOR = 1 << 16  # the system's limit can be a billion, which takes too long to close


@contextlib.contextmanager
def finalizing(claim: Claim, report: Callable[[], None] | None) -> Iterator[None]:
    """Gather the claim's staged files and call `report` after the block, even if it is killed.

    No process is forked if there is nothing to do. If `fork` fails, this process does the work.
    """
    if not (claim.stage or report):
        yield
        return
    if claim.stage and report:
        claim.update(gathering=True)  # so that no other rank reports before the files are gathered
    wake_read, wake_write = os.pipe()
    try:
        pid = os.fork()
    except (OSError, AttributeError):
        pid = None
    if pid == 0:
        os.close(wake_write)
        _run_finalizer(wake_read, claim, report)
    os.close(wake_read)
    try:
        yield
    finally:
        # Closing the pipe is not enough, because another forked helper may hold it open.
        with contextlib.suppress(OSError):
            os.write(wake_write, b".")
        os.close(wake_write)
        if pid is None:
            _gather_and_report(claim, report)
        else:
            _wait_for_finalizer(pid)


def _wait_for_finalizer(pid: int) -> None:
    """Wait for the finalizer to end. Ctrl-C kills it, and SIGTERM is ignored."""
    # If the launcher exited first, a scheduler would kill the finalizer as a leftover of the task.
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        os.waitpid(pid, 0)
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # SIGCHLD is ignored, so the system has already reaped the finalizer
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _run_finalizer(wake_read: int, claim: Claim, report: Callable[[], None] | None) -> NoReturn:
    """In the forked child: wait until the launcher writes to the pipe or dies, then finalize."""
    try:
        os.setsid()
        signals.ignore_job_signals()
        # An MPI launcher detects a rank's death when the rank's descriptors close, so close all
        # but stdout and stderr. The pipe replaces stdin.
        os.dup2(wake_read, 0)
        os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), _MAX_DESCRIPTOR))
        os.read(0, 1)
        if claim.reload():
            _save_end_time(claim)
            _gather_and_report(claim, report)
        else:  # the program never started, or another run has replaced the trace
            _gather_and_report(claim, None)
        sys.stderr.flush()
    finally:
        os._exit(0)


def _save_end_time(claim: Claim) -> None:
    """Write the program's end time to the manifest, if the launcher was killed before it could.

    The program may still be running then, so this waits for it. Its exit status is lost.
    """
    manifest = claim.manifest
    if "end_ns" in manifest:
        return
    from kprof.tracefile.read import liveness

    while "pid" in manifest and liveness.is_running(manifest["pid"], manifest["start_ns"]):
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(TraceError):
        if claim.reload():
            claim.update(end_ns=time.monotonic_ns(), **claim.count_files())


def _gather_and_report(claim: Claim, report: Callable[[], None] | None) -> None:
    try:
        if claim.stage:
            claim.stage.gather()
    except TraceError as error:
        print_notice(str(error))
    if report:
        if claim.stage and claim.reload():
            claim.update(gathering=False)
        report()
