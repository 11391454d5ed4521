"""Following a run that may still be in progress: which processes are new, and which have ended."""

import os
import time

from kprof.tracefile.directory import host
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.run import Launch, Run, open_run

# How long to wait for a launcher to write in its manifest that its program has started or ended.
_LAUNCHER_TIMEOUT_SECONDS = 2.0


class GatheredError(TraceError):
    """Files have moved from a staging folder into the trace. Open the trace again to read them."""


class Follower:
    """Keeps `run`, `growing` and `ended` up to date for the trace at `paths`; call `refresh`."""

    def __init__(self, *paths: str) -> None:
        self.run = open_run(*paths)  # of several repeats, only the one chosen now is followed
        #: The paths of the files that may still grow.
        self.growing: set[str] = set()
        #: Whether the program has ended. Its workers may still be running.
        self.ended = False
        self._stopped: set[str] = set()  # the paths of the files that are finished
        self._missing_since: dict[int | None, float] = {}  # by pid; see `_has_timed_out`
        while True:  # retry if the files are gathered just now
            try:
                return self.refresh()
            except GatheredError:
                self.run = open_run(*self.run.paths)

    def refresh(self) -> None:
        """Read the headers and manifests again.

        Raises `GatheredError` if files have moved, and `TraceError` if the trace has been removed.
        """
        run = self._reopen()
        running = [launch for launch in run.launches if self._is_running(launch)]
        launches_ended = bool(run.launches) and not running
        writing = self._files_being_written(run, running, launches_ended)
        stopped = {process.path for process in run.processes} - writing - self._stopped
        if stopped:
            self._stopped |= stopped
            run = self._reopen()  # a header is final only if it was read after its writer stopped
        self.run = run
        self.growing = {process.path for process in run.processes} - self._stopped
        if run.launches:
            self.ended = launches_ended
        elif run.processes:
            main_processes = [process for process in run.processes if not process.is_worker]
            self.ended = self.growing.isdisjoint(p.path for p in main_processes or run.processes)
        else:
            self.ended = self._has_timed_out(None)

    def _files_being_written(
        self, run: Run, running: list[Launch], launches_ended: bool
    ) -> set[str]:
        """Return the paths of the files that may still grow, given the `running` launches.

        A process on another host cannot be checked, so it is taken to end with the last launch.
        """
        # Until its launcher has recorded its exit, a program counts as running.
        launched = {launch.key for launch in running}
        # exec keeps the pid and starts a new file, so only the last file of a pid can grow.
        last = {process.key: process for process in run.processes}
        return {
            process.path
            for key, process in last.items()
            if process.path not in self._stopped
            and not (launches_ended and process.host != host.host_name())
            and (key in launched or liveness.is_writing(process))
        }

    def _reopen(self) -> Run:
        """Open the run again, and raise if any of the files seen before has moved or gone."""
        removed = TraceError(f"{self.run.path} was removed or replaced while it was being read")
        try:
            run = open_run(*self.run.paths)
        except TraceError:
            raise removed from None
        paths = {process.path for process in run.processes}
        gathered_paths = {process.gathered_path for process in run.processes}
        absent = [process for process in self.run.processes if process.path not in paths]
        if any(
            process.gathered_path not in gathered_paths and not os.path.exists(process.path)
            for process in absent
        ):
            raise removed
        # A file is also replaced by a copy of it that has more records.
        replaced = gathered_paths | {duplicate.path for duplicate in run.duplicates}
        if any(replaced.intersection((each.path, each.gathered_path)) for each in absent):
            raise GatheredError(f"the files of {self.run.path} were gathered; read it again")
        return run

    def _is_running(self, launch: Launch) -> bool:
        """Whether the program that a launcher started should be treated as still running."""
        if launch.end_ns is not None or launch.pid is None:
            return False
        if launch.host != host.host_name():
            return True
        if not liveness.is_on_this_host(launch):
            return False
        if liveness.is_running(launch.pid, launch.start_ns - launch.shift_ns):
            return True
        return not self._has_timed_out(launch.pid)  # the launcher may have been killed

    def _has_timed_out(self, pid: int | None) -> bool:
        """Whether the timeout has passed since the first call for this `pid`.

        A `pid` of None stands for a program that has not appeared yet.
        """
        since = self._missing_since.setdefault(pid, time.monotonic())
        return time.monotonic() - since >= _LAUNCHER_TIMEOUT_SECONDS
