"""The summary for other programs: JSON, and CSV for spreadsheets."""

import csv
import json
from collections.abc import Mapping
from typing import TextIO

from kprof.analysis.schema import Row, SummaryData
from kprof.common.text import visible

_ROW_COLUMNS = [key for key in Row.__annotations__ if not key.startswith("per_")]
# On every line, so that no part of the table can be taken for a whole run when it is not one.
_RUN_COLUMNS = ["wall_ns", "complete", "dropped_events"]
_RUN_PLACE = _ROW_COLUMNS.index("device_ns") + 1  # fixed: columns never move, new ones go last
_COLUMNS = _ROW_COLUMNS[:_RUN_PLACE] + _RUN_COLUMNS + _ROW_COLUMNS[_RUN_PLACE:]
_SCOPE_PLACE = _COLUMNS.index("gflop_per_s") + 1
_COLUMNS[_SCOPE_PLACE:_SCOPE_PLACE] = ["within", "skip_first", "repeat", "repeats"]


def write_json(summary: Mapping[str, object], output: TextIO) -> None:
    """Write ASCII JSON, with one line for each row, so that a stored summary diffs well."""
    parts = []
    for key, value in summary.items():
        if isinstance(value, list) and value:
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        else:
            text = json.dumps(value)
        parts.append(f" {json.dumps(key)}: {text}")
    # "<" occurs only inside strings; escaped, the text is safe in a page's script element.
    output.write("{\n" + ",\n".join(parts).replace("<", "\\u003c") + "\n}\n")


def write_csv(summary: SummaryData, output: TextIO) -> None:
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_COLUMNS)
    run = {key: dict(summary)[key] for key in _RUN_COLUMNS}
    run |= summary["narrowing"] or {"within": None, "skip_first": 0}
    run["repeat"] = next((one["number"] for one in summary["repeats"] if one["shown"]), 1)
    run["repeats"] = len(summary["repeats"]) or 1
    for row in summary["rows"]:
        cells = run | dict(row)
        writer.writerow([_cell(cells[key]) for key in _COLUMNS])


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "x".join(map(str, value))
    if not isinstance(value, str):
        return value
    text = visible(value)
    # A spreadsheet would run these as formulas.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
