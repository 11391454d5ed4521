"""The part of the text report that says which Python functions spent the time."""

from rich.cells import cell_len

from kprof.analysis.schema import SampledFunction, SampleGroup
from kprof.common import units
from kprof.report.canvas import Canvas
from kprof.report.words import COLOURS, place_text, sample_title

_WORTH_A_LINE = 0.02  # of its group, and of the longest group


def draw_samples(groups: list[SampleGroup], canvas: Canvas, limit: int) -> None:
    if not groups:
        return
    width = min(canvas.width - 16, 84)
    canvas.add()
    title = canvas.pad("Python functions, outside kernels (sampled)", width)
    canvas.add((title, "bold"), ("self".rjust(9) + "share".rjust(7), "dim"))
    least_ns = groups[0]["sampled_ns"] * _WORTH_A_LINE
    worthy = [group for group in groups if group["sampled_ns"] >= least_ns]
    for group in worthy[:limit] + [g for g in worthy[limit:] if g["kind"] != "region"]:
        name = sample_title(group)
        colour = COLOURS.get(group["kind"], "")
        canvas.add((canvas.pad(name, width), colour), (_time(group["sampled_ns"]), ""))
        for function in group["functions"][:limit]:
            share = function["self_ns"] / group["sampled_ns"]
            if share < _WORTH_A_LINE:
                break
            name = canvas.fit(function["name"], width // 2)
            canvas.add(
                (f"  {name}  ", ""),
                (canvas.pad(_origin(function), width - cell_len(name) - 4), "dim"),
                (_time(function["self_ns"]) + units.percent(share).rjust(7), ""),
            )


def _origin(function: SampledFunction) -> str:
    caller = f"called by {function['caller']}" if function["caller"] else ""
    return ", ".join(filter(None, [place_text(function["file"], function["line"]), caller]))


def _time(ns: int) -> str:
    return units.duration(ns).rjust(9)
