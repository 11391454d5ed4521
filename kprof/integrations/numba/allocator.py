"""Standing in for the functions through which compiled code allocates arrays.

Code is bound to them as it is compiled or loaded, so they go in before any recording, and stay.
With no recording they only pass the call on.
"""

from llvmlite import binding
from numba.core.runtime import _nrt_python

from kprof.core.backend import engine

_CHECKS = {"MemInfo_alloc_aligned": False, "MemInfo_alloc_safe_aligned": True}


def install() -> bool:
    """Return whether they were not in place before."""
    helpers, changed = _nrt_python.c_helpers, False
    for name in _CHECKS.keys() & helpers.keys():
        address = engine.watch_nrt(helpers[name], _CHECKS[name])
        if address != helpers[name]:
            helpers[name], changed = address, True  # numba binds these when it starts its runtime
            binding.add_symbol(f"NRT_{name}", address)  # which it may have done already
    return changed
