"""The report's analysis, run incrementally on a trace that may still be growing."""

import contextlib
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator

from kprof.analysis.aggregate.file_pass import FilePass, ProcessResult
from kprof.analysis.aggregate.rolling import RecentHistory
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.live.folded import FoldedFile
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import ProcessMonitor, is_event
from kprof.analysis.memory.ledger import History
from kprof.analysis.parallel.map_reduce import history_start_ns, keep_freed_memory
from kprof.analysis.summary.build import build_summary
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import OvertakenError, TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.follow import Follower, GatheredError
from kprof.tracefile.read.present import still_left_running
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process, Run, exit_times

# A busy program is always a little ahead of the analysis, so a smaller backlog is not shown.
_MIN_BACKLOG_BYTES = 32 << 20


class LiveAnalysis:
    """Follows the traces at `paths`. Call `read` to add new records before each snapshot."""

    def __init__(self, *paths: str) -> None:
        keep_freed_memory()
        self._restart(*paths)
        # The round of reading that is in progress, or None if the last one caught up.
        self._round: Iterator[None] | None = self._read_round()

    def _restart(self, *paths: str) -> None:
        """Forget everything that has been read, and follow `paths` from their beginning."""
        self._follower = Follower(*paths)
        self._recent = RecentHistory()
        self._totals = Totals(self._recent)
        self._history_from_ns = history_start_ns(self._follower.run)
        # The next four are by the path of a file. Each file is in one of the first two.
        self._monitors: dict[str, ProcessMonitor] = {}
        self._folded: dict[str, FoldedFile] = {}
        self._finished: dict[str, ProcessResult] = {}
        self._read_up_to_ns: dict[str, int | None] = {}  # on the trace's clock
        self._event_count = 0
        self._bytes_read = 0
        self._ended = False
        self._error: str | None = None  # why the trace cannot be followed any further

    @property
    def running(self) -> bool:
        """Whether the program was running when last checked. If not, much may still be unread."""
        return not self._follower.ended

    @property
    def ended(self) -> bool:
        """Whether the program has ended and been read to its end, or cannot be read any further."""
        return self._ended or bool(self._error)

    @property
    def done(self) -> bool:
        """Whether there will never be more to read, even from a worker that is left behind."""
        return bool(self._error) or (self._ended and not self._follower.growing)

    def read(self, seconds: float = float("inf")) -> bool:
        """Read new records for at most about `seconds`. Return whether that was enough for all."""
        deadline = time.monotonic() + seconds
        if self._round is None:
            self._round = self._read_round()
        for _ in self._round:
            if time.monotonic() > deadline:
                return False
        self._round = None
        return True

    def _read_round(self) -> Iterator[None]:
        """Read what is new in each file, yielding after each batch so that `read` can stop."""
        try:
            try:
                self._follower.refresh()
            except GatheredError:  # the files have moved from their staging folder to the trace
                self._restart(*self._follower.run.paths)
            if self._has_begun_to_fold():
                self._restart(*self._follower.run.paths)
        except TraceError as error:
            self._error = str(error)
            return
        follower = self._follower
        exits = exit_times(follower.run)
        for process in follower.run.processes:
            if process.path in self._finished:
                continue
            read = self._read_folded_file if process.header.is_folded else self._read_file
            # A file that has just begun to fold is left until the next round, which restarts.
            with contextlib.suppress(OvertakenError):
                yield from read(process, process.path in follower.growing, exits.get(process.path))
        self._ended = follower.ended

    def _has_begun_to_fold(self) -> bool:
        """Whether a file has been folded since the run was read in a way that needs it whole."""
        run = self._follower.run
        return history_start_ns(run) != self._history_from_ns or any(
            process.header.is_folded and process.path in self._monitors for process in run.processes
        )

    def _read_file(self, process: Process, growing: bool, exit_ns: int | None) -> Iterator[None]:
        began_ns = liveness.now_ns(process)
        monitor = self._monitor_of(process)
        file_pass = monitor.file_pass
        for batch in file_pass.reader.batches(on_progress=self._count_bytes, growing=growing):
            monitor.add(batch)
            times = batch.time[is_event(batch)]
            self._recent.add_events(times)
            self._event_count += len(times)
            yield
        self._read_up_to_ns[process.path] = began_ns
        if not growing:
            self._finished[process.path] = file_pass.finish(exit_ns)

    def _read_folded_file(
        self, process: Process, growing: bool, exit_ns: int | None
    ) -> Iterator[None]:
        began_ns = liveness.now_ns(process)
        file = self._folded_file_of(process)
        self._read_up_to_ns[process.path] = None  # it may go back to a checkpoint
        yield from file.read(process, growing)
        now_ns = None if file.is_overtaken or not growing else began_ns
        self._read_up_to_ns[process.path] = now_ns
        file.update_rates(self._recent, self._totals.tree, now_ns)
        if not growing:
            self._finished[process.path] = file.finish(self._totals, exit_ns)

    def _folded_file_of(self, process: Process) -> FoldedFile:
        if process.path not in self._folded:
            index = len(self._monitors) + len(self._folded)
            self._folded[process.path] = FoldedFile(process, index, self._history_from_ns)
        return self._folded[process.path]

    def _monitor_of(self, process: Process) -> ProcessMonitor:
        """Return the monitor of a process's file, and give its reader the latest header."""
        if process.header.is_folded:
            return self._folded_file_of(process).monitor
        if process.path not in self._monitors:
            reader = Reader(process, with_ids=True, samples_apart=True)
            index = len(self._monitors) + len(self._folded)
            file_pass = FilePass(reader, self._totals, index, self._history_from_ns)
            self._monitors[process.path] = ProcessMonitor(file_pass)
        monitor = self._monitors[process.path]
        monitor.file_pass.reader.process = process
        return monitor

    def _count_bytes(self, size: int) -> None:
        self._bytes_read += size

    def snapshot(self) -> Snapshot:
        """Return a snapshot of all that has been read. Open spans count up to the present."""
        run, totals = self._follower.run, self._totals.copy()
        monitors = [self._monitor_of(process) for process in run.processes]
        running = {process.path for process in run.processes} - self._finished.keys()
        results = [
            self._folded.get(process.path, monitor.file_pass).result_so_far(
                totals, self._read_up_to_ns.get(process.path)
            )
            if process.path in running
            else self._finished[process.path]
            for process, monitor in zip(run.processes, monitors, strict=True)
        ]
        starts = [launch.start_ns for launch in run.launches]
        starts += [process.start_ns for process in run.processes]
        ends = [launch.end_ns or 0 for launch in run.launches]
        ends += [result.end_ns for result in results]
        total_bytes = sum(
            process.header.size - process.header.header_size
            for process in run.processes
            if not process.header.is_folded
        )
        has_backlog = total_bytes - self._bytes_read > _MIN_BACKLOG_BYTES
        is_behind = self._round is not None and (has_backlog or not (self.running or self._ended))
        now_ns = max([*starts, *ends], default=0)
        if not (self._ended or is_behind or self._error):
            now_ns = max(now_ns, _launcher_now_ns(run))
            launches = [launch._replace(last_seen_ns=now_ns) for launch in run.launches]
            run = run._replace(launches=launches)
        elif is_behind:  # the heartbeat is ahead of what has been read
            run = run._replace(launches=[each._replace(last_seen_ns=0) for each in run.launches])

        histories: defaultdict[str, list[History]] = defaultdict(list)
        activities = []
        recording_paused = False
        for monitor, result in zip(monitors, results, strict=True):
            file_pass = monitor.file_pass
            for space, ledger in file_pass.memory.spaces.items():
                shifted = ledger.history.time_ns + result.process.shift_ns
                histories[space].append(ledger.history._replace(time_ns=shifted))
            activities += monitor.activities(result.end_ns, result.process.path in running)
            is_paused = file_pass.coverage.paused or result.process.header.pause_flag
            if is_paused and not result.process.is_worker:
                recording_paused = True
        summary = build_summary(self._with_liveness(run), totals, results, running)
        if not self._ended:  # the viewer's header says so, and it will show the rest as it comes
            summary["findings"] = [f for f in summary["findings"] if f["code"] != "still-running"]
        assert totals.recent is not None
        return Snapshot(
            run=run,
            summary=summary,
            running=self.running,
            ended=self._ended,
            recording_paused=recording_paused,
            notice=self._error,
            start_ns=min(starts, default=0),
            now_ns=now_ns,
            progress=min(self._bytes_read / max(total_bytes, 1), 1) if is_behind else None,
            events=self._event_count + sum(file.event_count for file in self._folded.values()),
            activities=activities,
            histories=histories,
            output=_output_log(run),
            row_numbers=totals.tree.rows.copy(),
            recent=totals.recent,
            histogram=totals[SpanAggregator].histogram,
            tails=[tail for monitor in monitors if (tail := monitor.tail())],
            has_rates=all(file.has_rates for file in self._folded.values()),
        )

    def _with_liveness(self, run: Run) -> Run:
        """Return `run` with the processes and launches that are still running marked as such."""
        growing = self._follower.growing
        return run._replace(
            processes=[each._replace(running=each.path in growing) for each in run.processes],
            launches=[
                launch._replace(
                    running=self.running and launch.end_ns is None,
                    left_running=still_left_running(launch),
                )
                for launch in run.launches
            ],
        )


def _launcher_now_ns(run: Run) -> int:
    """Return the present time on the trace's clock, if only a launcher can tell it, or else 0.

    Time must keep passing for a command that has not started Python yet, or has finished with it.
    """
    if any(process.header.ending == fmt.RUNNING for process in run.processes):
        return 0
    local = [
        launch
        for launch in run.launches
        if launch.end_ns is None and liveness.is_on_this_host(launch)
    ]
    return max((time.monotonic_ns() + launch.shift_ns for launch in local), default=0)


def _output_log(run: Run) -> tuple[str, int] | None:
    """Return the path and size of the file that has the program's output, if there is one."""
    for path in filter(None, (launch.output for launch in run.launches)):
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):  # a symbolic link could lead to any file
                return path, status.st_size
    return None
