"""A recording and a snapshot source for the tests of the live viewer."""

import contextlib

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.core import detailed_events
from kprof.events import AllocDescriptor

#: It has markup, control characters, wide characters and a lone surrogate.
AWKWARD_NAME = 'a[i] [/x] [b]"q"\n\x1b[31m 求解 🚀 \ud800'


class ManualFeed:
    """Like the viewer's `Feed` for trace "t", but it only reads when `read` is called."""

    error = None

    def __init__(self):
        self._analysis = LiveAnalysis("t")
        self.read()

    def read(self):
        self._analysis.read()
        self.snapshot = self._analysis.snapshot()


@contextlib.contextmanager
def recording_a_solver(clock):
    """Record 3 s of work in trace "t", and keep recording. Yield a function that runs a kernel."""

    def run_kernel(name, calls, ms):
        for _ in range(calls):
            with kprof.kernel(name):
                clock.advance(ms)

    with kprof.record("t", auto=False):
        with kprof.region("solve"):
            run_kernel("slow", 4, 500)
            detailed_events.emit_allocation(AllocDescriptor("Cuda", "u", 64, 8_000_000))
            run_kernel("quick", 200, 5)
        yield run_kernel
