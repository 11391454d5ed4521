"""Which threads a host kernel runs on, and keeping numba's pool from ending the process."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.np.ufunc import parallel

from kprof.core.notices import notify
from kprof.spaces.base import Space
from kprof.spaces.host import Threads


class Team(ctypes.Structure):
    """Read by compiled code. With no launcher, the calling thread runs every part in turn."""

    _fields_ = (
        ("launcher", ctypes.c_void_p),
        ("size", ctypes.c_ssize_t),
        ("ask_size", ctypes.c_void_p),  # called if `size` is 0
    )


_teams: dict[tuple[int, bool], Team] = {}
_workqueue = threading.Lock()
_pool_is_lost = False


def on_team(call: Callable[..., Any], space: Space) -> Callable[..., Any]:
    """Return `call` with its first argument, the address of the space's team, filled in."""
    if not isinstance(space, Threads):
        return functools.partial(call, _address(1, pooled=False))
    numba.get_num_threads()  # starts the pool
    size = space._n or 0
    if _pool_is_lost:
        _explain_lost_pool()
    pooled, alone = _address(size, pooled=not _pool_is_lost), _address(size, pooled=False)
    if numba.threading_layer() != "workqueue":
        return functools.partial(call, pooled)

    def one_at_a_time(*args: Any) -> Any:
        # This layer aborts if it is entered twice. Waiting for it would hang a launch that comes
        # from one of its own workers, which are the threads that Python did not start.
        if isinstance(threading.current_thread(), threading._DummyThread):
            return call(alone, *args)
        if not _workqueue.acquire(blocking=False):
            return call(alone, *args)
        try:
            return call(pooled, *args)
        finally:
            _workqueue.release()

    return one_at_a_time


def _address(size: int, pooled: bool) -> int:
    launcher = binding.address_of_symbol("numba_parallel_for") if pooled else None
    new = Team(launcher, size, binding.address_of_symbol("get_num_threads"))
    return ctypes.addressof(_teams.setdefault((size, pooled), new))


@functools.cache
def _explain_lost_pool() -> None:
    notify(
        "Threads runs on one thread in this forked process, since OpenMP cannot survive a fork. "
        'To use more, start processes with "spawn", or set NUMBA_THREADING_LAYER=workqueue.'
    )


def after_fork(forget_launches: Callable[[], None]) -> None:
    def in_child() -> None:
        global _pool_is_lost, _workqueue
        _workqueue = threading.Lock()
        if parallel._is_initialized and numba.threading_layer() == "omp":
            _pool_is_lost = True
            forget_launches()

    os.register_at_fork(after_in_child=in_child)
