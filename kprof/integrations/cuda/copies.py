"""Hooks for the driver's copy and fill functions, which every way of copying ends up calling."""

import ctypes
from collections.abc import Callable
from numbers import Integral
from typing import Any

from kprof.core import detailed_events
from kprof.integrations.cuda import event_pairs, memory, state, streams, timing
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread

_SPACES = {"H": "Host", "D": "Cuda"}
_DIRECTION_NAMES = {"HtoD": "to device", "DtoH": "to host", "DtoD": "on device"}


def operation(direction: str, dst: int, src: int, size: int, stream: Any) -> Operation:
    """Return a context manager that records a copy of `size` bytes between two addresses.

    `direction` is as in the driver's function names: "HtoD", "DtoH" or "DtoD".
    """
    file, line, site = state.call_site()
    name = f"copy {_DIRECTION_NAMES[direction]} at {site}"
    if argument := thread.argument:
        name = f"{argument.label} {_DIRECTION_NAMES[direction]}"
        argument.record_allocation(dst if direction == "HtoD" else src, size)
    dst_and_src = (
        memory.describe(dst, size, _SPACES[direction[-1]]),
        memory.describe(src, size, _SPACES[direction[0]]),
    )
    dev_id = streams.current_dev_id(stream)
    manager = detailed_events.copying(
        name, *dst_and_src, dev_id, file, line, implicit=argument is not None
    )
    return Operation(manager, stream, with_copies=True)


def copy(direction: str, call: Callable[..., Any], *args: Any) -> Any:
    """The hook for `cuMemcpy*(dst, src, size[, stream])`."""
    if not state.should_record():
        return fill(call, *args)
    dst, src, size = map(_as_number, args[:3])
    stream = _stream_argument(args)
    with operation(direction, dst, src, size, stream):
        device_timing = thread.timing  # None if another thread has just paused
        result = (
            event_pairs.run(device_timing, stream, None, call, args)
            if device_timing
            else call(*args)
        )
    # A copy to the host is often the last thing that a pool's worker does before it is killed by a
    # signal, so report the device times now.
    if direction == "DtoH":
        timing.collect()
    return result


def fill(call: Callable[..., Any], *args: Any) -> Any:
    """The hook for `cuMemset*(dst, value, count[, stream])`.

    A fill has no span. It adds to the device time of an enclosing `timed_on_device` block.
    """
    device_timing = thread.timing
    if device_timing is None or not device_timing.with_copies or thread.argument:
        return call(*args)
    return event_pairs.run(device_timing, _stream_argument(args), None, call, args)


def _as_number(value: Any) -> int:
    """Return an address or a size as an int. A host buffer object gives the address 0."""
    if isinstance(value, (int, Integral, ctypes.c_void_p, ctypes.c_size_t)):
        return streams.as_int(value)
    return int(value) if type(value).__name__ == "CUdeviceptr" else 0


def _stream_argument(args: tuple[Any, ...]) -> int:
    return streams.handle_of(args[3] if len(args) > 3 else 0)
