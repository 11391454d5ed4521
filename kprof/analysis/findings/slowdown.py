"""`getting-slower`: a row's calls took longer and longer during a run that has histories."""

import itertools
from collections.abc import Iterator

from kprof.analysis.findings.savings import row_finding, row_wall_ns
from kprof.analysis.schema import Finding, Row, SummaryData
from kprof.common.units import duration

_QUARTERS = 4
_MIN_INTERVALS = 2 * _QUARTERS  # with calls; fewer could not tell a trend from one slow stretch
_MIN_RATIO = 1.5  # of the last quarter's typical call to the first quarter's
_MIN_STEP_RATIO = 0.9  # of each quarter's to that of the one before: it must not recover
_MIN_SAVING_NS = 10**9
_MIN_SAVING_SHARE = 0.05  # of the wall time


def getting_slower(summary: SummaryData, rows: list[Row]) -> Iterator[Finding]:
    """Yield a finding for each row whose calls became slower, and stayed so."""
    for row in rows:
        history = row["history"]
        # A region around a kernel slows down with it. Name only the row that has the time itself.
        if (
            not history
            or row["kind"] in ("compile", "loop")
            or 2 * row["self_ns"] < row["total_ns"]
        ):
            continue
        intervals = [
            each for each in zip(history["calls"], history["total_ns"], strict=True) if each[0]
        ]
        if len(intervals) < _MIN_INTERVALS:
            continue
        typical_ns = _quarter_medians([total_ns / calls for calls, total_ns in intervals])
        first_ns, last_ns = typical_ns[0], typical_ns[-1]
        is_lasting = all(b >= _MIN_STEP_RATIO * a for a, b in itertools.pairwise(typical_ns))
        if not is_lasting or not first_ns or last_ns < _MIN_RATIO * first_ns:
            continue
        extra_ns = sum(max(total_ns - calls * first_ns, 0) for calls, total_ns in intervals)
        saving_ns = row_wall_ns(summary, row, extra_ns)
        if saving_ns < max(_MIN_SAVING_NS, _MIN_SAVING_SHARE * summary["wall_ns"]):
            continue
        message = (
            f'A call of "{row["name"]}" took {duration(first_ns)} in the first quarter of its run, '
            f"and {duration(last_ns)} in the last. Look for data that keeps growing, for values "
            "that have become subnormal, or for other load on the machine."
        )
        data = {"first_ns": round(first_ns), "last_ns": round(last_ns)}
        yield row_finding("getting-slower", "warning", row, message, saving_ns, **data)


def _quarter_medians(values: list[float]) -> list[float]:
    """Return the median of each quarter. Unlike a mean, it ignores a warm-up or one stall."""
    import statistics  # slow to import, and a short run has no history

    bounds = [len(values) * quarter // _QUARTERS for quarter in range(_QUARTERS + 1)]
    return [statistics.median(values[start:end]) for start, end in itertools.pairwise(bounds)]
