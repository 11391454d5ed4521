"""The metrics that `kprof diff --metric` can compare: columns of a row, and peak memory.

This module does not import NumPy, since the command line's parser takes its choices from it.
"""

from typing import NamedTuple

from kprof.analysis.columns import COLUMNS, Column, Unit, uncapitalised


class Metric(NamedTuple):
    """Something that two runs can be compared by. `Column` explains the fields."""

    name: str
    phrase: str
    unit: Unit
    exact: bool
    hint: str
    column: Column | None  # None for peak memory, which belongs to a memory space and not a row

    @property
    def is_host_duration(self) -> bool:
        """Whether it is derived from the elapsed time of spans on the host."""
        return self.name in ("total", "self", "p50")

    @property
    def depends_on_machine_load(self) -> bool:
        """Whether a slower or busier CPU raises it."""
        return self.unit is Unit.TIME and not self.exact and self.name != "device"


_PEAK = Metric("peak", "peak bytes", Unit.BYTES, True, "record with `kprof run --memory`", None)


def all_metrics() -> dict[str, Metric]:
    """Return every metric by name, with the exact ones last."""
    metrics = [
        Metric(
            name=column.metric,
            phrase=column.phrase or uncapitalised(column.title),
            unit=column.unit,
            exact=column.exact,
            hint=column.hint,
            column=column,
        )
        for column in COLUMNS
        if column.metric
    ]
    metrics.sort(key=lambda metric: metric.exact)
    return {metric.name: metric for metric in (*metrics, _PEAK)}


def metric_phrases() -> dict[str, str]:
    """Return what each metric is called in a sentence, by its name."""
    return {name: metric.phrase for name, metric in all_metrics().items()}
