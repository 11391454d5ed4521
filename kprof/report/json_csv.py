"""Writing the summary for other programs: as JSON, or as CSV for spreadsheets."""

import csv
import json
from collections.abc import Mapping
from typing import TextIO

from kprof.analysis.columns import ShownIn, columns_in
from kprof.analysis.schema import SummaryData
from kprof.analysis.sparse import SparseList
from kprof.common.text import visible
from kprof.report.phrases import selection_flags
from kprof.report.usage import usage_totals

#: CSV columns that describe the whole run, by the row column that they follow. They are repeated on
#: every line, so that lines from an incomplete or filtered run can always be recognised. Their
#: positions are fixed, since programs may read columns by number.
_RUN_COLUMNS_AFTER = {
    "device_ns": ("wall_ns", "complete", "dropped_events"),
    "gflop_per_s": ("within", "skip_first", "repeat", "repeats"),
    "preempted_ns": (
        *("run_cpu_ns", "cpu_wait_ns", "max_rss_bytes", "running", "unrecorded_ns"),
        *("from_ns", "to_ns", "selection"),
    ),
}
_ENCODER = json.JSONEncoder(default=SparseList.to_list)


def write_json(summary: Mapping[str, object], output: TextIO) -> None:
    """Write ASCII JSON, with one line for each row, so that a stored summary diffs well.

    It is written a line at a time, since the text can be far larger than the summary.
    """
    output.write("{")
    for position, (key, value) in enumerate(summary.items()):
        output.write(f"{',' if position else ''}\n {_json_text(key)}: ")
        if isinstance(value, list) and value:
            for index, item in enumerate(value):
                output.write(f"{',' if index else '['}\n  {_json_text(item)}")
            output.write("\n ]")
        else:
            output.write(_json_text(value))
    output.write("\n}\n")


def _json_text(value: object) -> str:
    # "<" can only occur inside strings. Escaping it makes the text safe in an HTML script element.
    return _ENCODER.encode(value).replace("<", "\\u003c")


def write_csv(summary: SummaryData, output: TextIO) -> None:
    """Write a header, and one line for each row."""
    keys: list[str] = []
    for column in columns_in(ShownIn.CSV):
        keys += [column.key, *_RUN_COLUMNS_AFTER.get(column.key, ())]
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(keys)
    run_values = _run_values(summary)
    for row in summary["rows"]:
        values = run_values | dict(row)
        writer.writerow([_csv_cell(values.get(key)) for key in keys])


def _run_values(summary: SummaryData) -> dict[str, object]:
    """Return the value of each column in `_RUN_COLUMNS_AFTER`."""
    narrowing, repeats = summary["narrowing"], summary["repeats"]
    cpu, wait, memory = usage_totals(summary["meta"]["processes"])
    return {
        "wall_ns": summary["wall_ns"],
        "complete": summary["complete"],
        "dropped_events": summary["dropped_events"],
        "running": summary["running"],
        "unrecorded_ns": summary["unrecorded_ns"],
        "within": narrowing["within"] if narrowing else None,
        "skip_first": narrowing["skip_first"] if narrowing else 0,
        "from_ns": narrowing.get("from_ns") if narrowing else None,
        "to_ns": narrowing.get("to_ns") if narrowing else None,
        "selection": selection_flags(summary["selection"]),
        "repeat": next((repeat["number"] for repeat in repeats if repeat["shown"]), 1),
        "repeats": len(repeats) or 1,
        "run_cpu_ns": cpu.value,
        "cpu_wait_ns": wait.value,
        "max_rss_bytes": memory.value,
    }


def _csv_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):  # a GPU launch's grid or block
        return "x".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = visible(value)
    # A leading quote stops a spreadsheet from running the text as a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
