"""`kprof run --repeat`: runs the program several times, each into a subfolder of the trace."""

import contextlib
import itertools
import os
import time
from collections.abc import Mapping

from kprof.common.console import print_notice
from kprof.launcher import signals
from kprof.launcher.errors import LaunchError
from kprof.launcher.options import LaunchOptions, Program
from kprof.launcher.process import ProgramHooks
from kprof.launcher.record import record_run
from kprof.tracefile.directory import host, repeats
from kprof.tracefile.directory.claim import Claim

_REFERENCE_NS = 50_000_000  # how long the reference loop is timed for, between two repeats
_REFERENCE_STEPS = 5000  # about 0.2 ms, which is short enough that most passes are not preempted


def check_repeatable(program: Program, options: LaunchOptions) -> None:
    """Raise `LaunchError` if the program cannot be repeated with these options."""
    if options.live:
        raise LaunchError(
            "--live cannot be used with --repeat, because the viewer would disturb the times that "
            "are to be compared; leave one out"
        )
    rank, size = host.rank_and_size()
    if rank or (size is not None and size > 1):
        raise LaunchError(
            "one rank cannot repeat its job; put kprof before the MPI launcher, as in "
            f"`kprof run --repeat {options.repeats} -- mpirun ...`"
        )
    if program.name == "-" and _stdin_offset() is None:
        raise LaunchError("a script from a pipe can be read only once; save it to a file")


class _StopRequest(ProgramHooks):
    """Remembers a signal to stop, which the program may handle and then exit with status 0."""

    signal_number = 0  # 0 until such a signal arrives

    def on_signal(self, number: int) -> None:
        if number in signals.STOP_SIGNALS:
            self.signal_number = number


def record_repeats(
    command: list[str], claim: Claim, options: LaunchOptions, extra_variables: Mapping[str, str]
) -> int:
    """Record the repeats, stopping early if one fails or a signal asks kprof to stop.

    Return the status of the last repeat that ran, or -N if signal N stopped them.
    """
    claim.update(repeats=options.repeats)
    stop = _StopRequest()
    stdin_offset = _stdin_offset()
    # These handlers catch the signals that arrive between repeats.
    with signals.handling(signals.not_ignored(signals.STOP_SIGNALS), stop.on_signal):
        reference_before = _time_reference_loop()
        for number in range(1, options.repeats + 1):
            if stop.signal_number:
                return -stop.signal_number
            print_notice(f"repeat {number} of {options.repeats}")
            if stdin_offset is not None:
                os.lseek(0, stdin_offset, os.SEEK_SET)
            folder = repeats.path_of(claim.folder, number)
            repeat_claim = Claim(folder, force=False, force_hint="remove it", trusted=True)
            try:
                status = record_run(command, repeat_claim, options.recording, extra_variables, stop)
            except LaunchError:
                if number == 1:
                    claim.release()
                raise
            finally:
                repeat_claim.unlock()
            if status:
                return status
            if stop.signal_number:
                repeat_claim.update(interrupted=True)
                return -stop.signal_number
            reference_after = _time_reference_loop()
            times_ns = reference_before + reference_after
            mean_ns = sum(times_ns) // len(times_ns)
            repeat_claim.update(reference={"mean_ns": mean_ns, "min_ns": min(times_ns)})
            reference_before = reference_after
    return 0


def _time_reference_loop() -> list[int]:
    """Run a fixed loop many times, and return the nanoseconds that each pass took.

    The minimum shows how fast a core is, and the mean how busy the machine is. `kprof diff` uses
    them to notice that two recordings were made under different conditions.
    """
    times = [time.perf_counter_ns()]
    while times[-1] - times[0] < _REFERENCE_NS:
        value = 0
        for step in range(_REFERENCE_STEPS):
            value = (value + step) & 0xFF
        times.append(time.perf_counter_ns())
    return [end - start for start, end in itertools.pairwise(times)]


def _stdin_offset() -> int | None:
    """Return the position in stdin if it is a file, which can be rewound for each repeat."""
    with contextlib.suppress(OSError):
        return None if os.isatty(0) else os.lseek(0, 0, os.SEEK_CUR)
    return None
