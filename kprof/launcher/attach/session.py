"""The whole of `kprof attach`: start the recording, wait, stop it, and have it reported."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kprof.common.console import print_notice
from kprof.common.units import duration
from kprof.core.options import RecordingOptions, to_environment
from kprof.launcher import signals, supervisor
from kprof.launcher.attach import inject
from kprof.launcher.attach.request import Request
from kprof.launcher.attach.target import Target, already_recorded_error, inspect
from kprof.launcher.errors import LaunchError
from kprof.launcher.heartbeat import Heartbeat
from kprof.launcher.live import AttachedViewer
from kprof.tracefile.directory import staging
from kprof.tracefile.directory.claim import Claim
from kprof.tracefile.directory.pids import is_running
from kprof.tracefile.errors import TraceError

_POLL_SECONDS = 0.01
_MAIN_THREAD_SECONDS = 1.0  # how long the main thread gets to answer, before a second attempt
_MIN_START_SECONDS = 60.0  # a process that has answered still has to import kprof and hook numba


class AttachOptions(NamedTuple):
    """The options of `kprof attach`."""

    recording: RecordingOptions
    #: The trace's path, or None for a new folder that is named after the program.
    output: str | None
    force: bool
    live: bool
    #: The seconds to record for, or None to record until a signal comes.
    duration: float | None
    #: The seconds to wait for the process to run Python code.
    timeout: float


def profile_process(pid: int, options: AttachOptions, report: supervisor.Report) -> None:
    """Record a running process, and call `report`. Raises LaunchError if it cannot be recorded."""
    target = inspect(pid)
    inject.check_possible(target)
    stop_signals: list[int] = []
    # Ctrl-C is not left ignored in a script's background job, since it is the way to stop.
    numbers = {signal.SIGINT, *signals.not_ignored((signal.SIGTERM, signal.SIGHUP))}
    with contextlib.ExitStack() as stack:
        with signals.handling(numbers, stop_signals.append), Request(target) as request:
            session = _Session(target, request, options, stop_signals)
            session.connect()
            _become_owner(target)
            path = options.output or supervisor.default_trace_path(
                target.program_name, options.force
            )
            claim = Claim(path, options.force, "add --force to replace it")
            stack.callback(claim.unlock)
            session.record(claim, path)
        report(claim, path)


def _become_owner(target: Target) -> None:
    """Under sudo, give up root's rights: the trace belongs to the user whose process writes it."""
    if os.geteuid() == 0 and target.user != 0:
        os.setgroups(target.groups)
        os.setgid(target.group)
        os.setuid(target.user)


class _Session:
    """The command's side of the conversation that request.py describes."""

    def __init__(
        self, target: Target, request: Request, options: AttachOptions, stop_signals: list[int]
    ) -> None:
        """`stop_signals` is the list to which the signal handlers append."""
        self._target = target
        self._name = f"process {target.pid}"
        self._request = request
        self._options = options
        self._stop_signals = stop_signals
        self._since_ns = time.monotonic_ns()

    def connect(self) -> None:
        """Make the process take the request, and wait until it is ready to record."""
        timeout = self._options.timeout

        def has_answered() -> bool:
            return bool(self._request.messages()) or not self._is_alive()

        inject.inject(self._target, timeout)
        first_wait = min(timeout, _MAIN_THREAD_SECONDS)
        if not self._wait(has_answered, first_wait) and not self._stop_signals:
            inject.retry_if_main_thread_sleeps(self._target, timeout)
        if not self._wait(has_answered, timeout - first_wait) and not self._stop_signals:
            raise self._not_answering(timeout)
        if problem := self._expect("ready").get("engine_problem"):
            print_notice(f"{self._name} uses the Python engine, as the C engine {problem}")

    def record(self, claim: Claim, path: str) -> None:
        """Record into the claimed trace, which the user knows as `path`, until the end."""
        try:
            claim.stage = staging.begin(claim.folder, claim.rank, self._options.recording.local_dir)
            self._request.send(
                settings={
                    "folder": claim.folder,
                    "claim": claim.rank,
                    "stage": claim.stage.path if claim.stage else "",
                    "variables": to_environment(self._options.recording),
                }
            )
            self._expect("recording")
        except BaseException:
            self._request.stop_recording()
            claim.release()
            raise
        seconds = self._options.duration
        deadline = time.monotonic() + (seconds or math.inf)
        until = f"for {duration(round(seconds * 1e9))}" if seconds else "until Ctrl-C"
        print_notice(f"recording {self._name} {until}")
        heartbeat = Heartbeat(claim)
        heartbeat.beat(time.monotonic_ns())
        heartbeat.start()
        viewer = AttachedViewer(claim, path) if self._options.live else None

        def has_ended() -> bool:
            return not self._request.is_being_served() or bool(viewer and viewer.has_quit())

        with viewer or contextlib.nullcontext():
            self._wait(has_ended, deadline - time.monotonic())
            notice = self._stop()
            heartbeat.stop()
        if notice:  # only now, since the viewer would have erased it
            print_notice(notice)
        # A copy of a file that is still open would never be marked as ended.
        if claim.stage and not self._request.is_being_served():
            try:
                claim.stage.gather()
            except TraceError as error:
                print_notice(str(error))

    def _stop(self) -> str | None:
        """Stop the recording. Return a notice if it did not end in the usual way."""
        self._stop_signals.clear()  # so that a second Ctrl-C ends this wait
        self._request.stop_recording()
        if not self._wait(lambda: not self._request.is_being_served(), self._options.timeout):
            return (
                f"{self._name} is in a long call of compiled code, so the recording stops when "
                "that returns; this is the report so far"
            )
        messages = self._request.messages()
        if "error" in messages:
            return f"the recording did not stop cleanly: {messages.get('detail')}"
        if messages.get("state") != "stopped":
            return f"{self._name} ended during the recording"
        return None

    def _expect(self, state: str) -> dict[str, Any]:
        """Wait for the process to reach `state`, and return its messages. Raises LaunchError."""
        timeout = max(self._options.timeout, _MIN_START_SECONDS)

        def has_answered() -> bool:
            is_served = self._request.is_being_served()  # first, since it answers and then ends
            return not is_served or self._request.messages().get("state") == state

        answered = self._wait(has_answered, timeout)
        messages = self._request.messages()
        if "error" in messages:
            raise self._refusal(messages["error"], str(messages.get("detail")))
        if messages.get("state") == state:
            return messages
        if self._stop_signals:
            raise KeyboardInterrupt
        if answered:
            raise LaunchError(
                f"{self._name} ended before the recording began; for a short program, use "
                "`kprof run`"
            )
        raise self._not_answering(timeout)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Return whether `condition` came true in time, and before any signal to stop."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self._stop_signals or time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _is_alive(self) -> bool:
        return is_running(self._target.pid, self._since_ns)

    def _not_answering(self, seconds: float) -> LaunchError:
        return LaunchError(
            f"{self._name} did not return to the Python interpreter within {seconds:g} s, as it is "
            "in a long call or a wait; give a longer --timeout, or start it with `kprof run`"
        )

    def _refusal(self, cause: str, detail: str) -> LaunchError:
        """Return the error for an "error" message of the process's."""
        install = f"`{detail or self._target.python} -m pip install`"
        if cause == "no-kprof":
            return LaunchError(
                f"kprof is not installed in the Python of {self._name}; install it there, with "
                f"{install}, and attach again"
            )
        if cause == "old-kprof":
            return LaunchError(
                f"the kprof in {self._name} is too old to attach to; upgrade it there, with "
                f"{install}, and start the program again"
            )
        if cause == "recorded":
            return already_recorded_error(self._target.pid, detail)
        return LaunchError(f"{self._name} could not start recording: {detail}")
