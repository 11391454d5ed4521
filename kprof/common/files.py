"""Where kprof is installed, and creating files that only their owner can read."""

import os

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))


def private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)
