"""The C loops that reading and analysis use, or None on the Python engine."""

import os

__all__ = ["scan"]

try:
    if os.environ.get("KPROF_ENGINE", "").lower() == "python":
        raise ImportError
    from kprof._native import _scan as scan
except ImportError:
    scan = None  # type: ignore[assignment]
