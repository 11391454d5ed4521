"""Who is watching, since when, and what time it is.

Every sink and listener has a `since`: the epoch at which it began to watch. A span remembers the
epoch of its begin, and its end goes only to those who were watching then. That is why starting,
stopping, pausing and forking inside a span never leave half a pair.
"""

import time

ALWAYS = 0xFFFFFFFF  # later than every epoch

recording = False
listening = False
paused = False
epoch = 1

_held_ns: int | None = None


def next_epoch() -> int:
    """Start a new epoch, and return it."""
    global epoch
    epoch = new = epoch + 1  # with no call in it, so no other thread can come between
    return new


def live_epoch() -> int:
    """Return the epoch of an event that happens now, or 0 if it would reach nobody."""
    return epoch if (recording or listening) and not paused else 0


def now() -> int:
    """Return the time of an event that happens now, in nanoseconds."""
    return time.monotonic_ns() if _held_ns is None else _held_ns


def set_time(ns: int | None) -> None:
    """Hold the clock at `ns`, for tests; None lets it run again."""
    global _held_ns
    _held_ns = ns


def clock_name() -> str:
    return "monotonic" if _held_ns is None else "manual"


def read_clock(times: int) -> None:
    """Read the clock over and over, so that its cost can be measured."""
    for _ in range(times):
        now()
