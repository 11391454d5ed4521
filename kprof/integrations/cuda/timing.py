"""Reads finished event pairs, and reports the device time of each launch or copy."""

import contextlib
from collections import deque
from time import sleep

from kprof.common.forks import after_fork, fork_safe_lock
from kprof.core import detailed_events, pending_events
from kprof.core.backend import engine
from kprof.integrations.cuda import driver
from kprof.integrations.cuda.contexts import Context, EventPair, StreamQueue
from kprof.integrations.cuda.state import notify_once

FINAL_WAIT_S = 5  # how long `finish` waits for the device
_POLL_S = 0.001
# `collect_if_due` reads the events after this many operations, or after this much time.
_COLLECT_EVERY_OPERATIONS = 64
_COLLECT_EVERY_NS = 10**7

lock = fork_safe_lock()  # never held while the program's work is queued, or a listener runs
contexts: dict[int, Context] = {}  # by the driver's context id
_ready: deque["DeviceTiming"] = deque()  # complete, but not yet reported
_reading = False
_operations_since_read = 0  # operations since the events were last read
_last_read_ns = 0  # when they were last read


class DeviceTiming:
    """The device time of one launch or copy: the sum over all the event pairs recorded for it."""

    __slots__ = (
        "device_ns",
        "discarded",
        "opened",
        "outstanding",
        "overdue",
        "start_ns",
        "with_copies",
    )

    def __init__(self, opened: detailed_events.OpenedSpan, with_copies: bool) -> None:
        self.opened, self.with_copies = opened, with_copies
        self.start_ns: int | None = None
        self.device_ns = 0
        self.outstanding = 1  # one for each unread pair, and one until the host's span ends
        self.discarded = False  # some of the work went untimed, so no time is reported
        self.overdue = False  # `finish` has already given up waiting for it once

    def complete_one(self) -> None:
        """Count one pair as read, or the host's span as ended. Hold `lock`."""
        self.outstanding -= 1
        if not (self.outstanding or self.discarded):
            _ready.append(self)

    def discard(self, reason: str) -> None:
        """Give up on this device time, and tell the user once for each reason."""
        self.discarded = True
        notify_once(reason, f"some GPU work has no device time, as {reason}")


def current_context() -> Context | None:
    """Return the timing state of this thread's CUDA context, or None if there is no driver yet."""
    if not driver.started():
        return None
    key = driver.context_id()
    return contexts.get(key) or contexts.setdefault(key, Context(key))


def collect() -> None:
    """Report the device times that are ready. It never waits for the device."""
    global _reading, _operations_since_read, _last_read_ns
    if not contexts or _is_muted():  # inside a listener's callback, listeners would miss them
        return
    with lock:
        if not _reading:  # a finalizer or a signal handler can re-enter this function
            try:
                _reading = True
                _operations_since_read = 0
                _last_read_ns = engine.now()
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
    """Call `collect` now and then. It has a fixed cost, which many launches should share."""
    global _operations_since_read
    _operations_since_read += 1
    if (
        _ready
        or _operations_since_read >= _COLLECT_EVERY_OPERATIONS
        or engine.now() - _last_read_ns >= _COLLECT_EVERY_NS
    ):
        collect()


def finish() -> None:
    """Wait up to FINAL_WAIT_S for the last device times, before a recording or listener stops.

    It polls, so that a kernel which never ends cannot keep the program from ending.
    """
    if not contexts or _is_muted():
        return
    collect()
    awaited = [pair for pair in _unread_pairs() if not pair.timing.overdue]
    deadline_ns = engine.now() + FINAL_WAIT_S * 10**9
    for _ in range(round(FINAL_WAIT_S / _POLL_S)):  # bounded even if a test has stopped the clock
        while awaited and awaited[-1].recycled:
            awaited.pop()
        if not awaited or engine.now() >= deadline_ns:
            break
        sleep(_POLL_S)
        collect()
    if not all(pair.recycled for pair in awaited):
        for pair in awaited:
            pair.timing.overdue = True  # do not wait for it again
        notify_once(
            "late",
            "some GPU work has no device time, as it was still queued when kprof stopped waiting "
            "for it. Call kprof.fence() before the end.",
        )
    with lock, contextlib.suppress(driver.DriverError):
        for context in list(contexts.values()):
            if _is_alive(context):
                with driver.in_context(context.handle):
                    context.destroy_free_events()


def forget_device(device: int) -> None:
    """Drop a device's events before its context is reset. Using them afterwards could crash."""
    with lock:
        for context in list(contexts.values()):
            if context.device == device:
                del contexts[context.id]
                _abandon(context, "its context was destroyed")


def _is_muted() -> bool:
    """Whether this thread is inside a listener's callback, where no events are delivered."""
    muted = engine.set_muted(True)
    engine.set_muted(muted)
    return muted


def _unread_pairs() -> list[EventPair]:
    """Return every unread event pair."""
    with lock:
        queues = [q for context in list(contexts.values()) for q in context.queues.values()]
        return [pair for queue in queues for pair in queue.pairs]


def _is_alive(context: Context) -> bool:
    """Whether a context still exists. Its handle may by now belong to a new one."""
    try:
        return driver.context_id(context.handle) == context.id
    except driver.DriverError:
        return False


def _read_context(context: Context) -> None:
    """Read the finished pairs of every stream in a context."""
    if not context.pending:
        return
    try:
        if not _is_alive(context):  # its events are gone too, and must not be touched
            contexts.pop(context.id, None)
            raise driver.DriverError("its context was destroyed or has failed")
        with driver.in_context(context.handle):
            for key, queue in list(context.queues.items()):
                _read_queue(context, queue)
                if not (queue.pairs or queue.users):
                    del context.queues[key]
    except driver.DriverError as error:
        _abandon(context, str(error))


def _abandon(context: Context, reason: str) -> None:
    """Discard all of a context's unread pairs. `reason` goes into the notice."""
    for queue in list(context.queues.values()):
        while queue.pairs:
            pair = queue.pairs.popleft()
            context.recycle(pair)
            # `finish` has already reported that loss.
            if not pair.timing.overdue:
                pair.timing.discard(reason)
            pair.timing.discarded = True


def _read_queue(context: Context, queue: StreamQueue) -> None:
    """Add the time of each finished pair in one stream's queue to its DeviceTiming."""
    all_done = len(queue.pairs) > 1 and driver.is_done(queue.pairs[-1].end)
    while queue.pairs and (times := context.read(queue, all_done)):
        pair = queue.pairs.popleft()
        timing = pair.timing
        start_ns, device_ns = times
        timing.start_ns = start_ns if timing.start_ns is None else min(timing.start_ns, start_ns)
        timing.device_ns += device_ns
        timing.complete_one()
        context.recycle(pair)


def _reset_after_fork() -> None:
    """Drop the parent's contexts in a forked child, which cannot use them."""
    global _reading
    _reading = False
    contexts.clear()
    _ready.clear()


pending_events.flush_callbacks.append(finish)
after_fork(_reset_after_fork)
