"""The samples as a session that pyinstrument's own renderers open."""

import contextlib
import json
import os
import shlex
import sys
import time
from collections import defaultdict

from pyinstrument.session import Session

from kprof.common.files import private
from kprof.core.notices import notify
from kprof.integrations.sampling.stacks import Stacks
from kprof.tracefile import layout as fmt

_MOST_BRANCHES = 2000


class SessionLog:
    """Time by stack. It keeps no order, so that its size does not follow the run's length."""

    def __init__(self, folder: str, token: str) -> None:
        self.pid = os.getpid()
        self._path = os.path.join(folder, fmt.SESSION_NAME.format(token))
        self._seconds: defaultdict[int, float] = defaultdict(float)
        self._count = 0
        self._began = time.time(), time.perf_counter(), time.process_time()

    def add(self, stack: int, seconds: float) -> None:
        self._seconds[stack] += seconds
        self._count += 1

    def save(self, stacks: Stacks) -> None:
        if not self._count:
            return
        records = [(stacks.frames_of(n), seconds) for n, seconds in self._folded(stacks).items()]
        interval = fmt.SAMPLE_INTERVAL_NS / 1e9
        session = Session(
            frame_records=sorted(records),
            start_time=self._began[0],
            duration=time.perf_counter() - self._began[1],
            min_interval=interval,
            max_interval=interval,
            sample_count=self._count,
            start_call_stack=[""],  # matches no frame; pyinstrument 5.0 fails on an empty one
            target_description=f"Program: {shlex.join(sys.orig_argv)}",
            cpu_time=time.process_time() - self._began[2],
            sys_path=[str(entry) for entry in sys.path],
            sys_prefixes=Session.current_sys_prefixes(),
        )
        try:
            with open(self._path, "x", opener=private) as file:
                json.dump(session.to_json(), file)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            notify(f"cannot save {self._path}: {error.strerror}; the trace has the samples")

    def _folded(self, stacks: Stacks) -> dict[int, float]:
        """Count each branch too small to see for its caller. A file spells out every stack."""
        seconds = self._seconds.copy()
        least = sum(seconds.values()) / _MOST_BRANCHES
        below: defaultdict[int, float] = defaultdict(float)  # in the branches that are kept
        for number in range(max(seconds), 0, -1):  # a caller's number is the lower
            if number in seconds or number in below:
                caller, total = stacks.caller_of(number), seconds[number] + below[number]
                if total < least and caller:
                    seconds[caller] += seconds.pop(number)
                else:
                    below[caller] += total
        return {number: amount for number, amount in seconds.items() if amount}
