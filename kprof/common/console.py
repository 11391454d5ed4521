"""Writing to the user's console, for the `kprof` command and the launcher."""

import contextlib
import os
import sys
from typing import TextIO


def print_notice(message: str) -> None:
    """Print one line to stderr, with `kprof:` before it. This never raises.

    Control characters are escaped, because the message may quote a path or a name from a trace.
    """
    from kprof.common.text import visible

    with contextlib.suppress(Exception):  # stderr may be closed or None
        sys.stderr.write(f"kprof: {visible(message)}\n")
        sys.stderr.flush()


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal that understands escape codes."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
