"""The trace of `kprof run --repeat`: a folder that holds a whole trace for each repeat."""

import os
from typing import Any, NamedTuple

from kprof.tracefile.directory import folder
from kprof.tracefile.header import typed


class Repeat(NamedTuple):
    number: int  # from 1
    path: str
    wall_ns: int | None  # None if it has not ended
    exit_status: int | None  # None too if it was interrupted
    reference: dict[str, Any]  # how long fixed work took round it


class Series(NamedTuple):
    planned: int
    repeats: list[Repeat]
    shown: Repeat  # the one that stands for all


def read_series(contents: folder.Contents) -> Series | None:
    repeats = [one for item in contents.repeats.items() if (one := _read_repeat(*item))]
    if not repeats:
        return None
    # A real run, not an average, so that its rows, tree, events and findings all agree.
    good = sorted((one for one in repeats if one.exit_status == 0), key=lambda r: r.wall_ns or 0)
    shown = good[(len(good) - 1) // 2] if good else repeats[-1]
    return Series(folder.planned_repeats(contents), repeats, shown)


def _read_repeat(number: int, path: str) -> Repeat | None:
    contents = folder.scan(path)
    if not (contents.files or contents.manifests):
        return None
    manifest = next(iter(contents.manifests.values()), {})
    start_ns, end_ns, status = (
        typed(manifest, key, int) for key in ("start_ns", "end_ns", "exit_status")
    )
    if manifest.get("interrupted") is True:  # it ended calmly, but before its time
        status = None
    wall_ns = None if start_ns is None or end_ns is None else end_ns - start_ns
    return Repeat(number, path, wall_ns, status, typed(manifest, "reference", dict) or {})


def path_of(trace: str, number: int) -> str:
    return os.path.join(trace, f"repeat-{number}")
