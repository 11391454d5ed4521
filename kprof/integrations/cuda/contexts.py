"""The timing state of one CUDA context: its pool of events, and its unread event pairs.

The driver gives only the interval between two events. To place work on the host's clock, each pair
is measured from an anchor: an event whose host time is known.

Hold `timing.lock` while using these classes.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kprof.core.backend import engine
from kprof.integrations.cuda import driver

if TYPE_CHECKING:
    from kprof.integrations.cuda.timing import DeviceTiming

# The driver gives intervals as a float32 of milliseconds, whose resolution is only 1 us beyond 8 s.
# So the anchor is replaced once it is this old.
_MAX_ANCHOR_AGE_NS = 10**9


@dataclass(slots=True)
class Anchor:
    """An event whose host time is known.

    It is recorded on an idle stream that only kprof uses, so the device reaches it at once.
    """

    event: int
    host_ns: int
    users: int = 1  # the pairs that are measured from it, plus one while it is the newest anchor
    done: bool = False


@dataclass(slots=True)
class EventPair:
    """The two CUDA events that are recorded before and after one kernel or copy."""

    timing: "DeviceTiming"
    anchor: Anchor
    start: int
    end: int
    queued_ns: int = 0  # the host's time just before the start event was recorded
    enqueued: bool = False  # whether it was added to its stream's queue
    recycled: bool = False  # whether its events have gone back to the pool


class StreamQueue:
    """The unread event pairs of one stream. Within a stream, they complete in order."""

    def __init__(self) -> None:
        self.pairs: deque[EventPair] = deque()
        self.last_end_ns = 0
        self.users = 0  # pairs that are reserved for this queue, but not yet in it
        # Held while a pair is recorded, so that no other thread's work lands between its events.
        self.record_lock = threading.Lock()
        self.copying = False  # a copy can hold that lock for long, so other threads do not wait
        # One entry for each thread that is queueing work without the lock. This is a list because
        # `append` and `pop` are atomic.
        self.unlocked_threads: list[None] = []
        self.lock_bypassed = False  # whether such a thread started during the current pair


class Context:
    """The timing state of the CUDA context that is current when this is constructed."""

    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.handle, self.device = driver.current_context(), driver.current_device()
        self.queues: dict[int, StreamQueue] = {}  # by `streams.instance_of`
        self.pending = 0  # pairs that have not been recycled
        self.loaded_kernels = {0}  # handles; 0 stands for work that needs no loading
        self._free_events: list[int] = []
        self._anchor: Anchor | None = None
        self._anchor_stream = 0

    def new_pair(self, timing: "DeviceTiming") -> EventPair:
        """Take two events from the pool, to measure work that belongs to `timing`."""
        pair = EventPair(timing, self._current_anchor(), self._take_event(), self._take_event())
        pair.anchor.users += 1
        self.pending += 1
        return pair

    def recycle(self, pair: EventPair) -> None:
        """Return a pair's events to the pool."""
        pair.recycled = True
        self.pending -= 1
        self._free_events += (pair.start, pair.end)
        self._release_anchor(pair.anchor)

    def read(self, queue: StreamQueue, all_done: bool) -> tuple[int, int] | None:
        """Return the start and duration, in ns, of a queue's first pair, or None if unfinished.

        The start is on the host's clock. `all_done` says that the whole queue is known to have
        finished, which saves a driver call.
        """
        pair = queue.pairs[0]
        anchor = pair.anchor
        anchor.done = anchor.done or driver.is_done(anchor.event)
        if not (anchor.done and (all_done or driver.is_done(pair.end))):
            return None
        device_ns = max(driver.elapsed_ns(pair.start, pair.end), 0)
        start_ns = anchor.host_ns + driver.elapsed_ns(anchor.event, pair.start)
        if start_ns < pair.queued_ns:  # impossible, so the device reached the anchor late
            anchor.host_ns += pair.queued_ns - start_ns
        # The two clocks drift apart, but work cannot end later than now, or overlap on a stream.
        start_ns = min(start_ns, engine.now() - device_ns)
        start_ns = max(start_ns, pair.queued_ns, queue.last_end_ns)
        queue.last_end_ns = start_ns + device_ns
        return start_ns, device_ns

    def destroy_free_events(self) -> None:
        """Destroy the events that are not in use."""
        while self._free_events:
            driver.call("cuEventDestroy_v2", self._free_events.pop())

    def _take_event(self) -> int:
        return self._free_events.pop() if self._free_events else driver.new_event()

    def _current_anchor(self) -> Anchor:
        """Return the current anchor, after recording a new one if it is too old."""
        old = self._anchor
        if old and 0 <= engine.now() - old.host_ns < _MAX_ANCHOR_AGE_NS:
            return old
        with driver.in_context(self.handle):
            self._anchor_stream = self._anchor_stream or driver.new_stream()
            anchor = Anchor(self._take_event(), engine.now())
            driver.call("cuEventRecord", anchor.event, self._anchor_stream)
        self._anchor = anchor
        if old:
            self._release_anchor(old)
        return anchor

    def _release_anchor(self, anchor: Anchor) -> None:
        anchor.users -= 1
        if not anchor.users:
            self._free_events.append(anchor.event)
