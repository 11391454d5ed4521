"""Fences: the program's own waits, `kprof.fence`, and those that `--fence` adds."""

import os
from collections.abc import Callable
from typing import Any

from kprof.common.devices import device_id
from kprof.core.backend import engine
from kprof.integrations.cuda import adapter, driver, state, streams, timing
from kprof.tracefile import layout as fmt

_FORCED_NAME = "kprof --fence"
FORCED = os.environ.get("KPROF_FENCE") == "1"


def reported(word: str, stream: Any, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Make one of the program's waits a fence. With None for `stream`, it is the whole device's."""
    if not state.reporting():
        return call(*args)
    file, line, site = state.call_site()
    if stream is None:
        dev_id = device_id("Cuda", driver.current_device(), 0)
    else:
        dev_id = streams.current_dev_id(stream)
    with engine.Span(fmt.FENCE, f"{word}.synchronize at {site}", dev_id, file, line):
        result = call(*args)
    timing.collect()
    return result


def for_device(call: Callable[..., Any], *args: Any) -> Any:
    return reported("cuda", None, call, args)


def for_stream(call: Callable[..., Any], *args: Any) -> Any:
    return reported("stream", args[0] or 0, call, args)


def for_event(call: Callable[..., Any], *args: Any) -> Any:
    return reported("event", None, call, args)


def force(stream: Any) -> None:
    """Wait for the stream on which something was just queued."""
    handle = streams.handle_of(stream) if driver.started() else None
    try:
        if handle and driver.is_capturing(handle):
            return
        with engine.Span(fmt.FENCE, _FORCED_NAME, streams.current_dev_id(stream), "", 0):
            if handle:
                with driver.beside_captures():
                    driver.call("cuStreamSynchronize", handle)
    except driver.DriverError as error:
        _tell(error)
    timing.collect()


def fence(name: str, file: str, line: int) -> None:
    """Wait for each context that numba.cuda has made, on whichever thread."""
    if not driver.started():
        state.notify_unknown(adapter.driver_problems())
    for device, context in [(0, None)] if state.simulator_used else adapter.contexts_in_use():
        with engine.Span(fmt.FENCE, name, device_id("Cuda", device, 0), file, line):
            try:
                if driver.started():
                    with driver.inside(streams.as_int(context)):
                        driver.call("cuCtxSynchronize")
            except driver.DriverError as error:
                _tell(error)
    timing.collect()


def _tell(error: driver.DriverError) -> None:
    """A kernel's fault stays with its context, so the program's next CUDA call meets it too."""
    state.notify_once(f"wait: {error}", f"could not wait for the GPU: {error}")
