"""The times of `kprof pause`, which the fold leaves out of spans as a reader would."""

import contextlib
import json
import os

from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.header import MAX_TIME_NS


class PauseTimes:
    """The pauses of the file with this mapped `header`. `marker` is its host's, or empty."""

    def __init__(self, header: memoryview, marker: bytes) -> None:
        self._flag_and_count = header[pauses.flag_offset(len(header)) :][: fmt.PAUSE_FLAG_SIZE]
        self._log_path = marker and pauses.log_beside(os.fsdecode(marker))
        self._read_at = b""  # the flag and the count when the log was last read
        self._pauses: list[tuple[int, int]] = []  # the start and the end of each, latest first

    def refresh(self) -> None:
        """Read the log, if it may have changed."""
        state = bytes(self._flag_and_count)
        is_paused = bool(state[0])
        if not self._log_path or (state == self._read_at and not is_paused):
            return
        try:
            # As for a reader, a log that is missing or damaged has no pauses.
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
                with open(self._log_path, "rb") as file:
                    entries = json.load(file)["pauses"]
                self._pauses = [
                    (int(start), MAX_TIME_NS if end is None else int(end))
                    for start, end in reversed(entries)
                    if end is not None or is_paused
                ]
            self._read_at = state
        except OSError as error:  # the next fold tries again
            if error.errno is None:  # a signal handler raised it
                raise

    def time_between(self, start_ns: int, end_ns: int) -> int:
        """Return the length of an interval, without its paused parts."""
        length_ns = end_ns - start_ns
        for pause_start_ns, pause_end_ns in self._pauses:
            if pause_end_ns <= start_ns:
                break
            length_ns -= max(min(end_ns, pause_end_ns) - max(start_ns, pause_start_ns), 0)
        return length_ns
