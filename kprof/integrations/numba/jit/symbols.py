"""Binds the symbols that compiled code refers to. Cached code is bound again in each process."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core.caching import Cache
from numba.np.ufunc import parallel

from kprof.core.backend import engine
from kprof.integrations.mismatch import tolerating_mismatch
from kprof.integrations.numba import allocator
from kprof.integrations.numba.jit import SYMBOLS
from kprof.integrations.patches import Patches

_PARALLEL_FOR = "numba_parallel_for"
_zero = ctypes.c_uint32(0)


def register(enabled: bool) -> None:
    """Bind the `kprof_v1_*` symbols, and intercept numba's parallel loops and allocations.

    Unless `enabled`, and on the Python engine, the symbols are bound so that annotations do
    nothing.
    """
    addresses = engine.native_symbols() if enabled else {}
    for symbol in SYMBOLS:
        # Every call is guarded by one of the two flags, "enabled" and "watchers". So binding the
        # symbols to a zero switches annotations off, even in cached code.
        binding.add_symbol(symbol, addresses.get(symbol) or ctypes.addressof(_zero))
    if addresses:
        Patches().wrap(parallel, "_load_threading_functions", _intercepting_after_load)
        _intercept_parallel_for()
        allocator.install()
    if not enabled:
        Patches().wrap(Cache, "_index_key", _with_separate_key)


def _intercepting_after_load(load: Callable[..., None]) -> Callable[..., None]:
    """Wrap numba's loader of the threading layer, to intercept the layer once it is loaded."""

    def load_and_intercept(*args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        with tolerating_mismatch("numba", "parallel loops are not recorded"):
            _intercept_parallel_for()

    return load_and_intercept


def _intercept_parallel_for() -> None:
    """Route numba's `parallel_for` through libkprof, which times each loop's workers."""
    if address := binding.address_of_symbol(_PARALLEL_FOR):  # None until numba starts its threads
        # libkprof needs to know if the layer is workqueue, which runs only one loop at a time.
        workqueue = sys.modules.get("numba.np.ufunc.workqueue")
        workqueue_thread_id = 0
        if workqueue and workqueue.parallel_for == address:
            workqueue_thread_id = workqueue.get_thread_id
        binding.add_symbol(_PARALLEL_FOR, engine.watch_parallel_for(address, workqueue_thread_id))


def _with_separate_key(index_key: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Wrap the cache's key function, to keep code compiled with KPROF_JIT=0 in separate entries."""
    return lambda *args: (*index_key(*args), "KPROF_JIT=0")
