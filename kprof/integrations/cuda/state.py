"""State that the hooks share: what each thread is doing, and whether to record it."""

import os
import sys
import threading
from typing import TYPE_CHECKING

from kprof.common.console import notify
from kprof.core.backend import engine

if TYPE_CHECKING:
    from kprof.integrations.cuda.contexts import EventPair
    from kprof.integrations.cuda.launches import Argument, Launch
    from kprof.integrations.cuda.timing import DeviceTiming

# `call_site` skips the frames of these packages.
_LIBRARIES = (
    "numba.",
    "numba_cuda_mlir.",
    "numpy.",
    "contextlib.",
    "kprof.core.",
    "kprof.integrations.",
)

automatic = False  # whether every call is recorded, rather than only annotated launches
simulator_used = False
missing_hooks: set[str] = set()  # the roles of the hooks that could not be installed
_notified_topics: set[str] = set()


class _ThreadState(threading.local):
    """What the current thread is doing in numba.cuda."""

    suppressed = 0  # the depth of `hooks_suppressed` blocks
    timing: "DeviceTiming | None" = None  # receives the device time of the work that is queued now
    annotation: engine.Span | None = None  # the user's annotation for the next launch
    launch: "Launch | None" = None
    argument: "Argument | None" = None  # the host array that numba is copying for `launch`
    pair: "EventPair | None" = None  # the pair whose start event is recorded, and whose end is not


thread = _ThreadState()


def should_record() -> bool:
    """Whether this thread's copies, allocations and waits should be recorded now."""
    return automatic and not thread.suppressed and bool(engine.live_epoch())


def call_site() -> tuple[str, int, str]:
    """Return the file and line at which the program called numba, and then "name.py:line"."""
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return file, line, f"{os.path.basename(file)}:{line}"


def notify_once(topic: str, message: str) -> None:
    """Print a notice, unless one on the same topic has been printed."""
    if topic not in _notified_topics:
        _notified_topics.add(topic)
        notify(message)


def notify_unsupported(problems: list[str]) -> None:
    """Tell the user which parts of numba.cuda are not as kprof expects, if any."""
    if problems:
        summary = "this numba.cuda is not fully supported, so some GPU work will be missed"
        notify_once("unknown", f"{summary}: {'; '.join(problems)}")
