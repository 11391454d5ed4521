"""The figures by which runs can be compared, gathered for each row over the runs of a side."""

from typing import NamedTuple

from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import RepeatRow

#: What each is called in a sentence.
METRICS = {
    "total": "total time",
    "self": "self time",
    "p50": "median call",
    "device": "device time",
    "calls": "calls",
    "peak": "peak bytes",
}
EXACT = ("calls", "peak")


class Figures(NamedTuple):
    values: list[int]  # one for each run; empty if the row lacks the metric
    rows: list[RepeatRow]  # from the runs that have the row


def gather(side: DiffInput, metric: str) -> dict[RowKey, Figures]:
    """Return each row's figures, or each memory space's. Compilation is left out."""
    found: dict[RowKey, Figures] = {}
    for run in side.runs:
        for peak in run["memory"] if metric == "peak" else ():
            figures = found.setdefault(RowKey(peak["space"], "memory", ""), Figures([], []))
            figures.values.append(peak["peak_bytes"])
        for row in run["rows"] if metric != "peak" else ():
            if row["kind"] != "compile":
                key = RowKey(row["name"], row["kind"], row["space"])
                figures = found.setdefault(key, Figures([], []))
                figures.rows.append(row)
                if (value := _value(row, metric)) is not None:
                    figures.values.append(value)
    if metric in ("total", "self", *EXACT):  # a run without the row spent nothing on it
        for figures in found.values():
            figures.values.extend([0] * (len(side.runs) - len(figures.values)))
    return found


def is_partly_timed(row: RepeatRow) -> bool:
    return row["device_ns"] is not None and 0 < (row["device_calls"] or 0) < row["calls"]


def _value(row: RepeatRow, metric: str) -> int | None:
    if metric == "device" and is_partly_timed(row):
        # Else a run that lost device times would look faster.
        return (row["device_ns"] or 0) * row["calls"] // (row["device_calls"] or 1)
    return {
        "total": row["total_ns"],
        "self": row["self_ns"],
        "p50": row["p50_ns"],
        "device": row["device_ns"],
        "calls": row["calls"],
    }[metric]
