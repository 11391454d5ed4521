"""The text of `kprof scale`."""

from kprof.analysis.names.shorten import shortened
from kprof.analysis.scaling import Curve, Scaling
from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas

TOP_ROWS = 15
_TOP_LIMITS = 3
_TIME, _CELL, _SERIAL, _NARROWEST_NAME = 10, 13, 8, 26


def draw_scaling(scaling: Scaling, canvas: Canvas, top: int | None = None) -> Canvas:
    scaling = shortened(scaling)
    canvas.names = {row["name"] for row in scaling["rows"]}
    threads = scaling["threads"]
    runs = "one run" if scaling["repeats"] == 1 else f"the median of {scaling['repeats']} runs"
    canvas.paragraph(f"Speed-up and efficiency, without compilation; each is {runs}.", "bold")
    if not scaling["complete"]:
        canvas.add(("Some runs lost events, so their times are too low.", "bold red"))

    shown, hidden = scaling["rows"][: top or TOP_ROWS], scaling["rows"][top or TOP_ROWS :]
    curves = [scaling["whole"], scaling["untracked"], scaling["tracked"], *shown]
    at_once = max((canvas.width - _NARROWEST_NAME - _TIME - _SERIAL) // _CELL, 1)
    for first in range(1, len(threads), at_once):
        _table(canvas, threads, range(first, min(first + at_once, len(threads))), curves)
    if hidden:
        canvas.add((f"({len(hidden):,} more: use --top or --format json)", "dim"))
    canvas.add()
    _verdict(scaling, canvas)
    return canvas


def _table(canvas: Canvas, threads: list[int], columns: range, curves: list[Curve]) -> None:
    width = min(canvas.width - _TIME - _SERIAL - _CELL * len(columns), WIDEST_NAME)

    def line(name: str, time: str, cells: list[str], serial: str, style: str) -> None:
        figures = f"{time:>{_TIME}}" + "".join(f"{cell:>{_CELL}}" for cell in cells)
        canvas.add((canvas.pad(name, width), style), (f"{figures}{serial:>{_SERIAL}}", ""))

    canvas.add()
    headings = [units.plural(threads[column], "thread") for column in columns]
    line("", units.plural(threads[0], "thread"), headings, "serial", "")
    for curve in curves:
        cells = [_cell(curve["speedup"][column], curve["efficiency"][column]) for column in columns]
        time, serial = units.duration(curve["elapsed_ns"][0]), units.percent(curve["serial_share"])
        line(curve["name"], time, cells, serial, "green" if curve["kind"] else "bold")


def _cell(speedup: float | None, efficiency: float | None) -> str:
    return "-" if speedup is None or efficiency is None else f"{speedup:.2f}x {efficiency:4.0%}"


def _verdict(scaling: Scaling, canvas: Canvas) -> None:
    share = scaling["whole"]["serial_share"]
    if not share:
        canvas.paragraph("No serial part shows at these thread counts.")
        return
    parts = [
        f"{canvas.fit(limit['name'], 40)} {units.duration(limit['serial_ns'])}"
        for limit in scaling["limits"][:_TOP_LIMITS]
    ]
    canvas.paragraph(
        f"By Amdahl's law, {units.percent(share)} of the program is serial, so no number of "
        f"threads makes it more than {1 / share:.2f}x as fast as on one. The largest serial "
        f"parts: {', '.join(parts)}."
    )
    if (inside := scaling["tracked"]["serial_share"]) is not None:
        text = f"Of the time in spans, {units.percent(inside)} is serial."
        if scaling["repeats"] == 1:
            text += " Start-up time varies from run to run; --repeat 3 gives steadier figures."
        canvas.paragraph(text)
