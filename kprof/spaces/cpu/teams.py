"""Chooses the threads that run a host kernel.

It also avoids two cases in which numba's pool would abort the process: entering the workqueue layer
twice, and using OpenMP after a fork.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba.np.ufunc import parallel

from kprof.common.console import notify_once
from kprof.common.forks import after_fork
from kprof.spaces.base import Space
from kprof.spaces.host import Threads


class Team(ctypes.Structure):
    """The threads for a launch. Compiled code reads this structure; see `intrinsics`.

    If `parallel_for` is null, the calling thread runs every partition in turn.
    """

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("size", ctypes.c_ssize_t),
        ("get_size", ctypes.c_void_p),  # called if `size` is 0
    )


_teams: dict[tuple[int, bool], Team] = {}  # never emptied, since kernels hold their addresses
# Held while a launch uses the workqueue layer. It must not be reentrant.
_workqueue_lock = threading.Lock()
_pool_is_unusable = False  # whether this process was forked after OpenMP had started


def on_team(call: Callable[..., Any], space: Space) -> Callable[..., Any]:
    """Return `call` with its first argument, the address of the space's team, filled in."""
    if not isinstance(space, Threads):
        return functools.partial(call, _team_address(1, pooled=False))
    numba.get_num_threads()  # starts the pool
    size = space._n or 0
    if _pool_is_unusable:
        notify_once(
            "Threads runs on one thread in this forked process, since OpenMP cannot survive a "
            'fork. To use more, start processes with "spawn", or set '
            "NUMBA_THREADING_LAYER=workqueue."
        )
    pooled = _team_address(size, pooled=not _pool_is_unusable)
    unpooled = _team_address(size, pooled=False)
    if numba.threading_layer() != "workqueue":
        return functools.partial(call, pooled)

    def one_at_a_time(*args: Any) -> Any:
        # This layer aborts if it is entered twice, so a second launch runs on its calling thread.
        # Waiting instead would deadlock a launch made by one of the layer's own workers. Those are
        # recognised as threads that Python did not start.
        if isinstance(threading.current_thread(), threading._DummyThread):
            return call(unpooled, *args)
        if not _workqueue_lock.acquire(blocking=False):
            return call(unpooled, *args)
        try:
            return call(pooled, *args)
        finally:
            _workqueue_lock.release()

    return one_at_a_time


def _team_address(size: int, pooled: bool) -> int:
    """Return the address of a Team.

    A `size` of 0 means `numba.get_num_threads()` at each launch.
    """
    parallel_for = binding.address_of_symbol("numba_parallel_for") if pooled else None
    team = Team(parallel_for, size, binding.address_of_symbol("get_num_threads"))
    return ctypes.addressof(_teams.setdefault((size, pooled), team))


def reset_after_fork(clear_shortcuts: Callable[[], None]) -> None:
    """Reset this module in each forked child.

    If the child cannot use the pool, call `clear_shortcuts`, since shortcuts refer to the pool.
    """

    def in_child() -> None:
        global _pool_is_unusable, _workqueue_lock
        _workqueue_lock = threading.Lock()
        if parallel._is_initialized and numba.threading_layer() == "omp":
            _pool_is_unusable = True
            clear_shortcuts()

    after_fork(in_child)
