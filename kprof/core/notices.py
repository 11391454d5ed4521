"""Printing a notice to the user from inside the profiled program."""

import contextlib
import sys


def notify(message: str) -> None:
    """Print a notice to stderr.

    It is not a Python warning, since the program's filters could turn that into an exception.
    """
    with contextlib.suppress(Exception):  # stderr may be closed, replaced or None
        sys.stderr.write(f"kprof: {message}\n")
        sys.stderr.flush()
