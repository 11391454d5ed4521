"""The layouts of the text report's tables."""

import itertools
from collections.abc import Sequence

from kprof.analysis.schema import Node
from kprof.common import units
from kprof.report.canvas import MAX_NAME_WIDTH, Canvas
from kprof.report.phrases import COLOURS
from kprof.report.tables import ValueTable, calls_text

_TIME_TABLE_WIDTHS = (10, 9, 9, 7)  # of the three values, and the share of the wall time
_MIN_VALUE_WIDTH = 9


class TimeTable:
    """A table whose lines have a name, three values, and a share of the wall time with its bar.

    Creating it draws a blank line, and then its title and the `headings` of the three values.
    """

    def __init__(self, canvas: Canvas, wall_ns: int, title: str, headings: Sequence[str]) -> None:
        self._canvas = canvas
        self._wall_ns = wall_ns
        self._bar_width = min(max((canvas.width - 40) // 4, 4), 20)
        available = canvas.width - sum(_TIME_TABLE_WIDTHS) - self._bar_width - 1
        self._name_width = min(available, MAX_NAME_WIDTH)
        canvas.add()
        canvas.add(
            (canvas.pad(title, self._name_width), "bold"),
            (right_aligned([*headings, "wall"], _TIME_TABLE_WIDTHS), "dim"),
        )

    def add_line(
        self, name: str, cells: Sequence[str], time_ns: int, colour: str, guides: str = ""
    ) -> None:
        """Add a line whose share is that of `time_ns`. `guides` are tree lines before the name."""
        share = time_ns / self._wall_ns if self._wall_ns else None
        self._canvas.add(
            (guides, "dim"),
            (self._canvas.pad(name, self._name_width - len(guides)), colour),
            (right_aligned([*cells, units.percent(share)], _TIME_TABLE_WIDTHS) + " ", ""),
            (self._canvas.bar(share, self._bar_width), colour),
        )

    def add_node(self, node: Node, name: str, guides: str) -> None:
        """Add a line for a node of the call tree."""
        cells = (
            calls_text(node["calls"], node["unfinished"]),
            units.duration(node["total_ns"]),
            units.duration(node["self_ns"]),
        )
        self.add_line(name, cells, node["total_ns"], COLOURS.get(node["kind"], ""), guides)

    def add_total(
        self, name: str, calls: str, total_ns: int, colour: str = "dim", guides: str = ""
    ) -> None:
        """Add a line for time that belongs to no single row, such as "(untracked)"."""
        self.add_line(name, (calls, units.duration(total_ns), ""), total_ns, colour, guides)

    def add_note(self, text: str) -> None:
        self._canvas.add(("  " + self._canvas.fit(text, self._canvas.width - 2), "dim"))

    def add_details(self, text: str) -> None:
        """Add a note that is a comma-separated list, with as many of its items as fit."""
        self._canvas.add(("  " + self._canvas.fit_details(text, self._canvas.width - 2), "dim"))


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
    name_width = min(canvas.width - sum(widths), MAX_NAME_WIDTH)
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
