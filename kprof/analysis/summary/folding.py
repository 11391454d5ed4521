"""What the summary says about a run whose files were folded."""

from collections.abc import Mapping, Sequence

from kprof.analysis.aggregate.file_pass import ProcessResult
from kprof.analysis.aggregate.history import HistoryAggregator
from kprof.analysis.aggregate.totals import Totals
from kprof.analysis.schema import Folding, Row, SummaryData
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
    starts = [
        folding.until_ns + process.shift_ns - run.start_ns
        for process, folding in folded
        if folding.until_ns
    ]
    without_timeline = sum(folding.totals_only for _, folding in folded)
    summary["folded_spans"] = sum(folding.spans for _, folding in folded)
    summary["folding"] = Folding(
        totals_only=without_timeline == len(files),
        timeline_from_ns=None if without_timeline else max([0, *starts]),
        interval_ns=histories.interval_ns,
    )
