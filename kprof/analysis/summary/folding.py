"""What the summary says about a run whose files were folded."""

from collections.abc import Mapping, Sequence

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.history import HistoryAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.filter.result import EmptySelectionError
from kprof.analysis.schema import Folding, Narrowing, Row, SummaryData
from kprof.common.units import exact_duration
from kprof.tracefile.read.missing_timeline import missing_timeline
from kprof.tracefile.read.run import Run


def add_to_summary(
    summary: SummaryData,
    run: Run,
    files: Sequence[ProcessResult],
    totals: Totals,
    rows: Mapping[int, Row],
) -> None:
    """Fill in `folded_spans`, `folding`, and the histories of `rows`, which are given by number."""
    folded = [(file.process, file.folding) for file in files if file.folding]
    if not folded:
        return
    histories = totals[HistoryAggregator]
    histories.add_to_rows(rows)
    missing = missing_timeline(run, [(file.process, file.folding) for file in files])
    summary["folded_spans"] = sum(folding.spans for _, folding in folded)
    summary["folding"] = Folding(
        totals_only=missing is not None and missing.totals_only,
        timeline_from_ns=missing.until_ns if missing else 0,
        interval_ns=histories.interval_ns,
    )


def check_timeline(run: Run, files: Sequence[ProcessResult], narrowing: Narrowing) -> None:
    """Raise an error if a filter needs a part of the timeline that has been folded."""
    missing = missing_timeline(run, [(file.process, file.folding) for file in files])
    if missing is None or (
        missing.until_ns is not None and narrowing.get("from_ns", 0) > missing.until_ns
    ):
        return
    advice = "report the whole run, or record it again without that option"
    if missing.until_ns is not None:
        # Keep three digits, and round up.
        step_ns = 10 ** max(len(str(missing.until_ns)) - 3, 0)
        start = exact_duration((missing.until_ns // step_ns + 1) * step_ns)
        advice = f"use --from {start} or later, or report the whole run"
    raise EmptySelectionError(f"cannot filter {run.path}. {missing.message}; {advice}")
