"""The timeline in the form that the page's script reads: a JSON description and binary columns.

A bar is one span or mark, or several that were merged. A lane is one depth of one track.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kprof.analysis.names.shorten import with_names_replaced
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import Row
from kprof.analysis.timeline.downsample import EXACT, MIXED, NO_BARS, Bars, DisplayTrack, Overview
from kprof.analysis.timeline.slowest_calls import Call, SlowestTree
from kprof.common import units
from kprof.common.text import location_text
from kprof.report.html.content import display_fields, display_text
from kprof.tracefile.read.batch import IntArray
from kprof.tracefile.read.run import Process, Run

_NAMES_PER_ROW = 5  # a name takes far fewer bytes than a table row, so more of them fit


def timeline_data(
    run: Run, overview: Overview, max_rows: int, short_names: dict[str, str]
) -> tuple[dict[str, Any], bytes]:
    """Return the timeline's description, and its columns, which have one value for each bar.

    `max_rows` is the limit on the table's rows, which also bounds the number of names.
    `short_names` maps long C++ names to their shortened forms.
    """
    tracks = list(overview.display_tracks())
    lanes = [lane for track in tracks for lane in track.lanes]
    indices = [np.arange(lane.start, lane.stop) for lane in lanes]
    bars = overview.bars.take(np.concatenate(indices)) if indices else NO_BARS
    names, name_indices, omitted_names = _name_table(
        overview, bars, max_rows * _NAMES_PER_ROW, short_names
    )
    # Each start is stored relative to the previous one in its lane, which compresses better.
    start_deltas = np.diff(bars.start_ns, prepend=0)
    lane_starts = np.cumsum([0] + [lane.stop - lane.start for lane in lanes])[:-1]
    start_deltas[lane_starts] = bars.start_ns[lane_starts]
    is_merged = bars.spans > 1
    columns = {
        "start": start_deltas,
        "length": bars.end_ns - bars.start_ns,
        "count": bars.spans,
        "busy": np.where(is_merged, bars.busy_ns, 0),  # for a single span, it equals the length
        "name": name_indices,
        "flags": bars.flags,
    }
    byte_widths = {
        key: (int(values.max(initial=0)).bit_length() + 7) // 8 for key, values in columns.items()
    }
    description = {
        "end_ns": overview.length_ns,
        "folded_until_ns": min(
            (overview.missing and overview.missing.until_ns) or 0, overview.length_ns
        ),
        "bars": len(start_deltas),
        "byte_widths": byte_widths,
        "merged": bool(is_merged.any()),
        "has_mixed_bars": bool((bars.flags & MIXED).any()),
        "names": names,
        "tracks": [_track_data(run, track) for track in tracks],
        "note": _note(overview, bars, sum(track.pooled for track in tracks), omitted_names),
    }
    # Each column is stored as the lowest byte of every value, then the next byte, and so on. Bytes
    # of the same significance are similar, so this compresses better.
    packed = b"".join(
        (columns[key] >> 8 * byte).astype(np.uint8).tobytes()
        for key, width in byte_widths.items()
        for byte in range(width)
    )
    return description, packed


def add_slowest_calls(
    data: dict[str, Any], rows: Sequence[Row], overview: Overview, short_names: dict[str, str]
) -> None:
    """Give each row and each line of the tree in the page's `data` its "slowest" call, if known.

    `rows` are the summary's, with short names. This replaces the "key" of each line of the tree.
    """
    full_names = {short: full for full, short in short_names.items()}

    def full_key(name: str, kind: str, space: str) -> RowKey:
        return RowKey(full_names.get(name, name), kind, space)

    by_row = overview.slowest_calls.by_row()
    row_indexes = {}
    for index, (entry, row) in enumerate(zip(data["rows"], rows, strict=False)):
        key = full_key(row["name"], row["kind"], row["space"])
        row_indexes[key] = index
        entry["slowest"] = _call_data(by_row.get(key))
    ancestors = [overview.slowest_calls.by_node()]
    for line in data["tree"]:  # depth first
        short_key = line.pop("key")
        key = short_key and full_key(*short_key)
        node = ancestors[line["depth"]].children.get(key) or SlowestTree()
        ancestors[line["depth"] + 1 :] = [node]
        line["slowest"] = _call_data(node.call)
        line["row"] = row_indexes.get(key)


def _call_data(call: Call | None) -> dict[str, Any] | None:
    if call is None:
        return None
    return {
        "track": _track_key(call.track.process, call.track.kind, call.track.number),
        "start": call.start_ns,
        "length": call.end_ns - call.start_ns,
        "counted": call.duration_ns,
    }


def _track_key(process: int | None, kind: str, number: int) -> str | None:
    """Return what a track is known by with any filter, or None for a pool.

    Tracks that were split because their spans overlap share a key, as do all sections.
    """
    if process is None:
        return None
    # Without the spans that a filter drops, a task can be taken for a worker.
    return f"{process} {'task' if kind == 'worker' else kind} {number}"


def _name_table(
    overview: Overview, bars: Bars, limit: int, short_names: dict[str, str]
) -> tuple[list[Any], IntArray, int]:
    """Return the `limit` names with most time, each bar's index in them, and the number omitted.

    The list ends with a placeholder, for the bars whose names were left out.
    """
    used, index_in_used = np.unique(bars.name, return_inverse=True)
    busy_ns = np.bincount(index_in_used, bars.busy_ns)
    kept = np.sort(np.argsort(-busy_ns, kind="stable")[:limit])
    index_in_kept = np.full(len(used), len(kept))
    index_in_kept[kept] = np.arange(len(kept))
    keys = [overview.names[name]._asdict() for name in used[kept].tolist()]
    names = [
        display_fields(key, "name", "kind", "space")
        | {"location": display_text(location_text(key["file"], key["line"]))}
        for key in with_names_replaced(keys, short_names)
    ]
    names.append({"name": "(name left out)", "kind": "", "space": "", "location": ""})
    return names, index_in_kept[index_in_used], len(used) - len(kept)


def _track_data(run: Run, track: DisplayTrack) -> dict[str, Any]:
    """Return a track's heading ("group"), name and key, and the number of bars in each lane."""
    if track.process is None:
        group = "Pooled, from every process"
        name = units.plural(track.pooled, f"more {track.kind}")
    else:
        group = _process_name(run, run.processes[track.process])
        name = display_text(track.name)
        if track.given_name:
            name = f"{display_text(track.given_name)} ({name})"
    return {
        "group": group,
        "name": name,
        "key": _track_key(track.process, track.kind, track.number),
        "lanes": [lane.stop - lane.start for lane in track.lanes],
    }


def _process_name(run: Run, process: Process) -> str:
    name = f"{'worker' if process.is_worker else 'process'} {process.header.pid}"
    if process.rank is not None:
        name = f"rank {process.rank}, {name}"
    if process.host != run.processes[0].host:
        name += f" on {display_text(process.host, 40)}"
    return name


def _note(overview: Overview, bars: Bars, pooled_tracks: int, omitted_names: int) -> str:
    """Say what was merged or left out to make the timeline fit, or return "" if nothing was."""
    notes = []
    merged_spans = int(bars.spans[bars.spans > 1].sum())
    if overview.grain != EXACT and merged_spans:
        exception = ", except in the pooled tracks" if pooled_tracks else ""
        notes.append(
            f"{merged_spans:,} of the {int(bars.spans.sum()):,} spans and marks are merged into "
            f"striped blocks. Every span of {units.duration(1 << overview.grain)} or more is "
            f"exact{exception}."
        )
    if pooled_tracks:
        notes.append(f"The {pooled_tracks:,} least busy tracks are pooled at the bottom.")
    if omitted_names:
        notes.append(f"The {omitted_names:,} names that took least time are left out.")
    if notes:
        notes.append("To see every span in an interval, use kprof export with --from and --to.")
    if overview.missing:
        notes.insert(0, f"{overview.missing.message}.")
    return " ".join(notes)
