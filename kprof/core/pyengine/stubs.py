"""The functions that only the C engine can implement. Their docstrings say what it does.

They serve compiled code, Kokkos, the sampler, and the allocators of NumPy and numba. None of
those can call Python, so on the Python engine the functions do next to nothing.
"""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kprof.core.pyengine.spans import Span

_section_ids = itertools.count(1)


# Compiled code


def native_symbols() -> dict[str, int]:
    """Return the addresses of the `kprof_v1_*` symbols; see `_native/lib/compiled.h`."""
    return {}


def watch_parallel_for(address: int, exclusive: int, /) -> int:
    """Return the address of a wrapper that times numba's `parallel_for`, which is at `address`.

    `exclusive` is the address of the threading layer's `get_thread_id` if the layer can run only
    one loop at a time, and otherwise 0.
    """
    return address


def name_loop(body: int, span: Span, /) -> None:
    """Give the name and source location of `span` to the loop whose body is at this address."""


def record_all_loops(record: bool, /) -> None:
    """Set whether parallel loops with no annotation inside them are recorded."""


def emit_native_spans(count: int, /) -> None:
    """Emit spans as compiled code does, so that their cost can be measured."""


def is_delivering_queued() -> bool:
    """Whether the event that this thread is delivering came from the queue, and so is late."""
    return False


def flush() -> int:
    """Deliver the events that native code has queued. Return how many did not fit in the queue."""
    return 0


# Kokkos


def next_section_id() -> int:
    """Return a new section id. On the C engine, Kokkos's sections share the same series."""
    return next(_section_ids)


def kokkos_connected() -> bool:
    """Whether Kokkos has loaded the engine as its tool."""
    return False


def rewrite_kokkos_metadata() -> None:
    """Write Kokkos's metadata again, for a recording that started after Kokkos did."""


# NumPy's and numba's arrays


def watch_blocks(sink: int, watch: bool, /) -> None:
    """Set whether a sink records arrays. Listeners get them while any sink does."""


def watching_blocks() -> bool:
    """Whether any sink records arrays."""
    return False


def emit_native_blocks(count: int, /) -> None:
    """Emit `count` allocations and deallocations as NumPy would, to measure their cost."""


def watch_numpy(extension: ModuleType, watch: bool, /) -> bool:
    """Start or stop intercepting the allocations of NumPy's core module. Return True on success."""
    return False


def numpy_has_reported() -> bool:
    """Whether NumPy has ever reported an allocation."""
    return False


def watch_nrt(address: int, checking: bool, /) -> int:
    """Return the address of a wrapper for the numba array allocator at `address`.

    `checking` is true for the allocator that numba uses under NUMBA_DEBUG_NRT.
    """
    return address


def rename_block(address: int, name: str, /) -> None:
    """Rename the memory block that starts at this address, if its allocation was recorded."""


def set_allocation_site_rules(rules: tuple[tuple[str, str | None, bool | None], ...], /) -> None:
    """Set the rules that choose the line of Python after which a memory block is named.

    Each is (prefix of a file's path, function name or None for any, action), and the first that
    matches a frame applies. True names the block after that frame's line, False leaves the block
    out, and None looks at the calling frame. If no rule matches, the action is True.
    """


def switch_track(track: object, /) -> None:
    """Say that this thread starts a step of the task with this track. None says that it ended.

    The C engine caches each thread's track, and needs this for a scheduler whose tasks share one
    `contextvars` context.
    """


def set_native_event_builder(build: Callable[..., Any], /) -> None:
    """Set the function that builds native events; see `_native_event` in `detailed_events.py`."""


# The line sampler. The C engine has these only on the systems that its sampler supports.


def start_sampler(sink: int, rate: int, /) -> str | None:
    """Start writing samples to a sink, at `rate` hertz. Return None, or why that is impossible."""
    return "the sampler needs the C engine"


def stop_sampler(sink: int, /) -> None:
    """Write the samples that are waiting, and write no more to this sink."""


def suspend_sampler() -> None:
    """End the sampler's own thread and its timers, as before a fork. Calls nest."""


def resume_sampler() -> None:
    """Undo one call of `suspend_sampler`."""


def resume_sampler_after_fork() -> None:
    """Restart the sampler's thread, as soon as the running call of `os.fork()` has returned."""


def set_unsampled_thread(native_id: int, /) -> None:
    """Leave a thread of kprof's that blocks all signals out of the samples. 0 means none."""


def set_own_files(prefix: bytes, is_own: bool, /) -> bool:
    """Say whether the files whose paths start with `prefix` are the program's own.

    Return False if there is no room for another rule.
    """
    return False


def add_compiled_object(data: bytes, address: int, size: int, entries: bytes, /) -> bool:
    """Register the ELF object whose code, of `size` bytes, is loaded at `address`.

    `entries` are packed `kp_unwind_entry` structures. Return False if there is no room.
    """
    return False


def save_source(path: bytes, text: bytes, /) -> None:
    """Save a source file's text in each trace file that gets samples."""
