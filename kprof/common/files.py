"""Where kprof is installed, and creating files that only their owner can read."""

import os

#: The folder of the `kprof` package.
PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
#: What newer versions of cloudpickle, which Dask and joblib use, put in place of a file's name.
PICKLED_FILE = "<dynamic-code>"


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`, which creates a file that only its owner can read or write.

    It refuses a symbolic link, through which a command under sudo could overwrite any file.
    """
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)  # Windows lacks that flag
