"""The layouts of the text report's tables."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

from kprof.analysis.schema import Node, Row
from kprof.common import units
from kprof.report import tables
from kprof.report.canvas import Canvas
from kprof.report.overview import Part
from kprof.report.phrases import COLOURS
from kprof.report.tables import ValueTable, calls_text

ROW_HEADINGS = ("calls", "total", "per call")  # of `tables.main_columns`
_CALLS_WIDTH = 10
_SHARE_WIDTH = 7
_MIN_VALUE_WIDTH = 9
_MIN_BAR_WIDTH = 4
_MAX_NOTE_LINES = 3
_SHARE_HEADING = "  % of wall time"  # it reaches over the bars
_ASIDE_GAP = "  "


class TimeLine(NamedTuple):
    """A line of a table of times. Its share of the wall time is that of `time_ns`."""

    name: str
    cells: Sequence[str]  # the calls, and then times; the last may be missing
    time_ns: int
    colour: str
    guides: str = ""  # the lines of a tree, before the name
    aside: str = ""  # a comma-separated list after the name, of which as much is shown as fits
    notes: Sequence[str] = ()  # the lines to show under it

    def width(self, with_aside: bool) -> int:
        """Return the cells that it needs in the first column."""
        aside = _ASIDE_GAP + self.aside if with_aside and self.aside else ""
        return cell_len(self.guides + self.name + aside)


def node_line(node: Node, guides: str) -> TimeLine:
    """Return the line for a node of the call tree, with the cells of `TREE_HEADINGS`."""
    calls = calls_text(node["calls"], node["unfinished"])
    cells = [calls, units.duration(node["total_ns"]), units.duration(node["self_ns"])]
    return TimeLine(node["name"], cells, node["total_ns"], COLOURS.get(node["kind"], ""), guides)


def part_line(part: Part, colour: str = "dim") -> TimeLine:
    """Return the line for time that belongs to no single row, such as "(untracked)"."""
    calls = "" if part.calls is None else calls_text(part.calls, part.unfinished)
    return TimeLine(part.name, [calls, units.duration(part.ns)], part.ns, colour)


def more_rows_line(rows: Sequence[Row]) -> TimeLine:
    """Return the line that sums up the rows which a table leaves out."""
    calls = sum(row["calls"] for row in rows)
    return part_line(Part(f"({len(rows):,} more)", tables.summed_ns(rows), calls))


def name_room(canvas: Canvas, value_count: int, with_bar: bool) -> int:
    """Return the cells that are left for the first column of a table of times."""
    values_width = _CALLS_WIDTH + _MIN_VALUE_WIDTH * (value_count - 1) + _SHARE_WIDTH
    return canvas.width - values_width - (_usual_bar_width(canvas) + 1 if with_bar else 0)


def _usual_bar_width(canvas: Canvas) -> int:
    return min(max((canvas.width - 40) // 4, _MIN_BAR_WIDTH), 20)


def draw_time_table(
    canvas: Canvas, wall_ns: int, title: str, headings: Sequence[str], lines: Sequence[TimeLine]
) -> None:
    """Draw a blank line, and a table in which each line ends in its share of the wall time.

    The bars are shortened to fit the text after the names, and left out if a name would not fit.
    """
    room = name_room(canvas, len(headings), with_bar=False)
    names_width = max([len(title), *(line.width(with_aside=False) for line in lines)])
    with_asides = (line.width(with_aside=True) for line in lines)
    wanted = max([names_width, *(width for width in with_asides if width < room - _MIN_BAR_WIDTH)])
    bar_width = min(max(room - wanted - 1, _MIN_BAR_WIDTH), _usual_bar_width(canvas))
    if names_width >= room - bar_width:
        bar_width = 0
    name_width = canvas.name_width(room - bar_width - bool(bar_width), wanted)
    widths = [_CALLS_WIDTH, *[_MIN_VALUE_WIDTH] * (len(headings) - 1)]
    is_wide = _SHARE_WIDTH + 1 + bar_width >= len(_SHARE_HEADING)
    canvas.add()
    canvas.add(
        (canvas.pad(title, name_width), "bold"),
        (right_aligned(headings, widths) + (_SHARE_HEADING if is_wide else " % wall"), "dim"),
    )
    for line, following in itertools.zip_longest(lines, lines[1:]):
        name = canvas.fit(line.name, name_width - len(line.guides))
        rest = name_width - len(line.guides) - cell_len(name)
        aside = canvas.clean(_whole_items(_ASIDE_GAP + line.aside, rest, canvas))
        share = line.time_ns / wall_ns if wall_ns else None
        cells = [*line.cells, *[""] * (len(widths) - len(line.cells)), units.percent(share)]
        canvas.add(
            (line.guides, "dim"),
            (name, line.colour),
            (aside + " " * (rest - cell_len(aside)), "dim"),
            (right_aligned(cells, [*widths, _SHARE_WIDTH]), ""),
            (" " + canvas.bar(share, bar_width) if bar_width else "", line.colour),
        )
        trunks = canvas.glyphs.above(following.guides) if following else ""
        indent = trunks.ljust(len(line.guides) + 2)
        for note in line.notes:
            for text in _wrapped_items(note, canvas, canvas.width - len(indent)):
                canvas.add((indent + text, "dim"))


def _wrapped_items(note: str, canvas: Canvas, width: int) -> list[str]:
    """Break a comma-separated list between its items, into a few lines of at most `width` cells."""
    lines: list[str] = []
    while note and len(lines) < _MAX_NOTE_LINES:
        line = _whole_items(note, width, canvas) or note.partition(", ")[0]
        lines.append(canvas.fit_details(line, width))
        note = note[len(line) + len(", ") :]
    return lines


def _whole_items(text: str, width: int, canvas: Canvas) -> str:
    """Return as many items of a comma-separated list as fit in `width` cells, which may be none."""
    kept = ""
    for item in text.split(", "):
        longer = f"{kept}, {item}" if kept else item
        if cell_len(canvas.clean(longer)) > width:
            break
        kept = longer
    return kept


def draw_value_table(
    table: ValueTable, canvas: Canvas, coloured: bool = True, notes: Sequence[str] = ()
) -> None:
    """Draw a table, unless it is empty. With `coloured`, names have the colour of their kind.

    `notes` has a text, which may be empty, to go under each line.
    """
    if not table.lines:
        return
    widths = [
        max(value_width(heading), *(len(line.cells[index]) + 1 for line in table.lines))
        for index, heading in enumerate(table.headings)
    ]
    longest = max(cell_len(line.name) for line in table.lines)
    name_width = canvas.name_width(canvas.width - sum(widths), longest)
    canvas.add()
    canvas.add(
        (canvas.pad(table.title, name_width), "bold"),
        (right_aligned(table.headings, widths), "dim"),
    )
    for (name, kind, cells), note in itertools.zip_longest(table.lines, notes):
        colour = COLOURS.get(kind, "") if coloured else ""
        canvas.add(
            (canvas.pad(name, name_width), colour if kind else "dim"),
            (right_aligned(cells, widths), ""),
        )
        if note:
            canvas.add(("  " + canvas.fit(note, canvas.width - 2), "dim"))
    if table.omitted:
        canvas.add((f"({table.omitted:,} more)", "dim"))


def value_width(heading: str) -> int:
    """Return the usual width of a column of values, including the space before it."""
    return max(len(heading) + 1, _MIN_VALUE_WIDTH)


def right_aligned(texts: Sequence[str], widths: Sequence[int]) -> str:
    """Join texts, each aligned to the right of its width and with at least one space before it."""
    return "".join(f" {text}".rjust(width) for text, width in zip(texts, widths, strict=True))
