"""The data for the page's charts of each row's mean call over the run."""

from typing import Any

from kprof.analysis.schema import SummaryData
from kprof.report import history


def add_histories(data: dict[str, Any], summary: SummaryData, interval_ns: int) -> None:
    """Add the histories of the rows that the page's `data` has. They share `interval_ns`."""
    from_ns = summary["narrowing"].get("from_ns", 0) if summary["narrowing"] else 0
    first = from_ns // interval_ns if interval_ns else 0  # the intervals before it are empty
    data["history"] = []
    for index, row in enumerate(summary["rows"][: len(data["rows"])]):
        if history.has_history(row) and (intervals := row["history"]):
            first_ns, last_ns = history.first_and_last_mean_ns(row)
            data["history"].append(
                {
                    "row": index,
                    "calls": intervals["calls"][first:],
                    "total_ns": intervals["total_ns"][first:],
                    "top_ns": history.chart_top_ns(row),
                    "first_ns": first_ns,
                    "last_ns": last_ns,
                    "slowest": history.slowest_calls_text(row, summary["processes"] > 1),
                }
            )
    data["history_axis"] = {"start_ns": first * interval_ns, "interval_ns": interval_ns}
    called_again = sum(row["calls"] > 1 and row["kind"] != "compile" for row in summary["rows"])
    data["left_out"]["history"] = called_again - len(data["history"])
