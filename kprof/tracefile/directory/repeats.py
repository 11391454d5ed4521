"""The trace of `kprof run --repeat`: a folder that holds a whole trace for each repeat."""

import os
from typing import Any, NamedTuple

from kprof.tracefile.directory import folder
from kprof.tracefile.header import get_typed


class Repeat(NamedTuple):
    """One run of the repeated program."""

    number: int  # from 1
    path: str
    wall_ns: int | None  # None if it has not ended
    exit_status: int | None  # None if it has not ended, or was interrupted
    reference: dict[str, Any]  # timings of a fixed workload, run before and after the repeat


class Series(NamedTuple):
    """All the repeats in a trace."""

    planned: int  # the number that was asked for
    repeats: list[Repeat]
    shown: Repeat  # the one that reports describe


def read_series(contents: folder.Contents) -> Series | None:
    """Return the repeats in a trace folder, or None if it has none.

    The one to show is the successful repeat with the median wall time, or else the last repeat.
    Reports describe a real run, not an average, so that rows, tree, events and findings agree.
    """
    candidates = (_read_repeat(number, path) for number, path in contents.repeats.items())
    repeats = [repeat for repeat in candidates if repeat is not None]
    if not repeats:
        return None
    successful = [repeat for repeat in repeats if repeat.exit_status == 0]
    successful.sort(key=lambda repeat: repeat.wall_ns or 0)
    shown = successful[(len(successful) - 1) // 2] if successful else repeats[-1]
    return Series(folder.planned_repeats(contents), repeats, shown)


def _read_repeat(number: int, path: str) -> Repeat | None:
    contents = folder.scan(path)
    if not (contents.files or contents.manifests):
        return None
    manifest = next(iter(contents.manifests.values()), {})
    start_ns, end_ns, status = (
        get_typed(manifest, key, int) for key in ("start_ns", "end_ns", "exit_status")
    )
    if manifest.get("interrupted") is True:  # it exited cleanly, but before it had finished
        status = None
    wall_ns = None if start_ns is None or end_ns is None else end_ns - start_ns
    return Repeat(number, path, wall_ns, status, get_typed(manifest, "reference", dict) or {})


def path_of(trace: str, number: int) -> str:
    """Return the folder of repeat `number`, counting from 1, inside the folder `trace`."""
    return os.path.join(trace, f"repeat-{number}")
