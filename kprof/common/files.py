"""Where kprof is installed, and creating files that only their owner can read."""

import os

#: The folder of the `kprof` package.
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
#: What newer versions of cloudpickle, which Dask and joblib use, put in place of a file's name.
PICKLED_FILE = "<dynamic-code>"


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates a file that only its owner can read or write."""
    return os.open(path, flags, 0o600)
