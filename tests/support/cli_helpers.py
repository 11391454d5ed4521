"""Small traces for the tests of the commands that read one. Each is saved as "t"."""

import kprof
from support.awkward import SHORT
from support.helpers import recorded


def record_awkward_names():
    """Record a kernel, a mark and a region for each name in `awkward.SHORT`."""
    with recorded("t"):
        for name in SHORT:
            with kprof.kernel(name):
                kprof.mark(name)
                kprof.push_region(name)


def record_solver(clock):
    """Record 100 ms of a small solver, timed by the `clock` fixture."""
    with recorded("t"):
        with kprof.region("solve"):
            for ms in (10, 10, 40):
                with kprof.kernel("dot", "reduce", bytes=4000):
                    clock.advance(ms)
            with kprof.region("check"), kprof.kernel("a[i]"):
                clock.advance(5)
                kprof.mark("converged")
            clock.advance(10)
        clock.advance(25)
