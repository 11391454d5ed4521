"""The C engine's services to compiled code. It cannot call Python, so here they are empty."""

import itertools

from kprof.core.pyengine.spans import Span

_section_ids = itertools.count(1)


def native_symbols() -> dict[str, int]:
    """Return the addresses of what `_native/lib/compiled.h` declares."""
    return {}


def watch_parallel_for(address: int, exclusive: int, /) -> int:
    """Return the address of a stand-in for numba's launcher of parallel loops.

    `exclusive` is the address of the layer's `get_thread_id` if it takes one loop at a time, or 0.
    """
    return address


def name_loop(body: int, span: Span, /) -> None:
    """Give the loop whose body is at this address the name and place of `span`."""


def record_all_loops(record: bool, /) -> None:
    """Say whether loops with no annotation inside them are recorded."""


def emit_native_spans(count: int, /) -> None:
    """Emit spans as compiled code does, so that their cost can be measured."""


def delivering_late() -> bool:
    """Whether the event that this thread is giving to listeners has waited in the queue."""
    return False


def flush() -> int:
    """Deliver the events that compiled code has queued. Return how many did not fit the queue."""
    return 0


def next_section_id() -> int:
    """Return a new id. On the C engine, Kokkos's sections draw from the same series."""
    return next(_section_ids)


def kokkos_connected() -> bool:
    """Whether Kokkos has loaded the engine as its tool."""
    return False


def repeat_kokkos_notes() -> None:
    """Give Kokkos's metadata to a recording that began after Kokkos did."""
