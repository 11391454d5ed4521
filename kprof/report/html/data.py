"""What the page's script reads: the summary cut to a length, and the timeline's columns."""

from typing import Any

import numpy as np

from kprof.analysis.merging import EXACT, NO_PIECES, Pieces
from kprof.analysis.names import renamed
from kprof.analysis.overview import Line, Overview
from kprof.analysis.schema import Memory, Row, SampleGroup, SummaryData, mean_ns
from kprof.common import units
from kprof.report.html import content
from kprof.report.html.content import LONGEST_MESSAGE, shown
from kprof.report.repeats import scope_sentences
from kprof.report.words import command_text, ending_text, memory_text, place_text
from kprof.tracefile.batch import Column
from kprof.tracefile.run import Process, Run

_NAMES_A_ROW = 5  # a name on the timeline is much smaller than a row
_MOST_FINDINGS, _MOST_SAMPLES, _MOST_FUNCTIONS, _MOST_SPACES, _MOST_IN_A_LINE = 500, 200, 30, 16, 50


def summary_data(summary: SummaryData, overview: Overview, most: int) -> dict[str, Any]:
    """Keep `most` rows and nodes, the longest."""
    whole = {
        "rows": summary["rows"],
        "findings": summary["findings"],
        "samples": summary["samples"],
        "memory": summary["memory"],
    }
    data: dict[str, Any] = {
        "summary": {"wall_ns": summary["wall_ns"], "complete": summary["complete"]},
        "facts": content.facts(summary),
        "tree": [branch._asdict() for branch in content.branches(summary, most)],
        "rows": list(map(_row, summary["rows"][:most])),
        "findings": [
            _texts(one, "code", "severity") | {"message": shown(one["message"], LONGEST_MESSAGE)}
            for one in summary["findings"][: min(most, _MOST_FINDINGS)]
        ],
        "samples": list(map(_sample, summary["samples"][: min(most, _MOST_SAMPLES)])),
        "memory": [
            _memory(memory, overview) for memory in summary["memory"][: min(most, _MOST_SPACES)]
        ],
        "about": _about(summary),
        "repeats": content.spread(summary, min(most, _MOST_FUNCTIONS)),
        "ranks": content.over_ranks(summary, min(most, _MOST_SAMPLES)),
        "notes": {"tree": content.tree_note(summary), "heading": _scope(summary)},
    }
    data["left_out"] = {key: len(items) - len(data[key]) for key, items in whole.items()}  # type: ignore[arg-type]
    return data


def _scope(summary: SummaryData) -> str:
    sentences = scope_sentences(summary)
    if summary["narrowing"]:
        sentences.append("The timeline and the plots of memory show the whole run.")
    return shown(" ".join(sentences), LONGEST_MESSAGE)


def _texts(item: Any, *keys: str) -> dict[str, Any]:
    return {key: shown(item[key]) for key in keys}


def _row(row: Row) -> dict[str, Any]:
    figures = {key: value for key, value in row.items() if isinstance(value, int | float)}
    place = shown(place_text(row["file"], row["line"]))
    return (
        figures
        | _texts(row, "name", "kind", "space")
        | {"place": place, "mean_ns": mean_ns(row), "remarks": _remarks(row)}
    )


def _remarks(row: Row) -> str:
    remarks = ["implicit" * bool(row["implicit"]), "launch time only" * bool(row["launch_only"])]
    if row["src_space"] and row["dst_space"]:
        remarks.append(f"from {row['src_space']} to {row['dst_space']}")
    if row["grid"] and row["block"]:
        grid, block = ("x".join(map(str, shape)) for shape in (row["grid"], row["block"]))
        remarks.append(f"{'mostly ' * bool(row['shapes_vary'])}grid {grid}, block {block}")
    if row["device_ns"] is not None and (row["device_calls"] or 0) < row["calls"]:
        remarks.append(f"device time of {row['device_calls']:,} of the calls")
    if row["cached"]:
        remarks.append(f"{row['cached']:,} loaded from the cache")
    return shown(", ".join(filter(None, remarks)))


def _sample(sample: SampleGroup) -> dict[str, Any]:
    title, worthy = content.sampled(sample)
    functions = [
        dict(one)
        | {"name": shown(one["name"]), "file": shown(one["file"] or "")}
        | {"place": shown(place_text(one["file"], one["line"]))}
        | {"caller": shown(one["caller"] or "")}
        for one in worthy[:_MOST_FUNCTIONS]
    ]
    return {**sample, "region": title, "functions": functions}


def _memory(memory: Memory, overview: Overview) -> dict[str, Any]:
    step_ns, levels = overview.levels.get(memory["space"], (overview.length_ns, [0]))
    return {
        "space": shown(memory["space"]),
        "text": memory_text(memory, "at the end"),
        "peak_bytes": memory["peak_bytes"],
        "processes": memory["processes"],
        "at_peak": [dict(block) | _texts(block, "name", "region") for block in memory["at_peak"]],
        "allocated_bytes": memory["allocated_bytes"],
        "sites": [
            dict(site) | _texts(site, "name", "region")
            for site in memory["sites"][:_MOST_IN_A_LINE]
        ],
        "step_ns": step_ns,
        "levels": levels,
    }


def _about(summary: SummaryData) -> list[tuple[str, str]]:
    meta, status = summary["meta"], summary["meta"]["exit_status"]
    lines = {
        "Command": [command_text(meta["command"])],
        "Ended with": [] if status is None else [ending_text(status).removeprefix("ended by ")],
        "Hosts": meta["hosts"],
        "Versions": [f"{name} {version}" for name, version in meta["versions"].items()],
        "Marks": [f"{shown(mark['name'], 40)} ({mark['count']:,})" for mark in summary["marks"]],
    }
    return [(name, _listed(texts)) for name, texts in lines.items() if any(texts)]


def _listed(texts: list[str]) -> str:
    more = f", and {len(texts) - _MOST_IN_A_LINE:,} more" * (len(texts) > _MOST_IN_A_LINE)
    return shown(", ".join(texts[:_MOST_IN_A_LINE]), LONGEST_MESSAGE) + more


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
    names = [_texts(key, "name", "kind", "space") for key in renamed(list(keys), short)]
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
