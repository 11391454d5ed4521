"""Telling the user something from inside their program."""

import contextlib
import sys


def notify(message: str) -> None:
    """Print to stderr. Not a warning: the program's filters could turn that into an exception."""
    with contextlib.suppress(Exception):  # stderr may be closed, replaced or None
        sys.stderr.write(f"kprof: {message}\n")
        sys.stderr.flush()
