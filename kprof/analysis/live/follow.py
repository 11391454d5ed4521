"""The report's analysis, run bit by bit on a trace that may still grow."""

import contextlib
import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from kprof.analysis.aggregate.file_pass import FilePass, ProcessResult
from kprof.analysis.aggregate.rolling import Recent
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import Present
from kprof.analysis.memory.ledger import History
from kprof.analysis.parallel.map_reduce import exit_times, keep_freed_memory
from kprof.analysis.summary.build import assemble
from kprof.tracefile import layout as fmt
from kprof.tracefile.errors import TraceError
from kprof.tracefile.read import liveness
from kprof.tracefile.read.follow import Follower, GatheredError
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process, Run

_IS_EVENT = np.array([fmt.is_event(kind, 0) for kind in range(256)])
_WORTH_SAYING_BYTES = 32 << 20  # a busy program is always a little ahead


class LiveAnalysis:
    def __init__(self, *paths: str) -> None:
        keep_freed_memory()
        self._begin(*paths)
        self._round: Iterator[None] | None = self._read_round()

    def _begin(self, *paths: str) -> None:
        self._follower = Follower(*paths)
        self._recent = Recent()
        self._totals = Totals(self._recent)
        self._presents: dict[str, Present] = {}
        self._finished: dict[str, ProcessResult] = {}
        self._known_ns: dict[str, int | None] = {}  # all before it is read; in the trace's time
        self._events = self._bytes = 0
        self._ended = False
        self._notice: str | None = None

    @property
    def running(self) -> bool:
        """Whether the program ran when last seen. One that does not may be far from read."""
        return not self._follower.ended

    @property
    def ended(self) -> bool:
        """Whether the program is read to its end, or can be read no further."""
        return self._ended or bool(self._notice)

    @property
    def done(self) -> bool:
        """Whether there will never be more to read, not even from a worker that lingers."""
        return bool(self._notice) or (self._ended and not self._follower.growing)

    def read(self, seconds: float = float("inf")) -> bool:
        """Read on, for about this long at most. Return whether that was enough to catch up."""
        deadline = time.monotonic() + seconds
        self._round = self._round or self._read_round()
        if any(time.monotonic() > deadline for _ in self._round):
            return False
        self._round = None
        return True

    def _read_round(self) -> Iterator[None]:
        try:
            try:
                self._follower.refresh()
            except GatheredError:
                self._begin(*self._follower.run.paths)
        except TraceError as error:
            self._notice = str(error)
            return
        follower = self._follower
        exits = exit_times(follower.run)
        for process in follower.run.processes:
            if process.path in self._finished:
                continue
            growing, began_ns = process.path in follower.growing, liveness.now_ns(process)
            present = self._present_of(process)
            for batch in present.reading.reader.batches(advance=self._advance, growing=growing):
                present.add(batch)
                kinds = batch.kind
                abandoned = (kinds == fmt.END) & (batch.flags & fmt.END_ABANDONED > 0)
                is_event = _IS_EVENT[kinds] & ~abandoned
                self._recent.add_events(batch.time[is_event])
                self._events += int(is_event.sum())
                yield
            self._known_ns[process.path] = began_ns
            if not growing:
                self._finished[process.path] = present.reading.finish(exits.get(process.path))
        self._ended = follower.ended

    def _present_of(self, process: Process) -> Present:
        if process.path not in self._presents:
            reading = FilePass(Reader(process, with_ids=True), self._totals, len(self._presents))
            self._presents[process.path] = Present(reading)
        self._presents[process.path].reading.reader.process = process
        return self._presents[process.path]

    def _advance(self, size: int) -> None:
        self._bytes += size

    def picture(self) -> Snapshot:
        run, totals = self._follower.run, self._totals.copy()
        presents = [self._present_of(process) for process in run.processes]
        running = {process.path for process in run.processes} - self._finished.keys()
        results = [
            self._finished.get(process.path)
            or present.reading.so_far(totals, self._known_ns.get(process.path))
            for process, present in zip(run.processes, presents, strict=True)
        ]
        starts = [one.start_ns for one in run.launches] + [one.start_ns for one in run.processes]
        ends = [life.end_ns for life in results] + [one.end_ns or 0 for one in run.launches]
        total_bytes = sum(p.header.size - p.header.header_size for p in run.processes)
        behind = self._round is not None and (
            total_bytes - self._bytes > _WORTH_SAYING_BYTES or not (self.running or self._ended)
        )
        now_ns = max([*starts, *ends], default=0)
        if not (self._ended or behind or self._notice):
            now_ns = max(now_ns, _launchers_now_ns(run))
            open_ended = [one._replace(end_ns=one.end_ns or now_ns) for one in run.launches]
            run = run._replace(launches=open_ended)

        histories: defaultdict[str, list[History]] = defaultdict(list)
        activities = []
        for present, life in zip(presents, results, strict=True):
            for space, ledger in present.reading.memory.spaces.items():
                shifted = ledger.history.time_ns + life.process.shift_ns
                histories[space].append(ledger.history._replace(time_ns=shifted))
            activities += present.activities(life.end_ns, life.process.path in running)
        mains = (p for p in presents if not p.reading.reader.process.is_worker)
        assert totals.recent
        return Snapshot(
            run=run,
            summary=assemble(run, totals, results, running),
            running=self.running,
            ended=self._ended,
            recording_paused=any(present.reading.coverage.paused for present in mains),
            notice=self._notice,
            start_ns=min(starts, default=0),
            now_ns=now_ns,
            progress=min(self._bytes / max(total_bytes, 1), 1) if behind else None,
            events=self._events,
            activities=activities,
            histories=histories,
            output=_output(run),
            row_numbers=totals.tree.rows.copy(),
            recent=totals.recent,
            histogram=totals.histogram,
            tails=[tail for present in presents if (tail := present.tail())],
        )


def _launchers_now_ns(run: Run) -> int:
    """The time goes on for a command that has not started Python yet, or has finished with it."""
    if any(process.header.ending == fmt.RUNNING for process in run.processes):
        return 0
    here = (one for one in run.launches if one.end_ns is None and liveness.is_here(one))
    return max((time.monotonic_ns() + launch.shift_ns for launch in here), default=0)


def _output(run: Run) -> tuple[str, int] | None:
    for path in filter(None, (launch.output for launch in run.launches)):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := os.lstat(path)).st_mode):  # a link could lead anywhere
                return path, found.st_size
    return None
