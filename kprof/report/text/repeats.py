"""The lines of the text report that say which run, and which part of it, the figures are of."""

from kprof.analysis.schema import Narrowing, SummaryData
from kprof.analysis.summary.repeats import sound
from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas

_FIGURE = 9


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


def spread_lines(summary: SummaryData, most: int) -> list[tuple[str, list[str]]]:
    """Return the least, median and most time over the repeats, and how far apart they are."""
    repeats = sound(summary["repeats"])
    if len(repeats) < 2:
        return []
    times = [
        {(r["name"], r["kind"], r["space"]): r["device_ns"] or r["total_ns"] for r in one["rows"]}
        for one in repeats
    ]
    lines = [("(wall)", sorted(one["wall_ns"] for one in repeats))]
    for row in [row for row in summary["rows"] if row["kind"] != "compile"][:most]:
        key = row["name"], row["kind"], row["space"]
        lines.append((row["name"], sorted(each.get(key, 0) for each in times)))

    def figures(values: list[int]) -> list[str]:
        three = values[0], values[(len(values) - 1) // 2], values[-1]
        share = values[-1] / values[0] - 1 if values[0] else None
        return [*map(units.duration, three), units.percent(share)]

    return [(name, figures(values)) for name, values in lines]


def draw_spread(summary: SummaryData, canvas: Canvas, limit: int) -> None:
    if not (lines := spread_lines(summary, limit)):
        return
    width = min(canvas.width - 4 * _FIGURE, WIDEST_NAME)

    def line(name: str, cells: list[str], style: str, cell_style: str = "") -> None:
        figures = "".join(cell.rjust(_FIGURE) for cell in cells)
        canvas.add((canvas.pad(name, width), style), (figures, cell_style))

    canvas.add()
    title = f"Over {len(sound(summary['repeats'])):,} repeats"
    line(title, ["least", "median", "most", "spread"], "bold", "dim")
    wall, *rows = lines
    line(*wall, "dim")
    for row in rows:
        line(*row, "")
