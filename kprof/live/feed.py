"""Reading the trace on a background thread, so that the viewer responds to keys at once."""

import threading
import time

from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.live.snapshot import Snapshot
from kprof.live.short_names import with_short_names

PERIOD_SECONDS = 0.2  # the usual time between snapshots


class Feed:
    """A context manager that keeps `snapshot` set to the latest snapshot of a trace.

    If reading fails, the thread stops and sets `error`.
    """

    def __init__(self, analysis: LiveAnalysis) -> None:
        self._analysis = analysis
        self.snapshot: Snapshot = with_short_names(analysis.snapshot())
        self.error: Exception | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Feed":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    def _run(self) -> None:
        snapshot_seconds = 0.0
        try:
            while not self._stopping.is_set():
                started = time.monotonic()
                # With very many names a snapshot is slow to make, so make them less often.
                period = max(PERIOD_SECONDS, 3 * snapshot_seconds)
                caught_up = self._analysis.read(period)
                snapshot_started = time.monotonic()
                self.snapshot = with_short_names(self._analysis.snapshot())
                snapshot_seconds = time.monotonic() - snapshot_started
                if caught_up and self._analysis.done:
                    return
                if caught_up:
                    self._stopping.wait(started + period - time.monotonic())
        except Exception as error:
            self.error = error
