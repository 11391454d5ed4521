"""Putting events on both sides of the one driver call that queues a kernel or a copy.

That close to the driver, compiling, loading and numba's work on the arguments are all left out.
"""

from collections.abc import Callable
from typing import Any

from kprof.core.backend import engine
from kprof.integrations.cuda import driver, streams, timing
from kprof.integrations.cuda.contexts import Bracket, Context, Queue
from kprof.integrations.cuda.timing import Timing

MOST_PENDING = 8192  # in a context
_TURN_S = 0.05
_SHARED = "another thread used the same stream at the same moment"


def run(
    owner: Timing, stream: int, kernel: int | None, call: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """Return `call(*args)`, and add the device's time for it to `owner`.

    `kernel` is None for a copy, and 0 for a kernel that is known to be loaded.
    """
    try:
        place = _reserve(owner, stream, kernel or 0)
    except driver.DriverError as error:
        owner.lose(str(error))
        place = None
    if place is None:
        owner.lost = True
        return call(*args)
    context, queue, bracket = place
    try:
        if queue.turn.acquire(True, 0 if queue.copying else _TURN_S):
            try:
                queue.copying = kernel is None
                return _in_turn(queue, bracket, stream, call, args)
            finally:
                queue.copying = False
                queue.turn.release()
        owner.lose(_SHARED)
        queue.intruders.append(None)
        queue.intruded = True
        try:
            return call(*args)
        finally:
            queue.intruders.pop()
    finally:
        if not bracket.sent:
            with timing.lock:
                queue.users -= 1
                owner.lost = True
                context.recycle(bracket)


def _reserve(owner: Timing, stream: int, kernel: int) -> tuple[Context, Queue, Bracket] | None:
    context = timing.current_context()
    if context is None or driver.is_capturing(stream):
        return None  # nothing will run now, and our events must stay out of the program's graph
    if context.pending >= MOST_PENDING:
        timing.collect()
        if context.pending >= MOST_PENDING:
            owner.lose(f"more than {MOST_PENDING:,} kernels and copies were queued at once")
            return None
    if kernel not in context.loaded:
        context.loaded.add(kernel)
        driver.load(kernel)
    key = streams.instance_of(stream)
    with timing.lock:
        bracket = context.new_bracket(owner)
        queue = context.queues.get(key) or context.queues.setdefault(key, Queue())
        queue.users += 1
    return context, queue, bracket


def _in_turn(
    queue: Queue, bracket: Bracket, stream: int, call: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    queue.intruded = False
    alone = not queue.intruders
    record = driver.function("cuEventRecord")
    bracket.queued_ns = engine.now()
    # On an idle stream, all that the host does between these lines counts as the device's time.
    error = record(bracket.start, stream)
    result = call(*args)
    if error := error or record(bracket.end, stream):
        bracket.timing.lose(f"cuEventRecord returned CUDA error {error}")
    elif queue.intruded or not alone:
        bracket.timing.lose(_SHARED)
    else:
        with timing.lock:
            bracket.timing.waiting += 1
            bracket.sent = True
            queue.users -= 1
            queue.brackets.append(bracket)
    return result
