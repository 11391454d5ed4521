"""Binding the symbols that compiled code refers to. Cached code is bound anew in each process."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core.caching import Cache
from numba.np.ufunc import parallel

from kprof.core.backend import engine
from kprof.integrations.numba import allocator
from kprof.integrations.patches import Patches

_NAMES = ("enabled", "watchers", "begin", "end", "push", "unwind", "pop", "mark")
_LAUNCHER = "numba_parallel_for"
_zero = ctypes.c_uint32(0)


def register(enabled: bool) -> None:
    addresses = engine.native_symbols() if enabled else {}
    for symbol in (f"kprof_v1_{name}" for name in _NAMES):
        # Every call is guarded by one of the two flags, so a zero switches cached code off too.
        binding.add_symbol(symbol, addresses.get(symbol) or ctypes.addressof(_zero))
    if addresses:
        Patches().wrap(parallel, "_load_threading_functions", _then_watching)
        _watch_launcher()
        allocator.install()
    if not enabled:
        Patches().wrap(Cache, "_index_key", _apart)


def _then_watching(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_watch(layer: Any) -> None:
        load(layer)
        _watch_launcher()

    return load_and_watch


def _watch_launcher() -> None:
    if address := binding.address_of_symbol(_LAUNCHER):  # None until numba starts its threads
        queue = sys.modules.get("numba.np.ufunc.workqueue")
        exclusive = queue.get_thread_id if queue and queue.parallel_for == address else 0
        binding.add_symbol(_LAUNCHER, engine.watch_parallel_for(address, exclusive))


def _apart(index_key: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Cache code that has no annotations apart, so that neither kind is taken for the other."""
    return lambda *args: (*index_key(*args), "KPROF_JIT=0")
