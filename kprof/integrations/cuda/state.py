"""What each thread is in the middle of, and whether the hooks should report it."""

import os
import sys
import threading
from typing import TYPE_CHECKING

from kprof.core.backend import engine
from kprof.core.notices import notify

if TYPE_CHECKING:
    from kprof.integrations.cuda.launches import Argument, Launch
    from kprof.integrations.cuda.timing import Timing

_LIBRARIES = ("numba.", "numpy.", "contextlib.", "kprof.core.", "kprof.integrations.")

automatic = False  # a recording wants every call reported, and not only annotated ones
simulator_used = False
missing: set[str] = set()  # the roles of the hooks that could not be installed
_said: set[str] = set()


class _Thread(threading.local):
    covered = 0
    timing: "Timing | None" = None  # who gets the device's time for what is queued now
    annotation: engine.Span | None = None  # what the user calls the next launch
    launch: "Launch | None" = None
    argument: "Argument | None" = None  # the host array that numba is moving for that launch


thread = _Thread()


def reporting() -> bool:
    return automatic and not thread.covered and bool(engine.live_epoch())


def call_site() -> tuple[str, int, str]:
    """Return the file and line at which the program called numba, and both in short."""
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return file, line, f"{os.path.basename(file)}:{line}"


def notify_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        notify(message)


def notify_unknown(problems: list[str]) -> None:
    if problems:
        start = "this numba.cuda is not one that kprof knows, so it will miss some GPU work"
        notify_once("unknown", f"{start}: {'; '.join(problems)}")
