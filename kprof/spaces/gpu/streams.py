"""A stream, with the memory that its queued work needs."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import cuda

from kprof.integrations import cuda as profiling
from kprof.spaces.gpu.target import SIMULATED

_LEGACY_DEFAULT = 1  # its number in the CUDA array interface
_MOST_REMEMBERED = 256

_lock = threading.RLock()  # a finalizer may run at any time, even while it is held
_contexts: dict[int, Any] = {}  # kept, so that their ids are never used again
_idle: list["Stream"] = []  # kprof's own streams whose space has gone
_theirs: dict[tuple[int, int], "Stream"] = {}  # the most recently used is last
_held: dict["Stream", deque[tuple[Any, Any]]] = {}  # events, with the buffers that they set free


class Stream:
    def __init__(self, device: int, raw: Any) -> None:
        self.device, self.raw = device, raw
        self.dev_id = profiling.stream_dev_id(raw, device)
        self.context = _current_context()
        self._scratch: dict[Any, Any] = {}
        self._queued = self._finished = 0  # counts of operations
        self._followed: dict[int, int] = {}  # how many of each idle stream's this one comes after

    @property
    def number(self) -> int:
        return _LEGACY_DEFAULT if SIMULATED else int(self.raw) or _LEGACY_DEFAULT

    def current(self) -> contextlib.AbstractContextManager[None]:
        return on_device(self.device)

    def make_way(self) -> None:
        """Call before queueing. Nobody can fence a space that has gone, so come after its work."""
        self._queued += 1
        for other in () if SIMULATED else tuple(_idle):
            known = max(other._finished, self._followed.get(other.dev_id, 0))
            if other.context == self.context and (queued := other._queued) > known:
                event = cuda.event(timing=False)
                event.record(other.raw)
                event.wait(self.raw)
                self._followed[other.dev_id] = queued

    def scratch(self, key: Any, size: int, dtype: np.dtype[Any]) -> Any:
        """Return an array that stays allocated, and that no other stream or thread uses."""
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
                _held.setdefault(self, deque()).append((event, buffers))
            self._let_go()

    def _let_go(self) -> None:
        done = []  # freed after the lock, since listeners hear of that
        with _lock:
            for stream, queue in tuple(_held.items()):
                # A stream's events finish in order, so none behind an unfinished one is asked.
                while queue and stream.context == self.context and queue[0][0].query():
                    done.append(queue.popleft())
                if not queue:
                    del _held[stream]

    def wait(self, whole_device: bool = False) -> None:
        queued = self._queued
        with self.current():
            if whole_device:
                cuda.synchronize()
            elif self.raw or not SIMULATED:
                (self.raw or cuda.default_stream()).synchronize()
            self._finished = queued
            self._let_go()
            profiling.collect()


def _current_context() -> int:
    """Return a number for the context. `cuda.close()` ends one, with its streams and its code."""
    context = None if SIMULATED else cuda.current_context()
    _contexts[id(context)] = context
    return id(context)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a device current. What happens inside is kprof's to report, and not the hooks'."""
    with cuda.gpus[device], profiling.covered():
        yield


def acquire(device: int, raw: Any) -> Stream:
    """Wrap a stream of the user's, or with None, take one of kprof's own."""
    is_stream = hasattr(raw, "auto_synchronize") or (type(raw) is int and raw == 0)
    if raw is not None and not is_stream:
        raise TypeError(
            f"stream must be a numba stream, or 0 for the default one, not {raw!r}. For another "
            "library's, use numba.cuda.external_stream"
        )
    with on_device(device):
        if raw is not None:
            return _remembered(Stream(device, raw))
        context = _current_context()
        with _lock:
            for stream in reversed(tuple(_idle)):
                if stream.context == context:
                    _idle.remove(stream)
                    return stream
        return Stream(device, cuda.stream())


def _remembered(new: Stream) -> Stream:
    """A space on the user's stream can go while its work is queued, but its scratch must stay."""
    key = (new.context, new.dev_id)
    with _lock:
        _theirs[key] = stream = _theirs.pop(key, new)
        if len(_theirs) > _MOST_REMEMBERED:
            del _theirs[next(iter(_theirs))]
    return stream


def release(stream: Stream) -> None:
    """Keep a stream for the next space, so that `space=Cuda()` in a loop is one stream."""
    _idle.append(stream)
