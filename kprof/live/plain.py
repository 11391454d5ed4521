"""The viewer where there is no terminal: a line now and then."""

import time
from collections.abc import Callable
from typing import TextIO

from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import ranked_ns
from kprof.common import units
from kprof.live import status
from kprof.live.feed import PERIOD_SECONDS
from kprof.live.names import with_short_names
from kprof.report.canvas import Canvas
from kprof.report.words import row_title

_NAME_WIDTH = 40


def print_lines(
    watch: LiveAnalysis, output: TextIO, seconds: float, wanted: Callable[[], bool]
) -> None:
    """Print a line every `seconds`, and one at the end, for as long as they are `wanted()`."""
    canvas, due = Canvas(encoding=output.encoding or "utf-8"), time.monotonic() + seconds
    while wanted():
        caught_up = watch.read(seconds)
        if watch.ended or time.monotonic() >= due:
            picture = with_short_names(watch.picture())
            output.write(f"kprof: {describe(picture, canvas)}\n")  # whole, among the program's
            for finding in picture.summary["findings"] if watch.ended else ():
                if finding["code"] == "damaged":
                    output.write(f"kprof: {canvas.clean(finding['message'])}\n")
            output.flush()
            if watch.ended:
                return
            due = time.monotonic() + seconds
        if caught_up:
            time.sleep(max(min(PERIOD_SECONDS, due - time.monotonic()), 0))


def describe(picture: Snapshot, canvas: Canvas) -> str:
    parts = [", ".join(text for text, _ in (status.state(picture), *status.facts(picture)))]
    rows = picture.summary["rows"]
    canvas.names = set(map(row_title, rows))
    rows = [row for row in rows if row["kind"] not in ("region", "loop", "section")] or rows
    if picture.notice:
        parts.append(canvas.clean(picture.notice))
    elif picture.ended:
        if rows:
            longest = (
                f"{canvas.fit(row_title(row), _NAME_WIDTH)} {units.duration(ranked_ns(row))}"
                for row in rows[:3]
            )
            parts.append("longest: " + ", ".join(longest))
    elif picture.progress is None:
        shares = sorted(((picture.rate(row).busy, row_title(row)) for row in rows), reverse=True)
        if busiest := [f"{canvas.fit(n, _NAME_WIDTH)} {s:.0%}" for s, n in shares[:3] if s > 0]:
            parts.append("last second: " + ", ".join(busiest))
        if innermost := [one.inside[-1] for one in picture.activities if one.inside]:
            label, age_ns = max(innermost, key=lambda span: span.age_ns)
            parts.append(f"in {canvas.fit(label.name, _NAME_WIDTH)} for {units.duration(age_ns)}")
    return "; ".join(parts)
