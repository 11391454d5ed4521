"""Saving the samples as a pyinstrument session, which `pyinstrument --load` opens."""

import contextlib
import json
import os
import shlex
import sys
import time
from collections import defaultdict

from pyinstrument.session import Session

from kprof.common import clock
from kprof.common.console import notify
from kprof.common.files import open_private
from kprof.integrations.sampling.stacks import StackTable
from kprof.tracefile import layout as fmt

_MAX_BRANCHES = 2000  # a branch with less than 1/2000 of the time is merged into its caller


class SessionBuilder:
    """Sums the sampled time of each stack. It keeps no order, so a long run does not enlarge it."""

    def __init__(self, folder: str, token: str) -> None:
        self._path = os.path.join(folder, fmt.SESSION_NAME.format(token))
        self._seconds: defaultdict[int, float] = defaultdict(float)  # by stack id
        self._sample_count = 0
        self._start_unix_time = clock.unix_ns() / 1e9
        self._start_ns = clock.monotonic_ns()
        self._start_cpu_time = time.process_time()

    def add(self, stack_id: int, seconds: float) -> None:
        self._seconds[stack_id] += seconds
        self._sample_count += 1

    def save(self, stacks: StackTable) -> None:
        """Write the session into the trace's folder, unless there are no samples."""
        if not self._sample_count:
            return
        records = [
            (stacks.frames_of(stack_id), seconds)
            for stack_id, seconds in self._without_small_branches(stacks).items()
        ]
        interval = fmt.SAMPLE_INTERVAL_NS / 1e9
        session = Session(
            frame_records=sorted(records),
            start_time=self._start_unix_time,
            duration=(clock.monotonic_ns() - self._start_ns) / 1e9,
            min_interval=interval,
            max_interval=interval,
            sample_count=self._sample_count,
            start_call_stack=[""],  # matches no frame; pyinstrument 5.0 fails on an empty list
            target_description=f"Program: {shlex.join(sys.orig_argv)}",
            cpu_time=time.process_time() - self._start_cpu_time,
            sys_path=[str(entry) for entry in sys.path],
            sys_prefixes=Session.current_sys_prefixes(),
        )
        try:
            with open(self._path, "x", opener=open_private) as file:
                json.dump(session.to_json(), file)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            notify(f"cannot save {self._path}: {error.strerror}; the trace has the samples")

    def _without_small_branches(self, stacks: StackTable) -> dict[int, float]:
        """Return the seconds by stack id, with each very small branch merged into its caller.

        This keeps the file small, since it lists every frame of every stack.
        """
        seconds = self._seconds.copy()
        min_seconds = sum(seconds.values()) / _MAX_BRANCHES
        in_kept_callees: defaultdict[int, float] = defaultdict(float)
        for stack_id in range(max(seconds), 0, -1):  # callees first: a caller has the lower id
            if stack_id in seconds or stack_id in in_kept_callees:
                caller = stacks.caller_of(stack_id)
                total = seconds[stack_id] + in_kept_callees[stack_id]
                if total < min_seconds and caller:
                    seconds[caller] += seconds.pop(stack_id)
                else:
                    in_kept_callees[caller] += total
        return {stack_id: amount for stack_id, amount in seconds.items() if amount}
