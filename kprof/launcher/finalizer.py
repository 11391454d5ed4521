"""Finishing a run in a process of its own, which a kill of kprof's process group does not reach."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from kprof.cli.usage import complain
from kprof.launcher import process
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def keeping(claim: Claim, then: Callable[[], None] | None) -> Iterator[None]:
    """After the block, however this process leaves it, gather the claim's files and call `then`."""
    if not (claim.stage or then):
        yield
        return
    if claim.stage and then:
        claim.update(gathering=True)  # so that no other rank reports before the files are there
    lifeline, held = os.pipe()
    try:
        pid = os.fork()
    except (OSError, AttributeError):
        pid = None
    if pid == 0:
        os.close(held)
        _keep(lifeline, claim, then)
    os.close(lifeline)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.write(held, b".")  # a forked helper may hold the pipe open
        os.close(held)
        if pid is None:
            _finish(claim, then)
        else:
            _wait_for(pid)


def _wait_for(pid: int) -> None:
    # A scheduler takes the end of a task as leave to kill all that the task has left behind.
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        os.waitpid(pid, 0)
    except KeyboardInterrupt:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass  # SIGCHLD is ignored, so the system has reaped it
    finally:
        signal.signal(signal.SIGTERM, previous)


def _keep(lifeline: int, claim: Claim, then: Callable[[], None] | None) -> NoReturn:
    try:
        os.setsid()
        process.outlive()
        # A launcher learns of a rank's death from its descriptors, so hold only the output.
        os.dup2(lifeline, 0)
        os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
        os.read(0, 1)
        if claim.reload():
            _note_end(claim)
            _finish(claim, then)
        else:  # the program never started, or the trace is no longer this run's
            _finish(claim, None)
        sys.stderr.flush()
    finally:
        os._exit(0)


def _note_end(claim: Claim) -> None:
    """If kprof was killed, the program's status is lost, and the program may even run on."""
    facts = claim.manifest
    if "end_ns" in facts:
        return
    while "pid" in facts and liveness.exists(facts["pid"], facts["start_ns"]):
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(TraceError):
        if claim.reload():
            claim.update(end_ns=time.monotonic_ns(), **claim.count_files())


def _finish(claim: Claim, then: Callable[[], None] | None) -> None:
    try:
        if claim.stage:
            claim.stage.gather()
    except TraceError as error:
        complain(str(error))
    if then:
        if claim.stage and claim.reload():
            claim.update(gathering=False)
        then()
