"""Detects CUDA graph captures, which a wait for the device would invalidate.

The driver cannot say whether a context has a capture in progress. It can be asked about all the
blocking streams at once, but about a non-blocking stream only by its handle, and a handle whose
stream has been destroyed can crash it. So this asks only about streams that are known to be alive.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from kprof.core.backend import engine
from kprof.integrations.cuda import adapter, driver, streams
from kprof.tracefile import layout as fmt

_builders: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by `id`
_noted_epoch = 0


def note_captured_work(epoch: int) -> None:
    """Note in the trace that a launch or a copy went into a graph, whose replays are not seen."""
    global _noted_epoch
    if epoch != _noted_epoch:
        _noted_epoch = epoch
        engine.write_meta(fmt.CUDA_GRAPH, "1")


def on_stream_conversion(call: Callable[..., Any], stream: Any) -> Any:
    """The hook that numba-cuda calls with the `stream` of `kernel[grid, block, stream]`."""
    if adapter.is_graph_builder(stream):
        _builders[id(stream)] = stream
    return call(stream)


def capture_in_progress(context: int) -> bool:
    """Whether a graph is being captured, as far as that can be found out."""
    with contextlib.suppress(driver.DriverError), driver.in_context(context):
        return (
            driver.is_capturing(streams.LEGACY)
            or any(map(driver.is_capturing, adapter.current_library_streams()))
            or any(map(adapter.is_building, list(_builders.values())))
        )
    return False  # a wait fails too, and reports it
