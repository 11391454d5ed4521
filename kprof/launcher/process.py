"""Running the program so that neither it nor kprof's caller notices that kprof is in between.

The program inherits kprof's streams and descriptors, and receives each signal once. kprof then
exits with the program's status, or dies by the same signal.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from kprof.launcher import signals

# A terminal sends these to the program too, and a forwarded copy would interrupt its clean-up.
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class ProgramHooks:
    """Callbacks for work that accompanies the program, such as the live viewer.

    This base class does nothing. `record_run` enters it before the program starts.
    `streams` maps 0 (stdin), 1 (stdout) or 2 (stderr) to the descriptor that the program gets in
    its place.
    """

    def __init__(self, streams: Mapping[int, int] | None = None) -> None:
        self.streams = streams or {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Called after the program has ended and its exit status is in the manifest."""

    def on_start(self, pid: int) -> None:
        """Called after the program has started and its pid is in the manifest."""

    def on_signal(self, number: int) -> None:
        """Called when kprof receives a signal. The program receives it too."""


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    save_pid: Callable[[int], None],
    hooks: ProgramHooks,
) -> int:
    """Run a command until it ends, forwarding signals to it.

    `save_pid` is called with the program's pid, before `hooks.on_start`.
    Return the exit status, or -N if signal N killed the program.
    """
    program: subprocess.Popen[bytes] | None = None
    detector: signals.GroupSignalDetector | None = None
    signals_before_start: list[int] = []

    def forward(number: int) -> None:
        hooks.on_signal(number)
        if program is None:
            signals_before_start.append(number)
        elif number in _FORWARDED_SIGNALS and not (detector and detector.was_sent_to_group(number)):
            program.send_signal(number)

    try:
        with signals.handling(signals.not_ignored(_TERMINAL_SIGNALS + _FORWARDED_SIGNALS), forward):
            if hasattr(os, "fork"):
                detector = signals.GroupSignalDetector()
            program = subprocess.Popen(
                command,
                env=environment,
                close_fds=False,
                stdin=hooks.streams.get(0),
                stdout=hooks.streams.get(1),
                stderr=hooks.streams.get(2),
            )
            for number in signals_before_start:
                program.send_signal(number)
            save_pid(program.pid)
            hooks.on_start(program.pid)
            return program.wait()
    finally:
        if detector:
            detector.close()


def propagate_status(status: int) -> int:
    """Return the exit status for kprof, given the program's status from `run`.

    If a signal killed the program, kill this process with the same signal instead.
    """
    if status >= 0:
        return status
    import resource

    number = -status
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.flush()
    # kprof's core dump would overwrite the program's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return signals.SIGNAL_STATUS_BASE + number
