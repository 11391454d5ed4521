"""Resetting state in a forked child, which has only the thread that called `fork`."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in each forked child, after the callbacks that were registered before it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def fork_safe_lock() -> threading.RLock:
    """Return a reentrant lock that a forked child can take, even if another thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_orphaned_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # free, or held by the forking thread, which releases it
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` does for its own locks


after_fork(_release_orphaned_locks)
