"""The summary as the page's script reads it, cut to a length."""

from typing import Any

from kprof.analysis.schema import Memory, Row, SampleGroup, SummaryData, mean_ns
from kprof.analysis.timeline.downsample import Overview
from kprof.report.html import content
from kprof.report.html.content import LONGEST_MESSAGE, shown, shown_fields
from kprof.report.text.repeats import scope_sentences
from kprof.report.words import command_text, ending_text, memory_text, place_text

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
            shown_fields(one, "code", "severity")
            | {"message": shown(one["message"], LONGEST_MESSAGE)}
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


def _row(row: Row) -> dict[str, Any]:
    figures = {key: value for key, value in row.items() if isinstance(value, int | float)}
    place = shown(place_text(row["file"], row["line"]))
    return (
        figures
        | shown_fields(row, "name", "kind", "space")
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
        "at_peak": [
            dict(block) | shown_fields(block, "name", "region") for block in memory["at_peak"]
        ],
        "allocated_bytes": memory["allocated_bytes"],
        "sites": [
            dict(site) | shown_fields(site, "name", "region")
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
