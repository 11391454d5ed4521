"""Records waits for the device as fences.

These are the program's own `synchronize` calls, `kprof.fence`, and the waits that `--fence` adds.
"""

from collections.abc import Callable
from typing import Any

from kprof.common.devices import device_id
from kprof.core.backend import engine
from kprof.core.options import FORCED_FENCE_NAME, fences_are_forced
from kprof.integrations.cuda import adapter, driver, graphs, state, streams, timing
from kprof.tracefile import layout as fmt

FENCE_AFTER_EACH_LAUNCH = fences_are_forced()  # and after each copy


def _record_wait(
    receiver: str, stream: Any, call: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    """Return `call(*args)`, recorded as a fence named "<receiver>.synchronize at <site>".

    If `stream` is None, the fence is on the whole device.
    """
    if not state.should_record():
        return call(*args)
    file, line, site = state.call_site()
    if stream is None:
        dev_id = device_id("Cuda", driver.current_device(), 0)
    else:
        dev_id = streams.current_dev_id(stream)
    with engine.Span(fmt.FENCE, f"{receiver}.synchronize at {site}", dev_id, file, line):
        result = call(*args)
    timing.collect()
    return result


def on_device_wait(call: Callable[..., Any], *args: Any) -> Any:
    return _record_wait("cuda", None, call, args)


def on_stream_wait(call: Callable[..., Any], *args: Any) -> Any:
    return _record_wait("stream", args[0] or 0, call, args)


def on_event_wait(call: Callable[..., Any], *args: Any) -> Any:
    return _record_wait("event", None, call, args)


def force(stream: Any) -> None:
    """Wait for a stream on which work was just queued, as `--fence` asks."""
    handle = streams.handle_of(stream) if driver.started() else None
    try:
        if handle and driver.is_capturing(handle):
            return
        with engine.Span(fmt.FENCE, FORCED_FENCE_NAME, streams.current_dev_id(stream), "", 0):
            if handle:
                with driver.relaxed_capture_mode():
                    driver.call("cuStreamSynchronize", handle)
    except driver.DriverError as error:
        _notify_failed_wait(error)
    timing.collect()


def fence(name: str, file: str, line: int) -> None:
    """Implement `kprof.fence`: wait for every context that numba.cuda has made, on any thread."""
    if not driver.started():
        for package in adapter.imported_packages():
            state.notify_unsupported(adapter.driver_problems(package))
    contexts = [(0, None)] if state.simulator_used else adapter.contexts_in_use()
    for device, context in contexts:
        if driver.started() and graphs.capture_in_progress(streams.as_int(context)):
            state.notify_once(
                "capture",
                "kprof.fence() did not wait for the GPU, as that would have invalidated a CUDA "
                "graph capture. Call it before the capture begins, or after it ends.",
            )
            continue
        with engine.Span(fmt.FENCE, name, device_id("Cuda", device, 0), file, line):
            try:
                if driver.started():
                    with driver.in_context(streams.as_int(context)):
                        driver.call("cuCtxSynchronize")
            except driver.CaptureInvalidated:
                state.notify_once(
                    "invalidated",
                    "kprof.fence() was called during a CUDA graph capture that it could not "
                    "detect, and has invalidated it. Call it before the capture begins, or after "
                    "it ends.",
                )
            except driver.DriverError as error:
                _notify_failed_wait(error)
    timing.collect()


def _notify_failed_wait(error: driver.DriverError) -> None:
    """Report a failed wait as a notice.

    It is not raised: a kernel's fault stays with its context, so the program's next CUDA call gets
    the same error.
    """
    state.notify_once(f"wait: {error}", f"could not wait for the GPU: {error}")
