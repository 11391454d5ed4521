"""How much of a process's time lay inside at least one span, on any of its tracks."""

import numpy as np

from kprof.tracefile import layout as fmt
from kprof.tracefile.accelerator import scan
from kprof.tracefile.batch import Column

_STEP = np.zeros(256, np.int64)
_STEP[[fmt.BEGIN, fmt.SECTION_START]] = 1
_STEP[[fmt.END, fmt.SECTION_STOP]] = -1


class Coverage:
    def __init__(self, start_ns: int, paused: bool) -> None:
        self.covered_ns = 0
        self.paused_ns = 0  # and not covered
        self.last_ns = start_ns
        self._open = 0
        self.paused = paused

    def add(self, kinds: Column, times: Column) -> None:
        """Take the next records, in time order."""
        if not scan:
            self._add_columns(kinds, times)
            return
        covered_ns, paused_ns, self._open, self.last_ns, self.paused = scan.cover(
            kinds, np.ascontiguousarray(times), self._open, self.last_ns, self.paused
        )
        self.covered_ns += covered_ns
        self.paused_ns += paused_ns

    def _add_columns(self, kinds: Column, times: Column) -> None:
        if times[0] < self.last_ns:  # a follower can meet a record that a thread published late
            times = times.clip(self.last_ns)
        steps = _STEP[kinds]
        after = steps.cumsum() + self._open
        gaps = np.diff(times, prepend=self.last_ns)
        covered = after > steps  # something was open just before the record
        self.covered_ns += int(gaps.dot(covered))
        self._open, self.last_ns = int(after[-1]), int(times[-1])

        switches = np.flatnonzero((kinds == fmt.PAUSE) | (kinds == fmt.RESUME))
        if self.paused or len(switches):
            states = np.append(self.paused, kinds[switches] == fmt.PAUSE)
            paused = np.repeat(states, np.diff(switches + 1, prepend=0, append=len(kinds)))
            self.paused_ns += int(gaps.dot(paused & ~covered))
            self.paused = bool(states[-1])

    def finish(self, end_ns: int) -> None:
        self.add(np.zeros(1, np.uint8), np.array([end_ns]))
