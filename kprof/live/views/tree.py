"""The region tree, whole."""

from collections.abc import Callable, Iterator
from typing import Any

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.schema import Node
from kprof.common import units
from kprof.live.views.view import View
from kprof.report.canvas import Canvas, Glyphs
from kprof.report.text.table import Table, calls_text
from kprof.report.words import COLOURS

_KEYS: dict[str, Callable[[Node], Any]] = {
    "total": lambda node: -node["total_ns"],
    "self": lambda node: -node["self_ns"],
    "calls": lambda node: -node["calls"],
    "name": lambda node: node["name"].casefold(),
}
_WIDEST_GUIDES = 20


class TreeView(View):
    title = "Tree"
    sorts = tuple(_KEYS)

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        summary = picture.summary

        def lines(picture: Snapshot) -> list[tuple[str, Node | None]]:
            found = [*self._walk(summary["tree"], None, canvas.glyphs, not self.filter)]
            return [*found, *[("", None)] * bool(found and not self.filter)]

        if not (nodes := self._kept.get(picture, lines, self.filter, self.sort, canvas.glyphs)):
            return self.say_empty(canvas, "No region or kernel has begun.")
        table = Table(canvas, summary["wall_ns"], "", "self")
        del canvas.lines[0]  # the gap that a report has above each table
        for guides, node in self.window(nodes, height - 1):
            if node is None:
                table.row("(untracked)", "", summary["untracked_ns"], colour="dim")
                continue
            table.row(
                node["name"] + " (compile)" * (node["kind"] == "compile"),
                calls_text(node["calls"], node["unfinished"]),
                node["total_ns"],
                units.duration(node["self_ns"]),
                COLOURS.get(node["kind"], ""),
                guides[-_WIDEST_GUIDES:],
            )
        return None

    def _walk(
        self, nodes: list[Node], trunk: str | None, glyphs: Glyphs, all_of_them: bool
    ) -> Iterator[tuple[str, Node]]:
        """Yield what matches the filter, with all that is above it and below it."""
        kept = [node for node in nodes if all_of_them or self._leads_to_match(node)]
        kept.sort(key=_KEYS[self.sort])
        for node in kept:
            last = node is kept[-1]
            branch = glyphs.last_branch if last else glyphs.branch
            yield "" if trunk is None else trunk + branch, node
            if not node["children"]:
                continue
            below = "" if trunk is None else trunk + ("  " if last else glyphs.trunk)
            whole = all_of_them or self.matches(node["name"])
            yield from self._walk(node["children"], below, glyphs, whole)

    def _leads_to_match(self, node: Node) -> bool:
        return self.matches(node["name"]) or any(map(self._leads_to_match, node["children"]))
