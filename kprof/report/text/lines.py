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
_SOURCE_INDENT = 10  # of source that has a line to itself
_MIN_SHARE_FOR_DETAILS = 0.05  # of the CPU time


def draw_hottest_lines(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the first `limit` lines, with all their details. Draw nothing if none was sampled."""
    if spots := hot_lines.hot_spots(summary)[:limit]:
        _draw_spots(summary, spots, canvas, 0)
        canvas.paragraph(hot_lines.elsewhere_text(summary, spots), "dim", ("  ", ""), indent=2)


def draw_main_lines(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw up to `limit` of the lines that matter. The minor ones get only the details that fit."""
    if spots := hot_lines.hottest(summary, hot_lines.hot_spots(summary), None, limit):
        _draw_spots(summary, spots, canvas, _MIN_SHARE_FOR_DETAILS)
        if elsewhere := hot_lines.elsewhere_text(summary, spots):
            canvas.add(("  " + canvas.fit_details(elsewhere, canvas.width - 2), "dim"))


def _draw_spots(
    summary: SummaryData, spots: Sequence[HotSpot], canvas: Canvas, min_share: float
) -> None:
    """Draw `spots`. The first, and those with `min_share`, may take more than one line."""
    canvas.add()
    canvas.paragraph(
        hot_lines.scope_text(summary, spots), "dim", (f"{hot_lines.title(summary)} ", "bold")
    )
    width = location_width(spots, canvas)
    min_ns = hot_lines.sampled_cpu_ns(summary) * min_share
    for spot in spots:
        share = hot_lines.share_text(summary, spot.self_ns, spot.uncertain)
        time = units.duration(spot.self_ns)
        details = loop_verdicts.details_with_verdict(summary, spot)
        if hot_lines.is_listed_for_waiting(summary, spot):
            details = f"also {share} of the CPU time" if share and not spot.uncertain else ""
            share, time = "waiting", units.duration(spot.waiting_ns)
        numbers = share.rjust(_SHARE_WIDTH) + time.rjust(_TIME_WIDTH)
        segments = spot_segments(spot, numbers, width, canvas)
        details = canvas.clean(details)
        is_major = spot is spots[0] or spot.self_ns >= min_ns
        code_below = canvas.fit_source(spot.code, canvas.width - _SOURCE_INDENT)
        if is_major and code_below != segments[-1][0]:  # the source was cut short
            _draw_source_below(segments[:-1], code_below, details, canvas)
        elif _width(segments) + cell_len(_GAP + details) <= canvas.width:
            canvas.add(*segments, (_GAP + details if details else "", "dim"))
        else:
            canvas.add(*segments)
            if details and is_major:
                _draw_details_below(details, len(numbers + _GAP), width, canvas)


def _draw_source_below(start: list[Segment], code: str, details: str, canvas: Canvas) -> None:
    """Draw `start`, and `code` below it. `details` go on the first line if they fit, or a third."""
    indent = " " * _SOURCE_INDENT
    details_fit = _width(start) + cell_len(details) <= canvas.width
    canvas.add(*start, (details if details_fit else "", "dim"))
    canvas.add((indent + code, ""))
    if details and not details_fit:
        canvas.add((indent + canvas.fit_details(details, canvas.width - _SOURCE_INDENT), "dim"))


def _width(segments: Sequence[Segment]) -> int:
    return sum(cell_len(text) for text, _ in segments)


def _draw_details_below(details: str, indent: int, location_width: int, canvas: Canvas) -> None:
    """Draw `details` under the source if they fit there, and otherwise under the location."""
    if indent + location_width + cell_len(_GAP + details) <= canvas.width:
        indent += location_width + len(_GAP)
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
    """Return the width for locations: up to a quarter of a line, or what the source leaves."""
    code_width = max(cell_len(canvas.fit_source(spot.code, canvas.width)) for spot in spots)
    spare_width = canvas.width - _SHARE_WIDTH - _TIME_WIDTH - 2 * len(_GAP) - code_width
    max_width = max(canvas.width // 4, min(spare_width, canvas.width // 2))
    return max(cell_len(canvas.fit_location(spot.location, max_width)) for spot in spots)
