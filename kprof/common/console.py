"""Writing to the user's console, from the profiled program, the launcher or a command."""

import contextlib
import os
import sys
from typing import TextIO


def notify(message: str) -> None:
    """Print a notice to stderr, with `kprof:` before it. This never raises.

    It is not a Python warning, since the program's filters could turn that into an exception.
    """
    with contextlib.suppress(Exception):  # stderr may be closed, replaced or None
        sys.stderr.write(f"kprof: {message}\n")
        sys.stderr.flush()


def print_notice(message: str) -> None:
    """Like `notify`, but escape control characters: the message may quote text from a trace."""
    from kprof.common.text import visible

    notify(visible(message))


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal that understands escape codes."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
