"""The default report's one table of spans: the call tree, with notes only where they matter."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from kprof.analysis.schema import KERNEL_KINDS, Node, Row, SummaryData, ranked_ns
from kprof.common import units
from kprof.report import overview, tables
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS
from kprof.report.text import row_notes
from kprof.report.text.table import (
    ROW_HEADINGS,
    TimeLine,
    draw_time_table,
    more_rows_line,
    name_room,
    part_line,
)
from kprof.report.text.tree import tree_lines

TITLE = "Where the time went"
_HEADINGS = ("calls", "total", "self", "per call")
_MIN_SHARE_FOR_NOTES = 0.05  # of the time in spans
_MIN_SHARE = 0.01  # of the time in spans for a node, and of the wall time for a delay, to matter
_MAX_DEPTH = 7
_MAX_OTHER_ROWS = 3
_ASIDES = {"(untracked)": "all other code"}

_Key: TypeAlias = tuple[str, str, str]


class SpanTable:
    """Draws the table with a given number of nodes."""

    def __init__(self, summary: SummaryData) -> None:
        self._summary = summary
        self._roots = overview.roots(summary)
        self._rows = {_key(row): row for row in summary["rows"]}
        self._span_ns = sum(node["total_ns"] for node in self._roots)
        # The parallel loops that no finding describes.
        self._loops: defaultdict[str, list[Row]] = defaultdict(list)  # by function
        explained = {finding["name"] for finding in summary["findings"]}
        for row in tables.rows_to_rank(["loop"], summary["rows"]):
            if row["name"] not in explained:
                self._loops[row["name"].rpartition(": ")[0]].append(row)
        self._min_notable_ns = summary["wall_ns"] * _MIN_SHARE

    def major_node_count(self) -> int:
        """Return how many nodes have a notable share of the time in spans."""
        count, nodes = 0, self._roots
        for _ in range(_MAX_DEPTH):
            nodes = [node for node in nodes if node["total_ns"] >= self._span_ns * _MIN_SHARE]
            count += len(nodes)
            nodes = [child for node in nodes for child in node["children"]]
        return count

    def draw(self, canvas: Canvas, max_nodes: int) -> None:
        """Draw the longest nodes, the time outside the tree, and the long rows that it hides."""
        summary = self._summary
        lines = []
        shown_ns: Counter[_Key] = Counter()
        node_times = []
        for line, node in tree_lines(self._roots, max_nodes, canvas.glyphs, _MAX_DEPTH):
            if node and (row := self._rows.get(_key(node))):
                notes = () if _key(node) in shown_ns else self._notes(row, node["calls"])
                cells = [*line.cells, _mean_text(node)]
                line = line._replace(cells=cells, aside=row_notes.aside(row), notes=notes)
                shown_ns[_key(node)] += node["total_ns"]
                node_times.append(node["total_ns"])
            lines.append(line)
        lines += [part_line(part, "yellow") for part in overview.compilation_parts(summary)]
        for part in overview.parts_outside_tree(summary):
            aside = _ASIDES.get(part.name, "") if summary["rows"] else ""
            lines.append(part_line(part)._replace(aside=aside))
        if overview.has_overlap(summary):
            lines[-1] = lines[-1]._replace(notes=[overview.OVERLAP_NOTE])
        has_device_time = any(row["device_ns"] is not None for row in summary["rows"])
        title = "Where the host's time went" if has_device_time else TITLE
        headings, lines = self._without_spare_columns(lines, canvas)
        draw_time_table(canvas, summary["wall_ns"], title, headings, lines)
        cut_off_ns = min(sorted(node_times, reverse=True)[:max_nodes], default=0)
        if others := self._hidden_rows(shown_ns, cut_off_ns):
            self._draw_rows("Also within that time", others, canvas)

    def draw_device_rows(self, canvas: Canvas, limit: int) -> None:
        """Draw the `limit` longest rows that were timed on a GPU, with the device's times."""
        rows = [row for row in self._summary["rows"] if row["device_ns"] is not None]
        if not rows:
            return
        rows.sort(key=ranked_ns, reverse=True)
        lines = [_row_line(row, row_notes.device_notes(row)) for row in rows[:limit]]
        if others := rows[limit:]:
            lines.append(more_rows_line(others))
        title = "Where the device's time went"
        draw_time_table(canvas, self._summary["wall_ns"], title, ROW_HEADINGS, lines)

    def _notes(self, row: Row, shown_calls: int) -> list[str]:
        """Return any warning about a row's time, and its main details if the row is long."""
        if row["device_ns"] is not None:  # those are in the device's table
            return []
        notes = [row_notes.device_note(row)]
        if row["total_ns"] >= self._span_ns * _MIN_SHARE_FOR_NOTES:
            loops = self._loops[row["name"]]
            notes += row_notes.main_notes(row, loops, self._min_notable_ns, shown_calls)
        return list(filter(None, notes))

    def _hidden_rows(self, shown_ns: Counter[_Key], cut_off_ns: int) -> list[Row]:
        """Return the long sections, and the long kernels of which the tree shows under half.

        A kernel can be deep in the tree, or be spread over many short regions. It is long if it
        has half the time in spans, or as much as the shortest chosen node, which is `cut_off_ns`.
        """
        min_ns = max(self._span_ns * _MIN_SHARE_FOR_NOTES, self._min_notable_ns)
        # A kernel that is only ever at the top level is already ranked there.
        top_level_ns = {_key(node): node["total_ns"] for node in self._roots}
        return [
            row
            for row in tables.rows_to_rank(
                (*KERNEL_KINDS, "copy", "fence", "section"), self._summary["rows"]
            )
            if row["device_ns"] is None
            and row["total_ns"] >= min_ns
            and (row["kind"] == "section" or row["total_ns"] >= min(cut_off_ns, self._span_ns / 2))
            and max(shown_ns[_key(row)], top_level_ns.get(_key(row), 0)) * 2 < row["total_ns"]
        ][:_MAX_OTHER_ROWS]

    def _draw_rows(self, title: str, rows: Sequence[Row], canvas: Canvas) -> None:
        lines = [_row_line(row, self._notes(row, row["calls"])) for row in rows]
        draw_time_table(canvas, self._summary["wall_ns"], title, ROW_HEADINGS, lines)

    def _without_spare_columns(
        self, lines: list[TimeLine], canvas: Canvas
    ) -> tuple[list[str], list[TimeLine]]:
        """Drop the columns that repeat the total, and then those that would crowd out a name."""
        padded = [[*line.cells, "", "", ""] for line in lines]
        columns = [0, 1]
        for column in (2, 3):
            is_new = any(cells[column] not in ("", cells[1]) for cells in padded)
            # "self" may take the room of the bars and the asides, but "per call" may not.
            is_per_call = _HEADINGS[column] == "per call"
            needed = max((line.width(with_aside=is_per_call) for line in lines), default=0)
            if is_new and needed <= name_room(canvas, len(columns) + 1, with_bar=is_per_call):
                columns.append(column)
        return [_HEADINGS[column] for column in columns], [
            line._replace(cells=[cells[column] for column in columns])
            for line, cells in zip(lines, padded, strict=True)
        ]


def _key(item: Node | Row) -> _Key:
    return item["name"], item["kind"], item["space"]


def _mean_text(node: Node) -> str:
    has_mean = node["calls"] and not node["unfinished"]
    return units.duration(node["total_ns"] / node["calls"]) if has_mean else ""


def _row_line(row: Row, notes: Sequence[str]) -> TimeLine:
    cells = tables.format_cells(row, tables.main_columns())
    colour = COLOURS.get(row["kind"], "")
    return TimeLine(row["name"], cells, ranked_ns(row), colour, "", row_notes.aside(row), notes)
