"""A `dev_id` for each stream. The default stream is instance 1 of its device."""

import functools
import itertools
import threading
import weakref
from typing import Any

from kprof.common.devices import INSTANCES, device_id
from kprof.integrations.cuda import adapter, driver, state

LEGACY, PER_THREAD = 1, 2  # the driver's handles for its two kinds of default stream
_MOST = INSTANCES - 2

_dev_id = functools.lru_cache(maxsize=256)(device_id)
_numbers = itertools.count()
_by_id: dict[int, int] = {}
_simulated: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_own = threading.local()


def stream_dev_id(stream: Any, device: int = 0) -> int:
    """Return the `dev_id` of a stream on a device. 0 or None is the default stream."""
    return _dev_id("Cuda", device, _instance(stream))


def current_dev_id(stream: Any) -> int:
    """Return a stream's `dev_id` on this thread's device."""
    return stream_dev_id(stream, driver.current_device())


def handle_of(stream: Any) -> int:
    """Return a handle that means this stream, whichever kind of default stream is in force."""
    if type(stream) is int:
        handle = stream
    elif hasattr(stream, "handle"):
        handle = as_int(stream.handle)
    elif hasattr(stream, "__cuda_stream__"):
        handle = as_int(stream.__cuda_stream__()[1])
    else:
        handle = as_int(stream)
    return handle or _default_handle()


@functools.cache
def _default_handle() -> int:
    return PER_THREAD if adapter.default_is_per_thread() else LEGACY


def as_int(value: Any) -> int:
    """Return a handle or an address, which may come from ctypes or from cuda.bindings."""
    return value if type(value) is int else int(getattr(value, "value", value) or 0)


def _instance(stream: Any) -> int:
    if adapter.simulated():
        state.simulator_used = True
        if not (stream and hasattr(stream, "synchronize")):  # the simulator takes anything
            return 1
        return _simulated.get(stream) or _simulated.setdefault(stream, _next_instance())
    return instance_of(handle_of(stream)) if adapter.is_loaded() else 1


def instance_of(handle: int) -> int:
    if handle == LEGACY:
        return 1
    if handle == PER_THREAD:
        if not hasattr(_own, "instance"):
            _own.instance = _next_instance()
        return int(_own.instance)
    try:
        key = driver.stream_id(handle) if driver.started() else -handle
    except driver.DriverError:
        key = -handle
    if instance := _by_id.get(key):
        return instance
    if len(_by_id) >= _MOST:  # instances have 17 bits, so they have begun to repeat anyway
        _by_id.clear()
    return _by_id.setdefault(key, _next_instance())


def _next_instance() -> int:
    return 2 + next(_numbers) % _MOST
