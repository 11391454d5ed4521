"""Locks that a forked child can take, even if a thread that it lacks held them."""

import os
import threading
import weakref


class Guarded:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may emit while its thread reads the results
        _everyone[id(self)] = self


_everyone: weakref.WeakValueDictionary[int, Guarded] = weakref.WeakValueDictionary()


def _reset() -> None:
    for guarded in list(_everyone.values()):
        guarded._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
