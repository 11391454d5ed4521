"""Following a folded file, whose process may reuse records before they have been read.

When that happens, the file is opened again at its latest checkpoint. So it has totals of its own,
which can be replaced, and its recent rates come from how much those grow from one read to the next.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from kprof.analysis.aggregate.devices import DeviceAggregator
from kprof.analysis.aggregate.file_pass import FilePass, ProcessResult
from kprof.analysis.aggregate.rolling import RecentHistory
from kprof.analysis.aggregate.spans import SpanAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.live.threads import ProcessMonitor, is_event
from kprof.analysis.pairing.call_tree import CallTree
from kprof.tracefile.errors import OvertakenError
from kprof.tracefile.read.folded import folding_of
from kprof.tracefile.read.reader import Reader
from kprof.tracefile.read.run import Process

# What a process did before it was first seen counts for the rates only if it is younger than this.
_MAX_FIRST_INTERVAL_NS = 10**9


class FoldedFile:
    """One folded file of a followed run. The other arguments are those of `FilePass`."""

    def __init__(self, process: Process, process_index: int, history_from_ns: int | None) -> None:
        self._process_index, self._history_from_ns = process_index, history_from_ns
        # What has been added to the recent history, by series and row, and up to when.
        self._counted: Counter[tuple[str, int]] = Counter()
        self._counted_until_ns: int | None = None
        #: Whether its recent rates are known. They need two reads, unless the process is new.
        self.has_rates = False
        self._open(process)

    def _open(self, process: Process) -> None:
        """Forget what has been read, and start from the file's latest checkpoint."""
        reader = Reader(process, with_ids=True, samples_apart=True, from_totals=True)
        self._totals = Totals()
        file_pass = FilePass(reader, self._totals, self._process_index, self._history_from_ns)
        self.monitor = ProcessMonitor(file_pass)
        #: The number of events so far. Some rare kinds are missing from the folded part.
        self.event_count = reader.checkpoint.event_count() if reader.checkpoint else 0
        #: Whether the last `read` failed to reach the end of the file.
        self.is_overtaken = False

    def read(self, process: Process, growing: bool) -> Iterator[None]:
        """Read what is new, yielding after each batch. `process` has the latest header."""
        if growing and not self.is_overtaken:
            reader = self.monitor.file_pass.reader
            reader.process = process
            yield from self._read_batches(growing)
            if not self.is_overtaken:
                if not process.header.is_totals_only:
                    reader.folded = folding_of(process)
                return
        self._open(process)
        yield from self._read_batches(growing)

    def _read_batches(self, growing: bool) -> Iterator[None]:
        try:
            for batch in self.monitor.file_pass.reader.batches(growing=growing):
                self.monitor.add(batch)
                self.event_count += int(is_event(batch).sum())
                yield
        except OvertakenError:
            self.is_overtaken = True

    def finish(self, totals: Totals, exit_ns: int | None) -> ProcessResult:
        """Add the file, which has been read to its end, to the run's `totals`."""
        return self._merge(totals, self._totals, self.monitor.file_pass.finish(exit_ns))

    def result_so_far(self, totals: Totals, now_ns: int | None) -> ProcessResult:
        """Add what has been read to `totals`, as `FilePass.result_so_far` does."""
        so_far = self._totals.copy()
        return self._merge(totals, so_far, self.monitor.file_pass.result_so_far(so_far, now_ns))

    def update_rates(self, recent: RecentHistory, tree: CallTree, now_ns: int | None) -> None:
        """Spread what the file has gained since the last call evenly over the time since then.

        `tree` numbers the rows of `recent`.
        """
        so_far = self._totals.copy()
        result = self.monitor.file_pass.result_so_far(so_far, now_ns)
        rows = tree.merge(so_far.tree)[0].tolist()
        sums = so_far[SpanAggregator].row_sums()
        amounts = Counter({("events", 0): self.event_count})
        for series, name in (("calls", "calls"), ("busy", "total_ns")):
            pairs = zip(rows, sums[name], strict=True)
            amounts.update({(series, row): amount or 0 for row, amount in pairs})
        device_ns = so_far[DeviceAggregator].device_ns
        amounts.update({("device", rows[row]): ns for row, ns in device_ns.items()})

        since_ns = self._counted_until_ns
        if since_ns is None and result.end_ns - result.process.start_ns < _MAX_FIRST_INTERVAL_NS:
            since_ns = result.process.start_ns
        if since_ns is not None:
            self.has_rates = True
            gains = amounts - self._counted
            for series in {series for series, _ in gains}:
                gained = [(row, gain) for (name, row), gain in gains.items() if name == series]
                gained_rows, gained_amounts = np.array(gained).T
                recent.add_evenly(series, gained_rows, gained_amounts, since_ns, result.end_ns)
        self._counted |= amounts
        self._counted_until_ns = max(result.end_ns, since_ns or 0)

    @staticmethod
    def _merge(totals: Totals, own: Totals, result: ProcessResult) -> ProcessResult:
        return result._replace(by_thread=result.by_thread.renumbered(*totals.merge(own)))
