"""`scan` is the C module that speeds up reading and analysis.

It is None if the module was not built, or if KPROF_ENGINE=python. Callers then use NumPy.
"""

import os

__all__ = ["scan"]

try:
    if os.environ.get("KPROF_ENGINE", "").lower() == "python":
        raise ImportError
    from kprof._native import _scan as scan
except ImportError:
    scan = None  # type: ignore[assignment]
