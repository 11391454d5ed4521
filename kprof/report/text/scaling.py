"""The text of `kprof scale`."""

from rich.cells import cell_len

from kprof.analysis.names.shorten import shortened
from kprof.analysis.scaling import Curve, Scaling, Slowdown, worst_slowdown
from kprof.common import units
from kprof.report.canvas import Canvas

TOP_ROWS = 15
_TOP_SERIAL_PARTS = 3
_TOP_SLOWDOWNS = 3
_TIME_WIDTH = 10
_SPEEDUP_WIDTH = 13
_SERIAL_WIDTH = 8
_MIN_NAME_WIDTH = 26


def draw_scaling(scaling: Scaling, canvas: Canvas, top: int | None = None) -> Canvas:
    """Draw the speed-up of the program and of its `top` longest rows. Return `canvas`."""
    scaling = shortened(scaling)
    canvas.names = {row["name"] for row in scaling["rows"]}
    threads = scaling["threads"]
    runs = "one run" if scaling["repeats"] == 1 else f"the median of {scaling['repeats']} runs"
    canvas.paragraph(f"Speed-up and efficiency, without compilation; each is {runs}.", "bold")
    if not scaling["complete"]:
        canvas.add(("Some runs lost events, so their times are too low.", "bold red"))

    limit = top or TOP_ROWS
    curves = [scaling["whole"], scaling["untracked"], scaling["tracked"], *scaling["rows"][:limit]]
    # The thread counts are split over several tables if they do not fit side by side.
    available = canvas.width - _MIN_NAME_WIDTH - _TIME_WIDTH - _SERIAL_WIDTH
    per_table = max(available // _SPEEDUP_WIDTH, 1)
    for first in range(1, len(threads), per_table):
        _draw_table(canvas, threads, range(first, min(first + per_table, len(threads))), curves)
    if hidden := scaling["rows"][limit:]:
        canvas.add((f"({len(hidden):,} more: use --top or --format json)", "dim"))
    canvas.add()
    _draw_slowdowns(scaling, canvas)
    if not _is_only_slower(scaling["whole"]):
        _draw_conclusion(scaling, canvas)
    return canvas


def _draw_table(canvas: Canvas, threads: list[int], indices: range, curves: list[Curve]) -> None:
    """Draw each curve's baseline time, and its speed-up at the `indices` of `threads`."""
    values_width = _TIME_WIDTH + _SPEEDUP_WIDTH * len(indices) + _SERIAL_WIDTH
    longest = max(map(cell_len, canvas.names), default=0)
    name_width = canvas.name_width(canvas.width - values_width, longest)

    def draw_line(name: str, time: str, speedups: list[str], serial: str, style: str) -> None:
        values = time.rjust(_TIME_WIDTH)
        values += "".join(speedup.rjust(_SPEEDUP_WIDTH) for speedup in speedups)
        values += serial.rjust(_SERIAL_WIDTH)
        canvas.add((canvas.pad(name, name_width), style), (values, ""))

    canvas.add()
    headings = [units.plural(threads[index], "thread") for index in indices]
    draw_line("", units.plural(threads[0], "thread"), headings, "serial", "")
    for curve in curves:
        draw_line(
            curve["name"],
            units.duration(curve["elapsed_ns"][0]),
            [_speedup_text(curve["speedup"][i], curve["efficiency"][i]) for i in indices],
            "slower" if _is_only_slower(curve) else units.percent(curve["serial_share"]),
            "green" if curve["kind"] else "bold",
        )


def _speedup_text(speedup: float | None, efficiency: float | None) -> str:
    return "-" if speedup is None or efficiency is None else f"{speedup:.2f}x {efficiency:4.0%}"


def _is_only_slower(curve: Curve) -> bool:
    """Whether every larger thread count is a slowdown, which leaves Amdahl's law nothing to fit."""
    known_times = sum(time is not None for time in curve["elapsed_ns"])
    return 0 < len(curve["slower_on"]) == known_times - 1


def _draw_slowdowns(scaling: Scaling, canvas: Canvas) -> None:
    """Say whether more threads made the program or its rows slower."""

    def describe(name: str, slowdown: Slowdown) -> str:
        slow_ns, fast_ns = slowdown["elapsed_ns"], slowdown["fewer_threads_ns"]
        return (
            f"{name} is {slow_ns / fast_ns:,.1f}x slower on {slowdown['threads']:,} threads than "
            f"on {slowdown['fewer_threads']:,} ({units.duration(slow_ns)} against "
            f"{units.duration(fast_ns)})."
        )

    sentences = [
        describe(canvas.fit(slowdown["name"], 40), slowdown)
        for slowdown in scaling["slowdowns"][:_TOP_SLOWDOWNS]
    ]
    if whole := worst_slowdown(scaling["threads"], scaling["whole"]):
        sentences.insert(0, describe("The program", whole))
    for sentence in sentences:
        canvas.paragraph(sentence, "yellow")
    if sentences:
        canvas.paragraph(
            "More threads are slower if they have too few free cores, or if a loop is too short "
            "to repay its launch. `kprof run` with that many threads shows which."
        )


def _draw_conclusion(scaling: Scaling, canvas: Canvas) -> None:
    """Say how much of the program is serial, and which parts."""
    serial_share = scaling["whole"]["serial_share"]
    if not serial_share:
        canvas.paragraph("No serial part shows at these thread counts.")
        return
    serial_parts = [
        f"{canvas.fit(limit['name'], 40)} {units.duration(limit['serial_ns'])}"
        for limit in scaling["limits"][:_TOP_SERIAL_PARTS]
    ]
    canvas.paragraph(
        f"By Amdahl's law, {units.percent(serial_share)} of the program is serial, so no number of "
        f"threads makes it more than {1 / serial_share:.2f}x as fast as on one. The largest serial "
        f"parts: {', '.join(serial_parts)}."
    )
    share_in_spans = scaling["tracked"]["serial_share"]
    if share_in_spans is not None:
        text = f"Of the time in spans, {units.percent(share_in_spans)} is serial."
        if scaling["repeats"] == 1:
            text += " Start-up time varies from run to run; --repeat 3 gives steadier results."
        canvas.paragraph(text)
