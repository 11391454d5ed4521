"""`kprof run --repeat`: one run after another."""

import argparse
import contextlib
import itertools
import os
import signal
import time

from kprof.cli.usage import UsageError, complain
from kprof.launcher import process
from kprof.launcher import record as launch
from kprof.tracefile.directory import host, repeats
from kprof.tracefile.directory.claim import Claim

_REFERENCE_SECONDS = 0.05
_REFERENCE_STEPS = 5000  # about 0.2 ms, so that most pieces run without an interruption


def check(options: argparse.Namespace) -> None:
    if options.repeat == 1:
        return
    if options.live:
        raise UsageError(
            "--live cannot go with --repeat, as the viewer would disturb the times to be compared; "
            "leave one out"
        )
    rank, size = host.rank_and_size()
    if rank or (size or 1) > 1:
        raise UsageError(
            "one rank cannot repeat its job; put kprof outside the launcher, as in "
            f"`kprof run --repeat {options.repeat} -- mpirun ...`"
        )
    if options.program[:1] == ["-"] and _stdin_offset() is None:
        raise UsageError("a script from a pipe can be read only once; save it to a file")


class _Stopper(process.Companion):
    """Notes a request to stop, even if the program takes it calmly and ends with status 0."""

    signal_number = 0

    def signalled(self, number: int) -> None:
        if number in process.STOPPING:
            self.signal_number = number

    def between_repeats(self) -> contextlib.AbstractContextManager[None]:
        heeded = [n for n in process.STOPPING if signal.getsignal(n) != signal.SIG_IGN]
        return process.handling(heeded, self.signalled)


def record(
    command: list[str], claim: Claim, options: argparse.Namespace, variables: dict[str, str]
) -> int:
    """Run the repeats until one fails. Return the last one's status, as `child.run` does."""
    claim.update(repeats=options.repeat)
    stopper, offset, status = _Stopper(), _stdin_offset(), 0
    with stopper.between_repeats():
        before = _time_reference()
        for number in range(1, options.repeat + 1):
            if stopper.signal_number:
                return -stopper.signal_number
            with contextlib.suppress(OSError):
                complain(f"repeat {number} of {options.repeat}")
            if offset is not None:
                os.lseek(0, offset, os.SEEK_SET)
            own = Claim(repeats.path_of(claim.folder, number), False, "remove it", known=True)
            try:
                status = launch.record(command, own, options, variables, stopper)
            except UsageError:
                if number == 1:
                    claim.release()
                raise
            if stopper.signal_number and not status:
                own.update(interrupted=True)
            if status or stopper.signal_number:
                return status or -stopper.signal_number
            after = _time_reference()
            pieces, before = before + after, after
            own.update(reference={"mean_ns": sum(pieces) // len(pieces), "min_ns": min(pieces)})
    return status


def _time_reference() -> list[int]:
    """Time pieces of fixed work. Their least says how fast a core is, and their mean how busy."""
    times = [time.perf_counter_ns()]
    while times[-1] - times[0] < _REFERENCE_SECONDS * 1e9:
        value = 0
        for step in range(_REFERENCE_STEPS):
            value = (value + step) & 0xFF
        times.append(time.perf_counter_ns())
    return [end - start for start, end in itertools.pairwise(times)]


def _stdin_offset() -> int | None:
    """Return where stdin stands, if it is a file that each repeat can read from there."""
    with contextlib.suppress(OSError):
        return None if os.isatty(0) else os.lseek(0, 0, os.SEEK_CUR)
    return None
