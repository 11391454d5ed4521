"""The section of the text report that lists the Python functions found by `--sample`."""

from rich.cells import cell_len

from kprof.analysis.schema import SampledFunction, SampleGroup, SummaryData
from kprof.common import units
from kprof.common.text import location_text
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, comma_separated, sample_title

#: A function is omitted below this share of its group, and a group below this share of the longest.
_MIN_SHARE = 0.02
_TIME_WIDTH = 9
_SHARE_WIDTH = 7
_MAX_NAME_WIDTH = 104


def draw_samples(groups: list[SampleGroup], canvas: Canvas, limit: int) -> None:
    """Draw up to `limit` regions, and the samples outside spans, with `limit` functions each."""
    if not groups:
        return
    width = _draw_headings(canvas)
    min_ns = groups[0]["sampled_ns"] * _MIN_SHARE
    groups = [group for group in groups if group["sampled_ns"] >= min_ns]
    for group in groups[:limit] + [group for group in groups[limit:] if group["kind"] != "region"]:
        # This is only the part of a region's time that is in Python, so it is not the row's name.
        title = f"in {group['region']}" if group["kind"] == "region" else sample_title(group)
        canvas.add(
            (canvas.pad(title, width), COLOURS.get(group["kind"], "")),
            (_time_cell(group["sampled_ns"]), ""),
        )
        for function in group["functions"][:limit]:
            share = function["self_ns"] / group["sampled_ns"]
            if share < _MIN_SHARE:
                break
            place = _location_and_caller(function)
            _draw_function(function, place, group["sampled_ns"], width, canvas)


def draw_top_functions(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    """Draw the `limit` functions with the most self time, each with the region that it was in."""
    groups = summary["samples"]
    pairs = [(function, group) for group in groups for function in group["functions"]]
    pairs.sort(key=lambda pair: -pair[0]["self_ns"])
    if not pairs:
        return
    total_ns = sum(group["sampled_ns"] for group in groups)
    width = _draw_headings(canvas)
    for function, group in pairs[:limit]:
        if function is pairs[0][0] or function["self_ns"] >= total_ns * _MIN_SHARE:
            region = f"in {group['region']}" if group["kind"] == "region" else ""
            place = comma_separated([_location_and_caller(function), region])
            _draw_function(function, place, total_ns, width, canvas)


def _draw_headings(canvas: Canvas) -> int:
    """Draw the table's title and headings, and return the width of its first column."""
    width = min(canvas.width - _TIME_WIDTH - _SHARE_WIDTH, _MAX_NAME_WIDTH)
    canvas.add()
    canvas.add(
        (canvas.pad("Python functions, outside kernels (sampled)", width), "bold"),
        ("self".rjust(_TIME_WIDTH) + "share".rjust(_SHARE_WIDTH), "dim"),
    )
    return width


def _draw_function(
    function: SampledFunction, place: str, total_ns: int, width: int, canvas: Canvas
) -> None:
    """Draw a function and its `place` in `width` cells, with its share of `total_ns`."""
    name_width = max(width // 2, width - cell_len(place) - len("    "))
    name = f"  {canvas.fit(function['name'], name_width)}  "
    place_width = width - cell_len(name)
    place = canvas.fit_details(place, place_width)
    share = units.percent(function["self_ns"] / total_ns if total_ns else None)
    canvas.add(
        (name, ""),
        (place + " " * (place_width - cell_len(place)), "dim"),
        (_time_cell(function["self_ns"]) + share.rjust(_SHARE_WIDTH), ""),
    )


def _location_and_caller(function: SampledFunction) -> str:
    caller = f"called by {function['caller']}" if function["caller"] else ""
    return comma_separated([location_text(function["file"], function["line"]), caller])


def _time_cell(ns: int) -> str:
    return units.duration(ns).rjust(_TIME_WIDTH)
