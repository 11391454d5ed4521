"""The section of the text report that lists the hottest lines."""

from collections.abc import Sequence

from rich.cells import cell_len

from kprof.analysis.schema import SummaryData
from kprof.common import units
from kprof.report import hot_lines, loop_verdicts
from kprof.report.canvas import Canvas, Segment
from kprof.report.hot_lines import HotSpot

_SHARE_WIDTH = 7
_TIME_WIDTH = 9
_GAP = "  "


def draw_hottest_lines(summary: SummaryData, canvas: Canvas, top: int | None) -> None:
    """Draw `top` lines, or by default the few that matter. Draw nothing if none was sampled."""
    spots = hot_lines.hot_spots(summary)
    if not (shown := hot_lines.hottest(summary, spots, top)):
        return
    sentences = [hot_lines.shares_sentence(summary)]
    if any(spot.uncertain for spot in shown):
        sentences.append(hot_lines.UNCERTAIN_NOTE)
    title = hot_lines.title(summary) + (" (more: `kprof lines`)" if summary["lines"] else "")
    canvas.add()
    canvas.paragraph(" ".join(sentences), "dim", (f"{title}. ", "bold"))
    width = location_width(shown, canvas)
    for spot in shown:
        share = hot_lines.share_text(summary, spot.self_ns, spot.uncertain)
        time = units.duration(spot.self_ns)
        details = loop_verdicts.details_with_verdict(summary, spot)
        if hot_lines.is_listed_for_waiting(summary, spot):
            details = f"also {share} of the CPU time" if share and not spot.uncertain else ""
            share, time = "waiting", units.duration(spot.waiting_ns)
        numbers = share.rjust(_SHARE_WIDTH) + time.rjust(_TIME_WIDTH)
        _draw_spot(spot, numbers, details, width, canvas)


def _draw_spot(spot: HotSpot, numbers: str, details: str, width: int, canvas: Canvas) -> None:
    """Draw a line's `numbers`, location and source. Its `details` follow, below it if need be."""
    segments = spot_segments(spot, numbers, width, canvas)
    details = canvas.clean(details)
    used = sum(cell_len(text) for text, _ in segments)
    if used + cell_len(_GAP + details) <= canvas.width or not details:
        canvas.add(*segments, (_GAP + details if details else "", "dim"))
        return
    canvas.add(*segments)
    indent = len(numbers + _GAP)
    if indent + width + cell_len(_GAP + details) <= canvas.width:
        indent += width + len(_GAP)  # under the source
    canvas.add((" " * indent + canvas.fit_details(details, canvas.width - indent), "dim"))


def spot_segments(spot: HotSpot, numbers: str, width: int, canvas: Canvas) -> list[Segment]:
    """Return `numbers`, the location in `width` cells, and as much of the source as fits."""
    location = canvas.fit_location(spot.location, width)
    location += " " * (width - cell_len(location))
    code_width = canvas.width - len(numbers) - cell_len(location) - 2 * len(_GAP)
    return [
        (numbers + _GAP, ""),
        (location + _GAP, "cyan"),
        (canvas.fit_source(spot.code, code_width), ""),
    ]


def location_width(spots: Sequence[HotSpot], canvas: Canvas) -> int:
    """Return the width of the column of locations, which leaves most of a line to the source."""
    return max(cell_len(canvas.fit_location(spot.location, canvas.width // 4)) for spot in spots)
