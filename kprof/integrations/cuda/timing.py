"""Reading device times once the device has them, and giving each to its launch or copy."""

import contextlib
import os
import threading
from collections import deque
from time import sleep

from kprof.core import detailed_events, stopping
from kprof.core.backend import engine
from kprof.integrations.cuda import driver
from kprof.integrations.cuda.contexts import Bracket, Context, Queue
from kprof.integrations.cuda.state import notify_once

LAST_WAIT_S = 5
_POLL_S = 0.001
_BATCH, _BATCH_NS = 64, 10**7

lock = threading.RLock()  # never held while the program's work is queued, or a listener runs
contexts: dict[int, Context] = {}
_ready: deque["Timing"] = deque()
_reading = False
_unread, _read_ns = 0, 0


class Timing:
    """The device's time for one launch or copy: the sum of all that was queued for it."""

    __slots__ = ("device_ns", "lost", "opened", "overdue", "start_ns", "waiting", "with_copies")

    def __init__(self, opened: detailed_events.Opened, with_copies: bool) -> None:
        self.opened, self.with_copies = opened, with_copies
        self.start_ns: int | None = None
        self.device_ns = 0
        self.waiting = 1  # for each bracket, and for the host's span to end
        self.lost = self.overdue = False

    def settle(self) -> None:
        """Note that one thing it waited for is over. Call with the lock held."""
        self.waiting -= 1
        if not (self.waiting or self.lost):
            _ready.append(self)

    def lose(self, reason: str) -> None:
        self.lost = True
        notify_once(reason, f"some GPU work has no device time, as {reason}")


def current_context() -> Context | None:
    if not driver.started():
        return None
    key = driver.context_id()
    return contexts.get(key) or contexts.setdefault(key, Context(key))


def collect() -> None:
    """Report the device times that are ready. It never waits for the device."""
    global _reading, _unread, _read_ns
    if not contexts or _is_muted():  # inside a listener's callback, listeners would miss them
        return
    with lock:
        if not _reading:  # a finalizer or a signal handler may have come here from within
            try:
                _reading, _unread, _read_ns = True, 0, engine.now()
                for context in list(contexts.values()):
                    _read_context(context)
            finally:
                _reading = False
    while True:
        try:
            timing = _ready.popleft()
        except IndexError:
            return
        start_ns = engine.now() if timing.start_ns is None else timing.start_ns
        timing.opened.device_time(start_ns, timing.device_ns)


def collect_if_due() -> None:
    """Reading has a fixed cost, so launches share it."""
    global _unread
    _unread += 1
    if _ready or _unread >= _BATCH or engine.now() - _read_ns >= _BATCH_NS:
        collect()


def finish() -> None:
    """Wait a little for the last times, since whoever wants them is about to go.

    It polls, so that a kernel which never ends cannot keep the program from ending.
    """
    if not contexts or _is_muted():
        return
    collect()
    awaited = [bracket for bracket in _brackets() if not bracket.timing.overdue]
    deadline_ns = engine.now() + LAST_WAIT_S * 10**9
    for _ in range(round(LAST_WAIT_S / _POLL_S)):  # bounded even if a test has stopped the clock
        while awaited and awaited[-1].over:
            awaited.pop()
        if not awaited or engine.now() >= deadline_ns:
            break
        sleep(_POLL_S)
        collect()
    if not all(bracket.over for bracket in awaited):
        for bracket in awaited:
            bracket.timing.overdue = True  # not worth a second wait
        notify_once(
            "late",
            "some GPU work has no device time, as it was still queued when kprof stopped waiting "
            "for it. Call kprof.fence() before the end.",
        )
    with lock, contextlib.suppress(driver.DriverError):
        for context in list(contexts.values()):
            if _is_alive(context):
                with driver.inside(context.handle):
                    context.trim()


def forget_device(device: int) -> None:
    """Its context is being reset, and to use one of its events after that could crash."""
    with lock:
        for context in list(contexts.values()):
            if context.device == device:
                del contexts[context.id]
                _abandon(context, "its context was destroyed")


def _is_muted() -> bool:
    muted = engine.set_muted(True)
    engine.set_muted(muted)
    return muted


def _brackets() -> list[Bracket]:
    with lock:
        queues = [q for context in list(contexts.values()) for q in context.queues.values()]
        return [bracket for queue in queues for bracket in queue.brackets]


def _is_alive(context: Context) -> bool:
    try:
        return driver.context_id(context.handle) == context.id
    except driver.DriverError:
        return False


def _read_context(context: Context) -> None:
    if not context.pending:
        return
    try:
        if not _is_alive(context):  # its events are gone too, and must not be touched
            contexts.pop(context.id, None)
            raise driver.DriverError("its context was destroyed or has failed")
        with driver.inside(context.handle):
            for key, queue in list(context.queues.items()):
                _read_queue(context, queue)
                if not (queue.brackets or queue.users):
                    del context.queues[key]
    except driver.DriverError as error:
        _abandon(context, str(error))


def _abandon(context: Context, reason: str) -> None:
    for queue in list(context.queues.values()):
        while queue.brackets:
            bracket = queue.brackets.popleft()
            context.recycle(bracket)
            if not bracket.timing.overdue:  # that loss has had its notice
                bracket.timing.lose(reason)
            bracket.timing.lost = True


def _read_queue(context: Context, queue: Queue) -> None:
    all_done = len(queue.brackets) > 1 and driver.is_done(queue.brackets[-1].end)
    while queue.brackets and (times := context.read(queue, all_done)):
        bracket = queue.brackets.popleft()
        timing = bracket.timing
        timing.start_ns = times[0] if timing.start_ns is None else min(timing.start_ns, times[0])
        timing.device_ns += times[1]
        timing.settle()
        context.recycle(bracket)


def _forget_parent() -> None:
    global lock, _reading
    lock, _reading = threading.RLock(), False
    contexts.clear()
    _ready.clear()


stopping.before_stop.append(finish)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
