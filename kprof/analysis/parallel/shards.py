"""Sharing files out among other Pythons, and being sure that those have this very kprof."""

import functools
import os
import zlib
from collections.abc import Sequence

from kprof._version import __version__
from kprof.analysis.parallel.map_reduce import Task
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.tracefile.read.accelerator import scan

# A file takes as long to open and finish as this many take to read.
_FILE_BYTES = (768 if scan else 256) << 10


def cost_of(tasks: Sequence[Task]) -> int:
    """Return about how much work it is to read these, in bytes."""
    return sum(task.process.header.size + _FILE_BYTES for task in tasks)


def lots_of(tasks: Sequence[Task], count: int) -> list[list[Task]]:
    """Return about so many lots of like cost. The largest files are first, so none is left last."""
    share, filled = cost_of(tasks) / count, float("inf")
    lots: list[list[Task]] = []
    for task in sorted(tasks, key=lambda task: -task.process.header.size):
        if (filled := filled + cost_of([task])) > share:
            lots.append([])
            filled = cost_of([task])
        lots[-1].append(task)
    return lots


@functools.cache
def build() -> str:
    """Name this kprof. Results are private, and two checkouts of one version may differ in them."""
    checksum = 0
    for part in ("analysis", "common", "tracefile"):
        for parent, _, names in sorted(os.walk(os.path.join(PACKAGE_DIRECTORY, part))):
            for name in sorted(name for name in names if name.endswith(".py") and name[0] != "."):
                with open(os.path.join(parent, name), "rb") as file:
                    checksum = zlib.crc32(file.read(), checksum)
    return f"{__version__} (build {checksum:08x})"
