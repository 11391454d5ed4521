"""The stream behind a Cuda space, with the memory that its queued work needs."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from kprof.common.forks import fork_safe_lock
from kprof.integrations.cuda import collect, hooks_suppressed, stream_dev_id
from kprof.spaces.gpu.package import cuda, driver
from kprof.spaces.gpu.target import SIMULATED

_LEGACY_DEFAULT = 1  # the default stream's number in the CUDA array interface
_MAX_USER_STREAMS = 256

_lock = fork_safe_lock()  # reentrant, because a finalizer can run while it is held
_contexts: dict[int, Any] = {}  # by id; kept alive so that their ids are never reused
# The streams that kprof created, and whose Cuda space has been freed.
_idle_streams: list["Stream"] = []
# The user's streams, by context and `dev_id`. The most recently used is last.
_user_streams: dict[tuple[int, int], "Stream"] = {}
# For each stream, events with the buffers that must stay alive until the device reaches them.
_held_buffers: dict["Stream", deque[tuple[Any, Any]]] = {}


class Stream:
    """Wraps `raw`, a numba stream or 0. Construct it while `device` is current."""

    def __init__(self, device: int, raw: Any) -> None:
        self.device, self.raw = device, raw
        self.dev_id = stream_dev_id(raw, device)
        self.context = _current_context()
        self._scratch: dict[Any, Any] = {}
        # How many operations were queued, and are known to be done.
        self._queued = self._finished = 0
        # For each idle stream, by `dev_id`, how many of its operations this stream has waited for.
        self._waited_for: dict[int, int] = {}

    @property
    def number(self) -> int:
        """The stream's number in the CUDA array interface."""
        return _LEGACY_DEFAULT if SIMULATED else int(self.raw) or _LEGACY_DEFAULT

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that makes this stream's device current."""
        return on_device(self.device)

    def before_queueing(self) -> None:
        """Call this before queueing work. It orders that work after what is on the idle streams.

        The user cannot fence a space that has been freed, so its work has to come first.
        """
        with _lock:
            self._queued += 1
        if SIMULATED:
            return
        for other in tuple(_idle_streams):
            known = max(other._finished, self._waited_for.get(other.dev_id, 0))
            if other.context == self.context and (queued := other._queued) > known:
                event = cuda.event(timing=False)
                event.record(other.raw)
                event.wait(self.raw)
                self._waited_for[other.dev_id] = queued

    def scratch(self, key: Any, size: int, dtype: np.dtype[Any]) -> Any:
        """Return a device array for `key`, which only this stream and this thread will reuse."""
        name = (threading.get_ident(), key, size, dtype)
        if name not in self._scratch:
            self._scratch[name] = cuda.device_array(size, dtype)
        return self._scratch[name]

    def hold(self, buffers: Any) -> None:
        """Keep buffers alive until the work that is queued now has finished."""
        if not SIMULATED:
            event = cuda.event(timing=False)
            event.record(self.raw)
            with _lock:
                _held_buffers.setdefault(self, deque()).append((event, buffers))
            self._release_finished_buffers()

    def _release_finished_buffers(self) -> None:
        """Free the held buffers, on every stream of this context, whose work has finished."""
        done = []  # freed after the lock is released, because freeing calls listeners
        with _lock:
            for stream, queue in tuple(_held_buffers.items()):
                # A stream's events complete in order, so stop at the first unfinished one.
                while queue and stream.context == self.context and queue[0][0].query():
                    done.append(queue.popleft())
                if not queue:
                    del _held_buffers[stream]

    def wait(self, whole_device: bool = False) -> None:
        """Wait for this stream, or for the whole device. Then report the device times."""
        queued = self._queued
        with self.current():
            if whole_device:
                cuda.synchronize()
            elif self.raw or not SIMULATED:
                (self.raw or cuda.default_stream()).synchronize()
            self._finished = queued
            self._release_finished_buffers()
            collect()


def _current_context() -> int:
    """Return an id for the current context.

    `cuda.close()` destroys a context, along with its streams and its loaded code.
    """
    context = None if SIMULATED else cuda.current_context()
    _contexts[id(context)] = context
    return id(context)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a device current, and suppress the numba.cuda hooks: spaces record their own events."""
    with cuda.gpus[device], hooks_suppressed():
        yield


def acquire(device: int, raw: Any) -> Stream:
    """Return a Stream for the user's stream `raw`. If it is None, reuse or create one."""
    is_ours = hasattr(raw, "auto_synchronize") if SIMULATED else isinstance(raw, driver.Stream)
    is_stream = is_ours or (type(raw) is int and raw == 0)
    if raw is not None and not is_stream:
        raise TypeError(
            f"stream must be a numba stream, or 0 for the default one, not {raw!r}. For another "
            f"library's, use {cuda.__name__}.external_stream"
        )
    with on_device(device):
        if raw is not None:
            return _remembered(Stream(device, raw))
        context = _current_context()
        with _lock:
            for stream in reversed(tuple(_idle_streams)):
                if stream.context == context:
                    _idle_streams.remove(stream)
                    return stream
        return Stream(device, cuda.stream())


def _remembered(new: Stream) -> Stream:
    """Return the existing Stream for the same user's stream as `new`, or else store `new`.

    A space can be freed while its work is still queued, and its scratch arrays must outlive that
    work.
    """
    key = (new.context, new.dev_id)
    with _lock:
        _user_streams[key] = stream = _user_streams.pop(key, new)
        if len(_user_streams) > _MAX_USER_STREAMS:
            del _user_streams[next(iter(_user_streams))]
    return stream


def release(stream: Stream) -> None:
    """Keep a stream for the next space, so that `space=Cuda()` in a loop uses only one stream."""
    _idle_streams.append(stream)
