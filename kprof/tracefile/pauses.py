"""Pausing a recording from outside: the files that `kprof pause` and `kprof resume` write.

    the pause flag   A word in each trace file's header, which is 1 during a pause. The process has
                     the header mapped, and reads the flag at each event.
    the marker       A hidden file in the trace folder, which exists during a pause. It is for the
                     processes that have no file yet. It lists the pids of the job, and counts only
                     while one of those exists, so that a killed job does not pause a later one.
    the log          The times of a host's pauses, for readers. A process cannot write those itself,
                     since it may have no event, and so run none of kprof's code, in a whole pause.
    the count        The word after the flag: the number of pauses in the log. A process that
                     folds its file reads the log again when this changes.

All are in folders that only their owner can enter. Every profiled process imports this module.
"""

import contextlib
import os
import re

from kprof.tracefile import layout as fmt

LOG_NAME = r"pauses-[\w.-]+\.json"
#: The names of the logs and their drafts, and of the markers and the commands' lock files.
FILE_NAME = rf"{LOG_NAME}(\.new)?|{re.escape(fmt.PAUSE_MARKER_PREFIX)}[\w.-]+"
_MAX_MARKER_BYTES = 4095  # as in _native/lib/pause.c


def marker_path(folder: str, host_label: str) -> str:
    """Return the path of a host's marker. `host_label` is how the names of its files begin."""
    return os.path.join(folder, fmt.PAUSE_MARKER_PREFIX + host_label)


def log_path(folder: str, host_label: str) -> str:
    return os.path.join(folder, f"pauses-{host_label}.json")


def log_beside(marker: str) -> str:
    """Return the path of the log of the host that has this marker."""
    folder, name = os.path.split(marker)
    return log_path(folder, name.removeprefix(fmt.PAUSE_MARKER_PREFIX))


def flag_offset(header_size: int) -> int:
    """Return the offset of the pause flag in a header of this size."""
    return header_size - fmt.USAGE_SIZE - fmt.PAUSE_FLAG_SIZE


def new_flag(header: memoryview, marker: bytes) -> memoryview:
    """Return a view of the pause flag in a new file's header, having set it if there is a pause."""
    offset = flag_offset(len(header))
    flag = header[offset : offset + 1]
    # The commands change the marker first, and then the files that they find. They may have missed
    # this one, and a resume may come at any moment, so check again after setting the flag.
    if marker_says_paused(marker):
        flag[0] = 1
        if not marker_says_paused(marker):
            flag[0] = 0
    return flag


def marker_says_paused(path: str | bytes) -> bool:
    """Return whether a marker exists, and lists a process that still does."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            words = os.read(descriptor, _MAX_MARKER_BYTES).split()
        finally:
            os.close(descriptor)
    except (OSError, AttributeError):  # Windows lacks those flags, and has no `kprof pause`
        return False
    for word in words:
        with contextlib.suppress(OSError, OverflowError):
            if word.isdigit() and int(word):
                os.kill(int(word), 0)  # signal 0 sends nothing
                return True
    return False
