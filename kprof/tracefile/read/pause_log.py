"""The log of a host's pauses from outside: when `kprof pause` and `kprof resume` were run.

    {"kprof_format": 1, "host": ..., "clock_domain": ..., "pauses": [[START, END], [START, null]]}

The times are on the host's monotonic clock. See kprof/tracefile/pauses.py for the other files.
"""

import contextlib
import json
import os
import re
from typing import NamedTuple

from kprof.common.files import open_private
from kprof.tracefile import layout as fmt
from kprof.tracefile import pauses
from kprof.tracefile.directory.folder import read_manifest
from kprof.tracefile.header import MAX_TIME_NS, Header, get_typed

#: The start and the end of each pause, in order. One that has not ended lasts until MAX_TIME_NS.
Pauses = tuple[tuple[int, int], ...]


class PauseLog(NamedTuple):
    host: str
    clock_domain: str
    pauses: Pauses = ()

    @property
    def is_open(self) -> bool:
        """Whether its last pause has not ended."""
        return bool(self.pauses) and self.pauses[-1][1] == MAX_TIME_NS

    def with_pause(self, start_ns: int) -> "PauseLog":
        return self._replace(pauses=(*self.pauses, (start_ns, MAX_TIME_NS)))

    def with_resume(self, end_ns: int) -> "PauseLog":
        """Return the log with its last pause ended, if that had not ended yet."""
        if not self.is_open:
            return self
        start_ns = self.pauses[-1][0]
        return self._replace(pauses=(*self.pauses[:-1], (start_ns, max(end_ns, start_ns))))

    def pauses_of(self, header: Header) -> Pauses:
        """Return the pauses that apply to a trace file."""
        origin = header.meta.get("host"), header.meta.get("clock_domain")
        if header.pause_flag is None or origin != (self.host, self.clock_domain):
            return ()
        # Without the flag, the process ended before the pause, or belongs to a later job.
        return self.pauses[:-1] if self.is_open and not header.pause_flag else self.pauses

    def write(self, path: str) -> None:
        """Replace the log at `path` atomically."""
        times = [[start, None if end == MAX_TIME_NS else end] for start, end in self.pauses]
        data = {"kprof_format": fmt.VERSION, **self._asdict(), "pauses": times}
        with open(f"{path}.new", "w", opener=open_private) as file:
            json.dump(data, file)
        os.replace(f"{path}.new", path)


def read_log(path: str) -> PauseLog | None:
    """Return the log at `path`, or None if there is none, or it is damaged."""
    data = read_manifest(path) if os.path.isfile(path) else None
    if data is None or not isinstance(entries := data.get("pauses"), list):
        return None
    if not all(isinstance(entry, list) and len(entry) == 2 for entry in entries):
        return None
    times = [MAX_TIME_NS if time is None else time for entry in entries for time in entry]
    if any(type(time) is not int for time in times):
        return None
    if [0, *times, MAX_TIME_NS] != sorted([0, *times, MAX_TIME_NS]):
        return None
    host, clock_domain = (get_typed(data, key, str) or "" for key in ("host", "clock_domain"))
    return PauseLog(host, clock_domain, tuple(zip(times[::2], times[1::2], strict=True)))


def read_logs(folder: str) -> list[PauseLog]:
    """Return the logs of all hosts in a trace folder."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(folder) if re.fullmatch(pauses.LOG_NAME, name)]
    return [log for name in sorted(names) if (log := read_log(os.path.join(folder, name)))]
