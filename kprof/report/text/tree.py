"""The call tree of the text report, cut down to its longest nodes."""

from collections.abc import Iterator

from kprof.analysis.schema import Node
from kprof.report.canvas import Glyphs
from kprof.report.overview import Part
from kprof.report.tables import longest_nodes
from kprof.report.text.table import TimeLine, node_line, part_line

_MAX_DEPTH = 12


def tree_lines(
    roots: list[Node], max_nodes: int, glyphs: Glyphs, max_depth: int = _MAX_DEPTH
) -> Iterator[tuple[TimeLine, Node | None]]:
    """Yield the lines of the longest nodes, each with its node, or with None if it sums others."""
    return _sibling_lines(roots, longest_nodes(roots, max_nodes, max_depth), glyphs, None)


def tree_guides(glyphs: Glyphs, indent: str | None, is_last: bool) -> tuple[str, str]:
    """Return the lines to draw before a node's name, and the `indent` for its children.

    `indent` is None for a root. `is_last` says whether the node is the last of its siblings.
    """
    if indent is None:
        return "", ""
    if is_last:
        return indent + glyphs.last_branch, indent + "  "
    return indent + glyphs.branch, indent + glyphs.trunk


def _sibling_lines(
    nodes: list[Node], chosen_ids: set[int], glyphs: Glyphs, indent: str | None
) -> Iterator[tuple[TimeLine, Node | None]]:
    """Yield the chosen `nodes` with their descendants, and then one line for the other `nodes`."""
    visible = [node for node in nodes if id(node) in chosen_ids]
    hidden = nodes[len(visible) :]  # the nodes are sorted, longest first
    if len(hidden) == 1 and not hidden[0]["children"]:  # "(1 more)" would take a line too
        visible, hidden = nodes, []
    for node in visible:
        guides, child_indent = tree_guides(glyphs, indent, node is visible[-1] and not hidden)
        yield node_line(node, guides), node
        yield from _sibling_lines(node["children"], chosen_ids, glyphs, child_indent)
    if hidden:
        guides, _ = tree_guides(glyphs, indent, is_last=True)
        total_ns = sum(node["total_ns"] for node in hidden)
        calls = sum(node["calls"] for node in hidden)
        line = part_line(Part(f"({len(hidden):,} more)", total_ns, calls))
        yield line._replace(guides=guides), None
