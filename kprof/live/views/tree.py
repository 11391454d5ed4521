"""The Tree tab: the whole call tree."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Node
from kprof.live.views.view import View
from kprof.report.canvas import Canvas, Glyphs
from kprof.report.overview import Part, parts_outside_tree
from kprof.report.tables import TREE_HEADINGS
from kprof.report.text.table import TimeLine, draw_time_table, node_line, part_line
from kprof.report.text.tree import tree_guides

_SORT_KEYS: dict[str, Callable[[Node], Any]] = {
    "total": lambda node: -node["total_ns"],
    "self": lambda node: -node["self_ns"],
    "calls": lambda node: -node["calls"],
    "name": lambda node: node["name"].casefold(),
}
_MAX_GUIDES_WIDTH = 20


class TreeView(View):
    title = "Tree"
    sorts = tuple(_SORT_KEYS)

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        summary = snapshot.summary
        list_lines = partial(self._list_lines, canvas.glyphs)
        lines = self._cache.get(snapshot, list_lines, self.filter, self.sort, canvas.glyphs)
        if not lines:
            self.draw_empty(canvas, "No region or kernel has begun.")
            return
        shown = [_time_line(*line) for line in self.visible_items(lines, height - 1)]
        draw_time_table(canvas, summary["wall_ns"], "", TREE_HEADINGS, shown)
        del canvas.lines[0]  # the blank line that precedes each table in a report

    def _list_lines(self, glyphs: Glyphs, snapshot: Snapshot) -> list[tuple[str, Node | Part]]:
        """Return the guides and the node of each line, and then the time outside the tree."""
        roots = snapshot.summary["tree"]
        lines: list[tuple[str, Node | Part]] = [*self._walk(roots, None, glyphs, not self.filter)]
        if lines and not self.filter:
            lines += [("", part) for part in parts_outside_tree(snapshot.summary)]
        return lines

    def _walk(
        self, nodes: list[Node], indent: str | None, glyphs: Glyphs, include_all: bool
    ) -> Iterator[tuple[str, Node]]:
        """Yield the nodes that match the filter, with all their ancestors and descendants."""
        included = [node for node in nodes if include_all or self._subtree_matches(node)]
        included.sort(key=_SORT_KEYS[self.sort])
        for node in included:
            guides, child_indent = tree_guides(glyphs, indent, node is included[-1])
            yield guides, node
            if node["children"]:
                all_children = include_all or self.matches(node["name"])
                yield from self._walk(node["children"], child_indent, glyphs, all_children)

    def _subtree_matches(self, node: Node) -> bool:
        return self.matches(node["name"]) or any(map(self._subtree_matches, node["children"]))


def _time_line(guides: str, node: Node | Part) -> TimeLine:
    if isinstance(node, Part):
        return part_line(node)
    line = node_line(node, guides[-_MAX_GUIDES_WIDTH:])
    return line._replace(name=f"{line.name} (compile)") if node["kind"] == "compile" else line
