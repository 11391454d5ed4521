"""Making files that only their owner can read, as traces hold command lines."""

import os


def private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)
