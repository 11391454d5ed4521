"""Gives each stream a `dev_id`, which combines a device with an instance number.

Instance 0 is the whole device, 1 is its default stream, and other streams count up from 2.
"""

import functools
import itertools
import threading
import weakref
from typing import Any

from kprof.common.devices import INSTANCES_PER_DEVICE, device_id
from kprof.integrations.cuda import adapter, driver, state

LEGACY, PER_THREAD = 1, 2  # the driver's handles for its two kinds of default stream
_MAX_STREAMS = INSTANCES_PER_DEVICE - 2

_dev_id = functools.lru_cache(maxsize=256)(device_id)
_counter = itertools.count()
_instances_by_id: dict[int, int] = {}
# For each handle, the id and the instance number of the stream that had it last. The id is None if
# that stream has been seen only during a graph capture.
_last_by_handle: dict[int, tuple[int | None, int]] = {}
_simulated_instances: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_per_thread = threading.local()


def stream_dev_id(stream: Any, device: int = 0) -> int:
    """Return the `dev_id` of a stream on a device. 0 or None is the default stream."""
    return _dev_id("Cuda", device, _instance(stream))


def current_dev_id(stream: Any) -> int:
    """Return a stream's `dev_id` on this thread's device."""
    return stream_dev_id(stream, driver.current_device())


def handle_of(stream: Any) -> int:
    """Return a stream's driver handle.

    Stream 0 becomes LEGACY or PER_THREAD, whichever it means.
    """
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
    """Return a handle or an address as an int. It may come from ctypes or from cuda.bindings."""
    return value if type(value) is int else int(getattr(value, "value", value) or 0)


def _instance(stream: Any) -> int:
    """Return the instance number of a numba stream, real or simulated."""
    if adapter.simulated():
        state.simulator_used = True
        if not (stream and hasattr(stream, "synchronize")):  # the simulator accepts any object
            return 1
        return _simulated_instances.get(stream) or _simulated_instances.setdefault(
            stream, _next_instance()
        )
    if not adapter.is_loaded():
        return 1
    handle = handle_of(stream)
    if handle in (LEGACY, PER_THREAD) or not _is_capturing(handle):
        return instance_of(handle)
    # Asking for a stream's id would invalidate its capture, so go by its handle.
    last = _last_by_handle.get(handle) or _last_by_handle.setdefault(
        handle, (None, _next_instance())
    )
    return last[1]


def _is_capturing(handle: int) -> bool:
    """Whether a stream is being captured. If the driver will not say, assume that it is."""
    try:
        return driver.started() and driver.is_capturing(handle)
    except driver.DriverError:
        return True


def instance_of(handle: int) -> int:
    """Return the instance number of the stream with this handle. It must not be in a capture."""
    if handle == LEGACY:
        return 1
    if handle == PER_THREAD:
        if not hasattr(_per_thread, "instance"):
            _per_thread.instance = _next_instance()
        return int(_per_thread.instance)
    # The driver reuses handles, but never ids. The negated handle is a fallback that no id equals.
    try:
        key = driver.stream_id(handle) if driver.started() else -handle
    except driver.DriverError:
        key = -handle
    if instance := _instances_by_id.get(key):
        return instance
    # Instance numbers have 17 bits, so by now they have begun to repeat anyway.
    if len(_instances_by_id) >= _MAX_STREAMS:
        _instances_by_id.clear()
        _last_by_handle.clear()
    last_id, instance = _last_by_handle.get(handle, (0, 0))
    instance = _instances_by_id.setdefault(key, instance if last_id is None else _next_instance())
    _last_by_handle[handle] = (key, instance)
    return instance


def _next_instance() -> int:
    return 2 + next(_counter) % _MAX_STREAMS
