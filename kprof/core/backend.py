"""Choosing the engine: C if it was built, unless KPROF_ENGINE says "python"."""

import os
from typing import TYPE_CHECKING

from kprof.core.notices import notify

_ANNOUNCED = "_KPROF_ENGINE_ANNOUNCED"

#: Why the C engine is not in use, if that was not the user's choice.
fallback_reason: str | None = None

if TYPE_CHECKING:
    from kprof.core import pyengine as engine
else:
    _choice = os.environ.get("KPROF_ENGINE", "").lower()
    if _choice not in ("", "c", "python"):
        notify(f"KPROF_ENGINE is {_choice!r}, but must be 'c' or 'python'; ignoring it")
    if _choice != "python":
        try:
            from kprof._native import _engine as engine
        except ImportError as error:
            built = "_engine' from" not in str(error)
            fallback_reason = f"did not load ({error})" if built else "was not built"
    if _choice == "python" or fallback_reason:
        from kprof.core import pyengine as engine

__all__ = ["announce_fallback", "engine", "fallback_reason"]


def announce_fallback() -> None:
    """Say that kprof is on the slower engine, once for this process and all that it starts."""
    if fallback_reason and _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        notify(
            f"using the slower Python engine, as the C engine {fallback_reason}. "
            "Annotations inside compiled code do nothing on it. "
            "Install a C compiler and reinstall kprof, or set KPROF_ENGINE=python to hide this."
        )
