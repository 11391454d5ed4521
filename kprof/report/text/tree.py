"""The region tree of the text report, cut down to its longest branches."""

import heapq
import itertools
import math

from kprof.analysis.schema import Node
from kprof.common import units
from kprof.report.canvas import Canvas
from kprof.report.text.table import Table, calls_text
from kprof.report.words import COLOURS

MAX_NODES = 20
MAX_DEPTH = 7


def draw_tree(canvas: Canvas, table: Table, roots: list[Node]) -> None:
    _draw(canvas, table, roots, longest_nodes(roots, MAX_NODES, MAX_DEPTH), None)


def longest_nodes(roots: list[Node], most: int, deepest: float = math.inf) -> set[int]:
    """Return the ids of the nodes to show: the longest, each with its ancestors."""
    order = itertools.count()
    heap = sorted((-node["total_ns"], next(order), 1, node) for node in roots[:most])
    shown: set[int] = set()
    while heap and len(shown) < most:
        _, _, depth, node = heapq.heappop(heap)
        shown.add(id(node))
        for child in node["children"][:most] if depth < deepest else ():
            heapq.heappush(heap, (-child["total_ns"], next(order), depth + 1, child))
    return shown


def _draw(
    canvas: Canvas, table: Table, nodes: list[Node], shown: set[int], trunk: str | None
) -> None:
    glyphs = canvas.glyphs
    visible = [node for node in nodes if id(node) in shown]
    hidden = nodes[len(visible) :]
    for node in visible:
        last = node is visible[-1] and not hidden
        table.row(
            node["name"],
            calls_text(node["calls"], node["unfinished"]),
            node["total_ns"],
            units.duration(node["self_ns"]),
            COLOURS.get(node["kind"], ""),
            "" if trunk is None else trunk + (glyphs.last_branch if last else glyphs.branch),
        )
        below = "" if trunk is None else trunk + ("  " if last else glyphs.trunk)
        _draw(canvas, table, node["children"], shown, below)
    if hidden:
        table.row(
            f"({len(hidden):,} more)",
            units.count(sum(node["calls"] for node in hidden)),
            sum(node["total_ns"] for node in hidden),
            colour="dim",
            guides="" if trunk is None else trunk + glyphs.last_branch,
        )
