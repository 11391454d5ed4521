"""The section of the text report that lists the Python functions found by `--sample`."""

from rich.cells import cell_len

from kprof.analysis.schema import SampledFunction, SampleGroup
from kprof.common import units
from kprof.common.text import location_text
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, comma_separated, sample_title

#: A function is omitted below this share of its group, and a group below this share of the longest.
_MIN_SHARE = 0.02
_TIME_WIDTH = 9
_SHARE_WIDTH = 7
_MAX_NAME_WIDTH = 84


def draw_samples(groups: list[SampleGroup], canvas: Canvas, limit: int) -> None:
    """Draw up to `limit` regions, and the samples outside spans, with `limit` functions each."""
    if not groups:
        return
    width = min(canvas.width - _TIME_WIDTH - _SHARE_WIDTH, _MAX_NAME_WIDTH)
    canvas.add()
    canvas.add(
        (canvas.pad("Python functions, outside kernels (sampled)", width), "bold"),
        ("self".rjust(_TIME_WIDTH) + "share".rjust(_SHARE_WIDTH), "dim"),
    )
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
            name = f"  {canvas.fit(function['name'], width // 2)}  "
            place_width = width - cell_len(name)
            place = canvas.fit_details(_location_and_caller(function), place_width)
            canvas.add(
                (name, ""),
                (place + " " * (place_width - cell_len(place)), "dim"),
                (_time_cell(function["self_ns"]) + units.percent(share).rjust(_SHARE_WIDTH), ""),
            )


def _location_and_caller(function: SampledFunction) -> str:
    caller = f"called by {function['caller']}" if function["caller"] else ""
    return comma_separated([location_text(function["file"], function["line"]), caller])


def _time_cell(ns: int) -> str:
    return units.duration(ns).rjust(_TIME_WIDTH)
