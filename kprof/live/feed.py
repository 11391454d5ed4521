"""Reading the trace on a thread of its own, so that keys never wait for it."""

import threading
import time

from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.live.snapshot import Snapshot
from kprof.live.names import with_short_names

PERIOD_SECONDS = 0.2


class Feed:
    def __init__(self, watch: LiveAnalysis) -> None:
        self._watch = watch
        self.picture: Snapshot = with_short_names(watch.picture())
        self.error: Exception | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Feed":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    def _run(self) -> None:
        cost = 0.0
        try:
            while not self._stopping.is_set():
                began = time.monotonic()
                # With very many names a picture is slow to make, so make fewer.
                period = max(PERIOD_SECONDS, 3 * cost)
                caught_up = self._watch.read(period)
                read = time.monotonic()
                self.picture = with_short_names(self._watch.picture())
                cost = time.monotonic() - read
                if caught_up and self._watch.done:
                    return
                if caught_up:
                    self._stopping.wait(began + period - time.monotonic())
        except Exception as error:
            self.error = error
