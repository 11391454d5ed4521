"""Choosing the engine: the C engine if it was built, unless KPROF_ENGINE is "python"."""

import _thread
import os
from typing import TYPE_CHECKING

from kprof.common.console import notify

# An environment variable, so that child processes do not repeat the notice.
_ANNOUNCED = "_KPROF_ENGINE_ANNOUNCED"

#: Whether this is not the process's main interpreter. Python 3.11 cannot tell.
IN_SUBINTERPRETER = not getattr(_thread, "_is_main_interpreter", lambda: True)()
_SUBINTERPRETER_REASON = "cannot be loaded in a subinterpreter"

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
            # A missing module gives "cannot import name '_engine' from ...".
            built = "_engine' from" not in str(error)
            fallback_reason = f"did not load ({error})" if built else "was not built"
            if built and IN_SUBINTERPRETER:
                fallback_reason = _SUBINTERPRETER_REASON
    if _choice == "python" or fallback_reason:
        from kprof.core import pyengine as engine

__all__ = ["IN_SUBINTERPRETER", "announce_fallback", "engine", "fallback_reason"]


def announce_fallback() -> None:
    """If the C engine is unavailable, say so, once for this process and all its children."""
    # In a subinterpreter there is nothing to fix, and numba, which needs the C engine, cannot run.
    if fallback_reason not in (None, _SUBINTERPRETER_REASON) and _ANNOUNCED not in os.environ:
        os.environ[_ANNOUNCED] = "1"
        notify(
            f"using the slower Python engine, as the C engine {fallback_reason}. "
            "Annotations inside compiled code do nothing on the Python engine. "
            "Install a C compiler and reinstall kprof, or set KPROF_ENGINE=python to hide this."
        )
