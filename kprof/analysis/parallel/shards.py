"""Dividing files among other Python processes, and checking that those run the same kprof."""

import functools
import os
import zlib
from collections.abc import Sequence

from kprof._version import __version__
from kprof.analysis.parallel.map_reduce import Task
from kprof.common.files import PACKAGE_DIRECTORY
from kprof.tracefile.read.accelerator import scan

# The fixed cost of each file, as the number of bytes that could be read in the same time.
_PER_FILE_COST_BYTES = (768 if scan else 256) << 10


def cost_of(tasks: Sequence[Task]) -> int:
    """Estimate the work of reading the files of `tasks`, in bytes."""
    return sum(task.process.header.size + _PER_FILE_COST_BYTES for task in tasks)


def split_into_shards(tasks: Sequence[Task], count: int) -> list[list[Task]]:
    """Split the files into about `count` shards of equal cost.

    The largest files come first, so that no process is left reading one after the others finish.
    """
    target_cost = cost_of(tasks) / count
    shards: list[list[Task]] = []
    shard_cost = 0
    for task in sorted(tasks, key=lambda task: -task.process.header.size):
        cost = cost_of([task])
        if not shards or shard_cost + cost > target_cost:
            shards.append([])
            shard_cost = 0
        shards[-1].append(task)
        shard_cost += cost
    return shards


@functools.cache
def build() -> str:
    """Return this kprof's version, with a checksum of the source code that reads traces.

    Results are exchanged as pickles of private classes, which can differ between two checkouts of
    one version. Clients of other versions call this function by name; see `dask.py`.
    """
    checksum = 0
    for package in ("analysis", "common", "tracefile"):
        for parent, _, names in sorted(os.walk(os.path.join(PACKAGE_DIRECTORY, package))):
            for name in sorted(name for name in names if name.endswith(".py") and name[0] != "."):
                with open(os.path.join(parent, name), "rb") as file:
                    checksum = zlib.crc32(file.read(), checksum)
    return f"{__version__} (build {checksum:08x})"
