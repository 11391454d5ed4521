"""The timeline as the page's script reads it: a description, and packed columns."""

from typing import Any

import numpy as np

from kprof.analysis.names.shorten import renamed
from kprof.analysis.timeline.downsample import EXACT, NO_PIECES, Line, Overview, Pieces
from kprof.common import units
from kprof.report.html.content import shown, shown_fields
from kprof.tracefile.read.batch import Column
from kprof.tracefile.read.run import Process, Run

_NAMES_A_ROW = 5  # a name on the timeline is much smaller than a row


def timeline_data(
    run: Run, overview: Overview, most: int, short: dict[str, str]
) -> tuple[dict[str, Any], bytes]:
    """Return the description of the timeline, and its columns."""
    lines = list(overview.lines())
    lanes = [lane for line in lines for lane in line.lanes]
    order = [np.arange(lane.start, lane.stop) for lane in lanes]
    pieces = overview.pieces.take(np.concatenate(order)) if order else NO_PIECES
    names, name_column, unnamed = _names(overview, pieces, most * _NAMES_A_ROW, short)
    gaps = np.diff(pieces.start_ns, prepend=0)
    firsts = np.cumsum([0] + [lane.stop - lane.start for lane in lanes])[:-1]
    gaps[firsts] = pieces.start_ns[firsts]
    is_block = pieces.spans > 1
    columns = {
        "start": gaps,
        "length": pieces.end_ns - pieces.start_ns,
        "count": pieces.spans,
        "busy": pieces.busy_ns * is_block,
        "name": name_column,
        "flags": pieces.flags,
    }
    planes = {key: (int(one.max(initial=0)).bit_length() + 7) // 8 for key, one in columns.items()}
    description = {
        "end_ns": overview.length_ns,
        "pieces": len(gaps),
        "planes": planes,
        "merged": bool(is_block.any()),
        "names": names,
        "tracks": [_track(run, line) for line in lines],
        "note": _note(overview, pieces, sum(line.pooled for line in lines), unnamed),
    }
    # Bytes of equal weight resemble each other, so they compress best side by side.
    packed = b"".join(
        (columns[key] >> 8 * plane).astype(np.uint8).tobytes()
        for key, count in planes.items()
        for plane in range(count)
    )
    return description, packed


def _names(
    overview: Overview, pieces: Pieces, most: int, short: dict[str, str]
) -> tuple[list[Any], Column, int]:
    used, index = np.unique(pieces.name, return_inverse=True)
    kept = np.sort(np.argsort(-np.bincount(index, pieces.busy_ns), kind="stable")[:most])
    places = np.full(len(used), len(kept))
    places[kept] = np.arange(len(kept))
    keys = (overview.names[name]._asdict() for name in used[kept].tolist())
    names = [shown_fields(key, "name", "kind", "space") for key in renamed(list(keys), short)]
    names.append({"name": "(name left out)", "kind": "", "space": ""})
    return names, places[index], len(used) - len(kept)


def _track(run: Run, line: Line) -> dict[str, Any]:
    if line.process is None:
        group, name = "Pooled, from every process", units.plural(line.pooled, f"more {line.kind}")
    else:
        group, name = _process_name(run, run.processes[line.process]), shown(line.name, 80)
    return {"group": group, "name": name, "lanes": [lane.stop - lane.start for lane in line.lanes]}


def _process_name(run: Run, process: Process) -> str:
    name = f"{'worker' if process.is_worker else 'process'} {process.header.pid}"
    if process.rank is not None:
        name = f"rank {process.rank}, {name}"
    is_elsewhere = process.host != run.processes[0].host
    return name + f" on {shown(process.host, 40)}" * is_elsewhere


def _note(overview: Overview, pieces: Pieces, pooled: int, unnamed: int) -> str:
    notes = []
    if overview.grain != EXACT and (merged := int(pieces.spans[pieces.spans > 1].sum())):
        notes.append(
            f"{merged:,} of the {int(pieces.spans.sum()):,} spans and marks are merged into "
            f"striped blocks. Every span of {units.duration(1 << overview.grain)} or more "
            f"{'outside the pools ' * bool(pooled)}is exact."
        )
    if pooled:
        notes.append(f"The {pooled:,} least busy tracks are pooled at the bottom.")
    if unnamed:
        notes.append(f"The {unnamed:,} names that took least time are left out.")
    if notes:
        notes.append("For every span of a stretch, use kprof export with --from and --to.")
    return " ".join(notes)
