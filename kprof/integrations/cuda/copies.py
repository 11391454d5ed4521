"""Copies and fills, seen at the driver's functions, which every way of copying comes down to."""

import ctypes
from collections.abc import Callable
from numbers import Integral
from typing import Any

from kprof.core import detailed_events
from kprof.integrations.cuda import event_pairs, memory, state, streams, timing
from kprof.integrations.cuda.operations import Operation
from kprof.integrations.cuda.state import thread

_SPACES = {"H": "Host", "D": "Cuda"}
_WORDS = {"HtoD": "to device", "DtoH": "to host", "DtoD": "on device"}


def operation(direction: str, dst: int, src: int, size: int, stream: Any) -> Operation:
    """Describe a copy. `direction` is as in the driver's names: "HtoD", "DtoH" or "DtoD"."""
    file, line, site = state.call_site()
    name = f"copy {_WORDS[direction]} at {site}"
    if argument := thread.argument:
        name = f"{argument.label} {_WORDS[direction]}"
        argument.place(dst if direction == "HtoD" else src, size)
    sides = (
        memory.describe(dst, size, _SPACES[direction[-1]]),
        memory.describe(src, size, _SPACES[direction[0]]),
    )
    dev_id = streams.current_dev_id(stream)
    manager = detailed_events.copying(
        name, *sides, dev_id, file, line, implicit=argument is not None
    )
    return Operation(manager, stream, with_copies=True)


def copy(direction: str, call: Callable[..., Any], *args: Any) -> Any:
    """Stand in for cuMemcpy*(dst, src, size[, stream])."""
    if not state.reporting():
        return fill(call, *args)
    dst, src, size = map(_number, args[:3])
    stream = _stream_in(args)
    with operation(direction, dst, src, size, stream):
        owner = thread.timing  # None if another thread has just paused
        result = event_pairs.run(owner, stream, None, call, args) if owner else call(*args)
    if direction == "DtoH":  # often a worker's last act, and a pool ends its workers with a signal
        timing.collect()
    return result


def fill(call: Callable[..., Any], *args: Any) -> Any:
    """Stand in for cuMemset*(dst, value, count[, stream]), which is timed only for `queued`."""
    owner = thread.timing
    if owner is None or not owner.with_copies or thread.argument:
        return call(*args)
    return event_pairs.run(owner, _stream_in(args), None, call, args)


def _number(value: Any) -> int:
    """Return an address or a size. The host's side may be a buffer, and then its address is 0."""
    if isinstance(value, (int, Integral, ctypes.c_void_p, ctypes.c_size_t)):
        return streams.as_int(value)
    return int(value) if type(value).__name__ == "CUdeviceptr" else 0


def _stream_in(args: tuple[Any, ...]) -> int:
    return streams.handle_of(args[3] if len(args) > 3 else 0)
