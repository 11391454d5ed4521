"""The C engine's services to compiled code. It cannot call Python, so here they are empty.

The C engine's watch on NumPy's and numba's arrays. Python cannot run inside their allocators,
so here it is empty.
"""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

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


def watch_blocks(sink: int, watch: bool, /) -> None:
    """Say whether a sink gets those arrays. While any does, so do listeners."""


def watching_blocks() -> bool:
    return False


def emit_native_blocks(count: int, /) -> None:
    """Allocate and free a block as NumPy does, so that the cost can be measured."""


def watch_numpy(extension: ModuleType, watch: bool, /) -> bool:
    """Start or stop listening to NumPy's core extension module. Return whether that worked."""
    return False


def heard_numpy() -> bool:
    """Return whether NumPy has ever reported a block."""
    return False


def watch_nrt(address: int, checking: bool, /) -> int:
    """Return the address of a stand-in for one of numba's two allocators of arrays."""
    return address


def rename_block(address: int, name: str, /) -> None:
    """Name the block that starts at this address, if it was seen."""


def set_place_rules(rules: tuple[tuple[str, str | None, bool | None], ...], /) -> None:
    """Say which lines of Python blocks are named after. `_native/ext/places.c` has the form."""


def set_task_table(
    running_loop: Callable[[], Any], task_of: Callable[[Any], Any], tracks: dict[Any, Any], /
) -> None:
    """Give the steps to the running task's track, as callables that are written in C."""


def set_block_builder(build: Callable[..., Any], /) -> None:
    """`build` takes an event's class, name, address, size, time, pid and track."""
