"""Keeping up with a run that may still go on: its new processes, and which of them have ended."""

import os
import time

from kprof.tracefile.directory import host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.run import Launch, Run, open_run

_PATIENCE_SECONDS = 2.0  # for a launcher to note that its program has started, or ended


class GatheredError(TraceError):
    """Files have moved from a host's own disk into the trace, and can be read again there."""


class Follower:
    def __init__(self, *paths: str) -> None:
        self.run = open_run(*paths)  # of several repeats, it stays with this one
        #: The paths of the files that may still grow.
        self.growing: set[str] = set()
        #: Whether the program has ended. Workers may linger after it.
        self.ended = False
        self._stopped: set[str] = set()
        self._missing_since: dict[int | None, float] = {}
        while True:
            try:
                return self.refresh()
            except GatheredError:
                self.run = open_run(*self.run.paths)

    def refresh(self) -> None:
        """Look again. Raises `TraceError` if the trace has gone."""
        run = self._open()
        awaited = [launch for launch in run.launches if self._goes_on(launch)]
        over = bool(run.launches) and not awaited
        writing = self._writing(run, awaited, over)
        stopped = {process.path for process in run.processes} - writing - self._stopped
        if stopped:
            self._stopped |= stopped
            run = self._open()  # only now are their headers sure to be final
        self.run = run
        self.growing = {process.path for process in run.processes} - self._stopped
        if run.launches:
            self.ended = over
        elif run.processes:
            mains = [process for process in run.processes if not process.is_worker]
            self.ended = self.growing.isdisjoint(p.path for p in mains or run.processes)
        else:
            self.ended = self._has_waited_for(None)

    def _writing(self, run: Run, awaited: list[Launch], over: bool) -> set[str]:
        # Until its launcher has said how it ended, a program counts as running.
        launched = {launch.key for launch in awaited}
        # exec keeps the pid and starts a new file, so only the last file of a pid can grow.
        last = {process.key: process for process in run.processes}
        return {
            process.path
            for key, process in last.items()
            if process.path not in self._stopped
            and not (over and process.host != host.host_name())
            and (key in launched or liveness.is_writing(process))
        }

    def _open(self) -> Run:
        gone = TraceError(f"{self.run.path} was removed or replaced while it was being read")
        try:
            run = open_run(*self.run.paths)
        except TraceError:
            raise gone from None
        paths, homes = {one.path for one in run.processes}, {one.home for one in run.processes}
        absent = [one for one in self.run.processes if one.path not in paths]
        if any(one.home not in homes and not os.path.exists(one.path) for one in absent):
            raise gone
        if any(one.home in homes for one in absent):
            raise GatheredError(f"the files of {self.run.path} were gathered; read it again")
        return run

    def _goes_on(self, launch: Launch) -> bool:
        if launch.end_ns is not None or launch.pid is None:
            return False
        if launch.host != host.host_name():
            return True
        if not liveness.is_here(launch):
            return False
        if liveness.exists(launch.pid, launch.start_ns - launch.shift_ns):
            return True
        return not self._has_waited_for(launch.pid)  # the launcher may have been killed

    def _has_waited_for(self, pid: int | None) -> bool:
        since = self._missing_since.setdefault(pid, time.monotonic())
        return time.monotonic() - since >= _PATIENCE_SECONDS
