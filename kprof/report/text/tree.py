"""The call tree of the text report, cut down to its longest nodes."""

from kprof.analysis.schema import Node
from kprof.common import units
from kprof.report.canvas import Glyphs
from kprof.report.tables import longest_nodes
from kprof.report.text.table import TimeTable

MAX_NODES = 20
MAX_DEPTH = 7


def draw_tree(table: TimeTable, roots: list[Node], glyphs: Glyphs) -> None:
    _draw_siblings(table, roots, longest_nodes(roots, MAX_NODES, MAX_DEPTH), glyphs, None)


def tree_guides(glyphs: Glyphs, indent: str | None, is_last: bool) -> tuple[str, str]:
    """Return the lines to draw before a node's name, and the `indent` for its children.

    `indent` is None for a root. `is_last` says whether the node is the last of its siblings.
    """
    if indent is None:
        return "", ""
    if is_last:
        return indent + glyphs.last_branch, indent + "  "
    return indent + glyphs.branch, indent + glyphs.trunk


def _draw_siblings(
    table: TimeTable, nodes: list[Node], chosen_ids: set[int], glyphs: Glyphs, indent: str | None
) -> None:
    """Draw the chosen `nodes` with their descendants, and then one line for the other `nodes`."""
    visible = [node for node in nodes if id(node) in chosen_ids]
    hidden = nodes[len(visible) :]  # the nodes are sorted, longest first
    for node in visible:
        guides, child_indent = tree_guides(glyphs, indent, node is visible[-1] and not hidden)
        table.add_node(node, node["name"], guides)
        _draw_siblings(table, node["children"], chosen_ids, glyphs, child_indent)
    if hidden:
        guides, _ = tree_guides(glyphs, indent, is_last=True)
        table.add_total(
            f"({len(hidden):,} more)",
            units.count(sum(node["calls"] for node in hidden)),
            sum(node["total_ns"] for node in hidden),
            guides=guides,
        )
