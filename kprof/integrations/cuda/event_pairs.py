"""Records a CUDA event before and after the driver call that queues a kernel or a copy.

The events enclose only that call, so the device time leaves out compiling, loading, and numba's
handling of the arguments.
"""

from collections.abc import Callable
from typing import Any

from kprof.core.backend import engine
from kprof.integrations.cuda import driver, graphs, streams, timing
from kprof.integrations.cuda.contexts import Context, EventPair, StreamQueue
from kprof.integrations.cuda.state import thread
from kprof.integrations.cuda.timing import DeviceTiming

MAX_PENDING = 8192  # unread pairs in one context
_LOCK_TIMEOUT_S = 0.05  # how long to wait while another thread records a pair on the same stream
_STREAM_WAS_SHARED = "another thread used the same stream at the same moment"


def run(
    device_timing: DeviceTiming,
    stream: int,
    kernel: int | None,
    call: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    """Return `call(*args)`, and arrange for its device time to be added to `device_timing`.

    `stream` is the handle of the stream that the call uses. `kernel` is the kernel's handle, 0 for
    a kernel that is known to be loaded, or None for a copy. The call is made even if it cannot be
    timed.
    """
    try:
        reserved = _reserve(device_timing, stream, kernel or 0)
    except driver.DriverError as error:
        device_timing.discard(str(error))
        reserved = None
    if reserved is None:
        device_timing.discarded = True
        return call(*args)
    context, queue, pair = reserved
    try:
        if queue.record_lock.acquire(True, 0 if queue.copying else _LOCK_TIMEOUT_S):
            try:
                queue.copying = kernel is None
                return _record_pair(queue, pair, stream, call, args)
            finally:
                queue.copying = False
                queue.record_lock.release()
        # Do not delay the program. This call goes untimed, and so does the one that has the lock.
        device_timing.discard(_STREAM_WAS_SHARED)
        queue.unlocked_threads.append(None)
        queue.lock_bypassed = True
        try:
            return call(*args)
        finally:
            queue.unlocked_threads.pop()
    finally:
        if not pair.enqueued:
            with timing.lock:
                queue.users -= 1
                device_timing.discarded = True
                context.recycle(pair)


def restart(stream: int) -> None:
    """Record the start event of the call in progress again, to leave out its time so far."""
    if pair := thread.pair:
        pair.queued_ns = engine.now()
        driver.call("cuEventRecord", pair.start, stream)


def _reserve(
    device_timing: DeviceTiming, stream: int, kernel: int
) -> tuple[Context, StreamQueue, EventPair] | None:
    """Load `kernel` if necessary, and take a pair of events. Return None if it cannot be timed."""
    context = timing.current_context()
    if context is None:
        return None
    if driver.is_capturing(stream):
        # Captured work does not run now, and kprof's events must stay out of the program's graph.
        graphs.note_captured_work(device_timing.opened.epoch)
        return None
    if context.pending >= MAX_PENDING:
        timing.collect()
        if context.pending >= MAX_PENDING:
            device_timing.discard(
                f"more than {MAX_PENDING:,} kernels and copies were queued at once"
            )
            return None
    if kernel not in context.loaded_kernels:
        context.loaded_kernels.add(kernel)
        driver.load(kernel)
    key = streams.instance_of(stream)
    with timing.lock:
        pair = context.new_pair(device_timing)
        queue = context.queues.get(key)
        if queue is None:
            queue = context.queues.setdefault(key, StreamQueue())
        queue.users += 1
    return context, queue, pair


def _record_pair(
    queue: StreamQueue,
    pair: EventPair,
    stream: int,
    call: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    """Make the call between the pair's events, and queue the pair. Hold `queue.record_lock`."""
    queue.lock_bypassed = False
    alone = not queue.unlocked_threads
    record = driver.function("cuEventRecord")
    outer, thread.pair = thread.pair, pair
    pair.queued_ns = engine.now()
    # On an idle stream, all that the host does between these lines counts as the device's time.
    error = record(pair.start, stream)
    try:
        result = call(*args)
    finally:
        thread.pair = outer
    if not error:
        error = record(pair.end, stream)
    if error:
        pair.timing.discard(f"cuEventRecord returned CUDA error {error}")
    elif queue.lock_bypassed or not alone:
        pair.timing.discard(_STREAM_WAS_SHARED)
    else:
        with timing.lock:
            pair.timing.outstanding += 1
            pair.enqueued = True
            queue.users -= 1
            queue.pairs.append(pair)
    return result
