"""Finding the Python processes that the program started and that outlive it, such as daemons.

A worker has no trace file until its first event, so the trace alone does not show them all.
"""

import contextlib
import os
import time
from collections.abc import Mapping

from kprof.runtime.startup import LAUNCHED_VARIABLE

# Workers and helpers that end because the program has ended get this long to do so.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.01
# On the command line of multiprocessing's and joblib's helpers, which run none of the program.
_HELPER_MARK = b".resource_tracker "


def still_running(environment: Mapping[str, str]) -> list[int]:
    """Return the pids of the Python processes that descend from a program that has ended.

    `environment` is the one that the program was given. Without /proc, the result is empty.
    """
    inherited = {
        os.fsencode(f"{name}={environment[name]}") for name in ("KPROF_OUTPUT", LAUNCHED_VARIABLE)
    }
    deadline = time.monotonic() + _GRACE_SECONDS
    pids: list[int] = []
    with contextlib.suppress(KeyboardInterrupt):
        while (pids := _find(inherited)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    return [pid for pid in pids if _HELPER_MARK not in _read(pid, "cmdline")]


def _find(inherited: set[bytes]) -> list[int]:
    """Return the pids of the Python processes that started with all these environment entries."""
    try:
        pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    except OSError:
        return []
    return [
        pid
        for pid in pids
        if _is_python(pid) and inherited.issubset(_read(pid, "environ").split(b"\0"))
    ]


def _is_python(pid: int) -> bool:
    """Whether a process runs Python. It is False for another user's, which cannot be looked at."""
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


def _read(pid: int, name: str) -> bytes:
    """Return the contents of one of a process's files in /proc, or nothing if it has ended."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
