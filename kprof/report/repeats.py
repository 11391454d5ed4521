"""The lines of the text report that say which run, and which part of it, the figures are of."""

from kprof.analysis.repeats import sound
from kprof.analysis.schema import Narrowing, SummaryData
from kprof.common import units
from kprof.report.canvas import Canvas

_FIGURE = 9
_WIDEST_NAME = 64


def narrowing_text(narrowing: Narrowing) -> str:
    name, skip = narrowing["within"], narrowing["skip_first"]
    calls = "call" if skip == 1 else f"{skip:,} calls"
    if name is None:
        return f"Without the first {calls} of each row."
    return f'Within "{name}"' + (f", without its first {calls}." if skip else ".")


def scope_sentences(summary: SummaryData) -> list[str]:
    sentences = []
    for one in summary["repeats"]:
        if one["shown"]:
            whose = "the whole run's " * bool(summary["narrowing"])
            which = f", the median by {whose}wall time" * (one["exit_status"] == 0)
            count = len(summary["repeats"])
            sentences.append(f"Figures are of one run: repeat {one['number']} of {count}{which}.")
    if narrowing := summary["narrowing"]:
        sentences.append(f"{narrowing_text(narrowing)} Wall time and shares are of that part.")
    return sentences


def draw_spread(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    repeats = sound(summary["repeats"])
    if len(repeats) < 2:
        return
    width = min(canvas.width - 4 * _FIGURE, _WIDEST_NAME)

    def line(name: str, cells: list[str], style: str, cell_style: str = "") -> None:
        figures = "".join(cell.rjust(_FIGURE) for cell in cells)
        canvas.add((canvas.pad(name, width), style), (figures, cell_style))

    def spread(name: str, values: list[int], style: str = "") -> None:
        least, median, most = min(values), sorted(values)[(len(values) - 1) // 2], max(values)
        share = units.percent(most / least - 1 if least else None)
        line(name, [*map(units.duration, (least, median, most)), share], style)

    canvas.add()
    line(f"Over {len(repeats):,} repeats", ["least", "median", "most", "spread"], "bold", "dim")
    spread("(wall)", [one["wall_ns"] for one in repeats], "dim")
    times = [
        {(r["name"], r["kind"], r["space"]): r["device_ns"] or r["total_ns"] for r in one["rows"]}
        for one in repeats
    ]
    rows = [row for row in summary["rows"] if row["kind"] != "compile"]
    for row in rows[:limit]:
        key = row["name"], row["kind"], row["space"]
        spread(row["name"], [each.get(key, 0) for each in times])
