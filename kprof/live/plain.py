"""The viewer's output when there is no terminal: a status line at regular intervals."""

import time
from collections.abc import Callable
from typing import TextIO

from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Row, ranked_ns
from kprof.common import units
from kprof.live import status
from kprof.live.feed import PERIOD_SECONDS
from kprof.live.short_names import with_short_names
from kprof.report import hot_lines
from kprof.report.canvas import Canvas
from kprof.report.phrases import row_title

_MAX_NAME_WIDTH = 40
_MAX_ROWS = 3


def print_lines(
    analysis: LiveAnalysis, output: TextIO, interval_seconds: float, keep_going: Callable[[], bool]
) -> None:
    """Print a line at each interval and when the run ends. Stop early if not `keep_going()`."""
    canvas = Canvas(encoding=output.encoding or "utf-8")
    deadline = time.monotonic() + interval_seconds
    while keep_going():
        caught_up = analysis.read(interval_seconds)
        if analysis.ended or time.monotonic() >= deadline:
            snapshot = with_short_names(analysis.snapshot())
            # In one write, so that the program's own output cannot split the line.
            output.write(f"kprof: {describe(snapshot, canvas)}\n")
            if analysis.ended:
                for finding in snapshot.summary["findings"]:
                    if finding["code"] == "damaged":
                        output.write(f"kprof: {canvas.clean(finding['message'])}\n")
            output.flush()
            if analysis.ended:
                return
            deadline = time.monotonic() + interval_seconds
        if caught_up:
            time.sleep(max(min(PERIOD_SECONDS, deadline - time.monotonic()), 0))


def describe(snapshot: Snapshot, canvas: Canvas) -> str:
    """Return one line: the run's status, busiest rows and hottest line. `canvas` fits names."""
    clauses = [", ".join(text for text, _ in (status.state(snapshot), *status.details(snapshot)))]
    rows = snapshot.summary["rows"]
    canvas.names = set(map(row_title, rows))
    # Regions, loops and sections contain or overlap the kernels, so list them only as a fallback.
    rows = [row for row in rows if row["kind"] not in ("region", "loop", "section")] or rows
    if snapshot.notice:
        clauses.append(canvas.clean(snapshot.notice))
    elif snapshot.ended and rows:
        longest = (
            f"{canvas.fit(row_title(row), _MAX_NAME_WIDTH)} {units.duration(ranked_ns(row))}"
            for row in rows[:_MAX_ROWS]
        )
        clauses.append("longest: " + ", ".join(longest))
    elif not snapshot.ended and snapshot.progress is None:
        clauses += _current_activity(snapshot, rows, canvas)
    if not snapshot.notice and (spots := hot_lines.hot_spots(snapshot.summary)):
        spot = spots[0]
        share = hot_lines.share_text(snapshot.summary, spot.self_ns, spot.uncertain)
        location = canvas.fit_location(spot.location or spot.function, _MAX_NAME_WIDTH)
        time = (
            f"waited {units.duration(spot.waiting_ns)}"
            if spot.waits
            else f"{share} of the CPU time"
        )
        clauses.append(f"hottest line: {location}, {time}")
    return "; ".join(clauses)


def _current_activity(snapshot: Snapshot, rows: list[Row], canvas: Canvas) -> list[str]:
    """Describe the busiest rows of the last second, and the oldest of the innermost open spans."""
    clauses = []
    shares = sorted(((snapshot.rate(row).busy, row_title(row)) for row in rows), reverse=True)
    busiest = [
        f"{canvas.fit(name, _MAX_NAME_WIDTH)} {share:.0%}"
        for share, name in shares[:_MAX_ROWS]
        if share > 0
    ]
    if busiest:
        clauses.append("share of the last second: " + ", ".join(busiest))
    innermost = [activity.open_spans[-1] for activity in snapshot.activities if activity.open_spans]
    if innermost:
        label, age_ns = max(innermost, key=lambda span: span.age_ns)
        clauses.append(f"in {canvas.fit(label.name, _MAX_NAME_WIDTH)} for {units.duration(age_ns)}")
    return clauses
