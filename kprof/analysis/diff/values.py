"""Collecting one metric's values for each row, over all the runs of one input."""

from typing import NamedTuple

from kprof.analysis.diff.inputs import DiffInput
from kprof.analysis.diff.metrics import Metric
from kprof.analysis.pairing.call_tree import RowKey
from kprof.analysis.schema import RepeatRow


class RowValues(NamedTuple):
    """One row's values of a metric, over the runs of one input."""

    values: list[int]  # empty if no run has a value
    rows: list[RepeatRow]  # the row in each run that has it; empty for peak memory


def collect_values(diff_input: DiffInput, metric: Metric) -> dict[RowKey, RowValues]:
    """Return the values of each row apart from compilations, or for peak memory, of each space."""
    if metric.column is None:
        return _collect_peaks(diff_input)
    collected: dict[RowKey, RowValues] = {}
    for run in diff_input.runs:
        for row in run["rows"]:
            if row["kind"] == "compile":
                continue
            key = RowKey(row["name"], row["kind"], row["space"])
            values, rows = collected.setdefault(key, RowValues([], []))
            rows.append(row)
            value = metric.column.value(row)
            if metric.name == "device" and is_partly_timed(row):
                # Scale up to all the calls, or a run that lost device times would look faster.
                value = value * row["calls"] // row["device_calls"]
            if value is not None:
                values.append(value)
    if metric.column.source is not None:  # a sum, which is zero in a run that lacks the row
        for values, rows in collected.values():
            if values:
                values.extend([0] * (len(diff_input.runs) - len(rows)))
    return collected


def is_partly_timed(row: RepeatRow) -> bool:
    """Whether some of the row's calls have a device time, but not all."""
    return row["device_ns"] is not None and 0 < (row["device_calls"] or 0) < row["calls"]


def _collect_peaks(diff_input: DiffInput) -> dict[RowKey, RowValues]:
    """Return the peak bytes of each memory space. They are zero in a run that lacks the space."""
    collected: dict[RowKey, RowValues] = {}
    for run in diff_input.runs:
        for peak in run["memory"]:
            key = RowKey(peak["space"], "memory", "")
            collected.setdefault(key, RowValues([], [])).values.append(peak["peak_bytes"])
    for values, _ in collected.values():
        values.extend([0] * (len(diff_input.runs) - len(values)))
    return collected
