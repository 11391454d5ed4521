"""The summary in the form that the page's script reads, with every list cut to a maximum length."""

from typing import Any

from kprof.analysis.columns import Column, ShownIn, columns_in, reordered
from kprof.analysis.schema import KERNEL_KINDS, Memory, Row, SampleGroup, SummaryData, mean_ns
from kprof.analysis.timeline.downsample import Overview
from kprof.common.text import location_text
from kprof.report import compilations, hot_lines, tables, usage
from kprof.report.html import content
from kprof.report.html.content import MAX_MESSAGE_LENGTH, display_fields, display_text
from kprof.report.phrases import (
    comma_separated,
    command_text,
    exit_status_text,
    folding_sentence,
    memory_text,
    sample_title,
    scope_sentences,
)
from kprof.report.text.row_notes import device_note, row_notes

_MAX_SAMPLE_GROUPS = 200
_MAX_FUNCTIONS = 30  # in each group of samples
_MAX_SPACES = 16
_MAX_SITES = 50  # in each memory space
_MAX_RANK_ROWS = 200
_MAX_COMPILATIONS = 200
_MAX_SIGNATURES = 200
_MAX_SPREAD_ROWS = 30
_MAX_LISTED = 50  # hosts, versions or marks
_MAX_NATIVE_ROWS = 200  # finding a row's native functions is slow, so only the longest have them

# The order of the page's table. A column that is in none of these goes before `_LAST_KEYS`.
_ALWAYS_SHOWN_KEYS = ("name", "kind", "calls", "total_ns", "self_ns", "share")
_TIME_KEYS = ("device_ns", "mean_ns", "p50_ns", "p99_ns", "max_ns", "compile_ns")
_LOOP_KEYS = ("launch_ns", "imbalance_ns", "preempted_ns", "idle_ns")
_THROUGHPUT_KEYS = ("bytes", "gb_per_s", "gflop_per_s", "allocated_bytes")
_LAST_KEYS = ("threads", "space")


def summary_data(summary: SummaryData, overview: Overview, limit: int) -> dict[str, Any]:
    """Return the data for the heading and the tables, with at most `limit` rows and tree nodes."""
    columns = [*columns_in(ShownIn.PAGE), tables.MEAN]
    rows = [_row_data(row, columns) for row in summary["rows"][:limit]]
    for entry, row in zip(rows[:_MAX_NATIVE_ROWS], summary["rows"], strict=False):
        if row["kind"] in KERNEL_KINDS and (text := hot_lines.native_functions_text(summary, row)):
            entry["remarks"].append(display_text(text))
    samples = list(map(_sample_data, summary["samples"][: min(limit, _MAX_SAMPLE_GROUPS)]))
    memory = [
        _memory_data(space, overview, summary["running"])
        for space in summary["memory"][: min(limit, _MAX_SPACES)]
    ]
    compiled = [
        (
            display_text(compilations.title(entry)),
            compilations.compilation_cells(entry),
            display_text(compilations.reason_text(entry)),
        )
        for entry in summary["compilations"][: min(limit, _MAX_COMPILATIONS)]
    ]
    signatures = compilations.signature_table(summary, min(limit, _MAX_SIGNATURES))
    tree = content.tree_lines(summary, limit) if content.has_tree(summary) else []
    return {
        "summary": {"wall_ns": summary["wall_ns"], "complete": summary["complete"]},
        "headlines": content.headlines(summary),
        "tree": [line._asdict() for line in tree],
        "columns": [
            {"key": column.key, "title": column.title, "unit": column.unit}
            for column in _shown_columns(columns, rows)
        ],
        "rows": rows,
        "samples": samples,
        "memory": memory,
        "about": _about(summary),
        "repeats": _table_lines(tables.spread_table(summary, min(limit, _MAX_SPREAD_ROWS))),
        "ranks": _table_lines(tables.rank_table(summary, min(limit, _MAX_RANK_ROWS))),
        "compilation": compiled,
        "signatures": _table_lines(signatures),
        "headings": {
            "compilation": [
                text[0].upper() + text[1:] for text in compilations.COMPILATION_HEADINGS
            ],
            "signatures": [heading.capitalize() for heading in signatures.headings],
            "repeats": [heading.capitalize() for heading in tables.SPREAD_HEADINGS],
            "ranks": [column.title for column in columns_in(ShownIn.RANKS)],
        },
        "notes": {
            "tree": content.tree_note(summary),
            "compilation": compilations.split_text(summary),
            "heading": _scope_note(summary),
        },
        "left_out": {
            "rows": len(summary["rows"]) - len(rows),
            "samples": len(summary["samples"]) - len(samples),
            "compilation": len(summary["compilations"]) - len(compiled),
            "signatures": signatures.omitted,
            "memory": len(summary["memory"]) - len(memory),
        },
    }


def _shown_columns(columns: list[Column], rows: list[dict[str, Any]]) -> list[Column]:
    """Return the columns of the page's table in their order, without those that say nothing."""

    def is_shown(column: Column) -> bool:
        if column.key == "threads":
            return any(row["threads"] > 1 for row in rows)
        return column.key in _ALWAYS_SHOWN_KEYS or any(map(column.value, rows))

    first_keys = _ALWAYS_SHOWN_KEYS + _TIME_KEYS + _LOOP_KEYS + _THROUGHPUT_KEYS
    shown = reordered(filter(is_shown, columns), first_keys)
    return sorted(shown, key=_position_at_end)


def _position_at_end(column: Column) -> int:
    return _LAST_KEYS.index(column.key) if column.key in _LAST_KEYS else -1


def _row_data(row: Row, columns: list[Column]) -> dict[str, Any]:
    """Return all of a row's numbers, and the text of those `columns` that are not numbers."""
    data: dict[str, Any] = {
        key: value for key, value in row.items() if isinstance(value, int | float)
    }
    for column in columns:
        value = column.value(row)
        if value is not None and not column.unit.is_number:
            data[column.key] = display_text(tables.format_value(value, column.unit))
    data["mean_ns"] = mean_ns(row)
    data["location"] = display_text(location_text(row["file"], row["line"]))
    data["remarks"] = [display_text(text) for text in _remarks(row) if text]
    return data


def _remarks(row: Row) -> list[str]:
    """Return the details of a row that have no column of their own, as lines. Some may be ""."""
    if row["kind"] in ("loop", "compile"):
        return row_notes(row, ())
    remarks = []
    if row["implicit"]:
        remarks.append("implicit")
    if row["src_space"] and row["dst_space"]:
        remarks.append(f"from {row['src_space']} to {row['dst_space']}")
    if row["grid"] and row["block"]:
        grid, block = ("x".join(map(str, shape)) for shape in (row["grid"], row["block"]))
        launch_shape = f"grid {grid}, block {block}"
        remarks.append(f"mostly {launch_shape}" if row["shapes_vary"] else launch_shape)
    if row["device_ns"] is None:  # for work on a GPU, say why
        return [comma_separated(remarks), device_note(row)]
    if (row["device_calls"] or 0) < row["calls"]:
        remarks.append(f"device time of {row['device_calls']:,} of the calls")
    return [comma_separated(remarks)]


def _table_lines(table: tables.ValueTable) -> list[tuple[str, list[str]]]:
    return [(display_text(line.name), line.cells) for line in table.lines]


def _scope_note(summary: SummaryData) -> str:
    sentences = [*filter(None, [usage.shortage_sentence(summary)]), *scope_sentences(summary)]
    sentences += filter(None, [folding_sentence(summary)])
    if summary["narrowing"]:
        sentences.append("The timeline and the plots of memory show the whole run.")
    return display_text(" ".join(sentences), MAX_MESSAGE_LENGTH)


def _sample_data(group: SampleGroup) -> dict[str, Any]:
    functions = [
        {
            **function,
            "name": display_text(function["name"]),
            "file": display_text(function["file"] or ""),
            "location": display_text(location_text(function["file"], function["line"])),
            "caller": display_text(function["caller"] or ""),
        }
        for function in content.notable_functions(group)[:_MAX_FUNCTIONS]
    ]
    return {**group, "region": display_text(sample_title(group)), "functions": functions}


def _memory_data(memory: Memory, overview: Overview, running: bool) -> dict[str, Any]:
    """Return one memory space, with `levels`: its peak live bytes in each step of `step_ns`."""
    step_ns, levels = overview.levels.get(memory["space"], (overview.length_ns, [0]))
    return {
        "space": display_text(memory["space"]),
        "text": memory_text(memory, running),
        "peak_bytes": memory["peak_bytes"],
        "processes": memory["processes"],
        "at_peak": [
            dict(block) | display_fields(block, "name", "region") for block in memory["at_peak"]
        ],
        "allocated_bytes": memory["allocated_bytes"],
        "sites": [
            dict(site) | display_fields(site, "name", "region")
            for site in memory["sites"][:_MAX_SITES]
        ],
        "step_ns": step_ns,
        "levels": levels,
    }


def _about(summary: SummaryData) -> list[tuple[str, str]]:
    """Return the label and the text of each line of "About this run"."""
    meta = summary["meta"]
    status = meta["exit_status"]
    ending = "" if status is None else exit_status_text(status).removeprefix("ended by ")
    items = {
        "Command": [command_text(meta["command"])],
        "Ended with": [ending],
        "Hosts": meta["hosts"],
        "Processes": [
            f"{usage.process_title(process)} ({usage.usage_text([process])})"
            for process in usage.busiest_processes(summary)
        ],
        "Versions": [f"{name} {version}" for name, version in meta["versions"].items()],
        "Marks": [
            f"{display_text(mark['name'], 40)} ({mark['count']:,})" for mark in summary["marks"]
        ],
    }
    return [(label, _bounded_list(texts)) for label, texts in items.items() if any(texts)]


def _bounded_list(texts: list[str]) -> str:
    text = display_text(", ".join(texts[:_MAX_LISTED]), MAX_MESSAGE_LENGTH)
    if len(texts) > _MAX_LISTED:
        text += f", and {len(texts) - _MAX_LISTED:,} more"
    return text
