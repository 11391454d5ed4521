"""One CUDA context's pool of events, its queue for each stream, and its tie to the host's clock.

The caller holds `timing`'s lock.
"""

import threading
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kprof.core.backend import engine
from kprof.integrations.cuda import driver

if TYPE_CHECKING:
    from kprof.integrations.cuda.timing import Timing

# The driver gives intervals as a float32 of milliseconds, which past 8 s has steps of 1 us.
_ANCHOR_LIFE_NS = 10**9


@dataclass(slots=True)
class Anchor:
    """An event on an idle stream of our own, so the device passed it when the host recorded it."""

    event: int
    host_ns: int
    users: int = 1
    done: bool = False


@dataclass(slots=True)
class Bracket:
    """The events on both sides of one kernel or copy."""

    timing: "Timing"
    anchor: Anchor
    start: int
    end: int
    queued_ns: int = 0
    sent: bool = False  # to its queue
    over: bool = False


class Queue:
    """A stream's brackets. They finish in order, which those of two streams do not."""

    def __init__(self) -> None:
        self.brackets: deque[Bracket] = deque()
        self.last_end_ns = 0
        self.users = 0
        self.turn = threading.Lock()  # keeps other threads' work out of a bracket
        self.copying = False  # then the turn may be held for long, and nobody waits for it
        self.intruders: list[None] = []  # one for each thread that is going ahead with no turn
        self.intruded = False


class Context:
    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.handle, self.device = driver.current_context(), driver.current_device()
        self.queues: dict[int, Queue] = {}
        self.pending = 0
        self.loaded = {0}  # kernels
        self._free: list[int] = []
        self._anchor: Anchor | None = None
        self._anchor_stream = 0

    def new_bracket(self, timing: "Timing") -> Bracket:
        bracket = Bracket(timing, self._fresh_anchor(), self._event(), self._event())
        bracket.anchor.users += 1
        self.pending += 1
        return bracket

    def recycle(self, bracket: Bracket) -> None:
        bracket.over = True
        self.pending -= 1
        self._free += (bracket.start, bracket.end)
        self._leave(bracket.anchor)

    def read(self, queue: Queue, all_done: bool) -> tuple[int, int] | None:
        """Return the start and length of a queue's first bracket, if the device has passed it."""
        bracket = queue.brackets[0]
        anchor = bracket.anchor
        anchor.done = anchor.done or driver.is_done(anchor.event)
        if not (anchor.done and (all_done or driver.is_done(bracket.end))):
            return None
        device_ns = max(driver.elapsed_ns(bracket.start, bracket.end), 0)
        start_ns = anchor.host_ns + driver.elapsed_ns(anchor.event, bracket.start)
        if start_ns < bracket.queued_ns:  # so the device passed the anchor late
            anchor.host_ns += bracket.queued_ns - start_ns
        # The two clocks drift apart, but work cannot end later than now, or overlap on a stream.
        start_ns = min(start_ns, engine.now() - device_ns)
        start_ns = max(start_ns, bracket.queued_ns, queue.last_end_ns)
        queue.last_end_ns = start_ns + device_ns
        return start_ns, device_ns

    def trim(self) -> None:
        while self._free:
            driver.call("cuEventDestroy_v2", self._free.pop())

    def _event(self) -> int:
        return self._free.pop() if self._free else driver.new_event()

    def _fresh_anchor(self) -> Anchor:
        old = self._anchor
        if old and 0 <= engine.now() - old.host_ns < _ANCHOR_LIFE_NS:
            return old
        with driver.inside(self.handle):
            self._anchor_stream = self._anchor_stream or driver.new_stream()
            anchor = Anchor(self._event(), engine.now())
            driver.call("cuEventRecord", anchor.event, self._anchor_stream)
        self._anchor = anchor
        if old:
            self._leave(old)
        return anchor

    def _leave(self, anchor: Anchor) -> None:
        anchor.users -= 1
        if not anchor.users:
            self._free.append(anchor.event)
