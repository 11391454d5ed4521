"""The process-wide state: whether anything is watching, the epoch, and the clock.

A sink is an open trace file, and a listener is a Python callback. Both are called watchers.

Epochs decide which watchers get a record. The epoch is a counter that goes up whenever a watcher is
added, and the watcher's `since` is its value at that moment. A record goes to the watchers with
`after < since <= upto`. A span's end uses the epoch of its begin as `upto`, so it reaches only the
watchers that got the begin. Starting, stopping, pausing or forking inside a span therefore never
gives a watcher an end without its begin.
"""

from collections.abc import Callable

from kprof.common.clock import monotonic_ns

ALWAYS = 0xFFFFFFFF  # an `upto` that reaches every watcher

recording = False  # whether any sink is open
listening = False  # whether any listener is registered
paused = False
epoch = 1

#: What `now` calls. The hot path calls it directly. `set_time` replaces it, so never keep a copy.
clock: Callable[[], int] = monotonic_ns


def next_epoch() -> int:
    """Start a new epoch, and return it."""
    global epoch
    epoch = new = epoch + 1  # no call here, so Python cannot switch threads in the middle
    return new


def now() -> int:
    """Return the time of an event that happens now, in nanoseconds."""
    return clock()


def set_time(ns: int | None) -> None:
    """Freeze the clock at `ns`, for tests. None lets it run again."""
    global clock
    clock = monotonic_ns if ns is None else lambda: ns


def clock_name() -> str:
    """Return the name of the clock in use, for the file header."""
    return "monotonic" if clock is monotonic_ns else "manual"


def read_clock(times: int) -> None:
    """Read the clock repeatedly, so that the cost of a reading can be measured."""
    for _ in range(times):
        now()
