"""Replaces the functions of numba's runtime (NRT) that allocate arrays, to record allocations.

Code is bound to those functions when it is compiled or loaded from the cache. So the replacements
are installed before any recording starts, and are never removed. While nothing is recording, they
only call the originals.
"""

from llvmlite import binding
from numba.core.runtime import _nrt_python

from kprof.core.backend import engine

# For each allocator, whether it is the checking variant that NUMBA_DEBUG_NRT=1 selects.
_IS_CHECKING_ALLOCATOR = {"MemInfo_alloc_aligned": False, "MemInfo_alloc_safe_aligned": True}


def install() -> bool:
    """Install the replacements. Return whether any of them was not installed already."""
    helpers = _nrt_python.c_helpers
    changed = False
    for name in _IS_CHECKING_ALLOCATOR.keys() & helpers.keys():
        address = engine.watch_nrt(helpers[name], _IS_CHECKING_ALLOCATOR[name])
        if address != helpers[name]:
            helpers[name] = address  # numba binds this table when it starts its runtime
            binding.add_symbol(f"NRT_{name}", address)  # in case the runtime has started already
            changed = True
    return changed
