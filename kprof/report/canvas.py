"""Lines of styled text that fit a width and an encoding, whatever the user's names hold."""

import codecs
import re
import textwrap
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from rich.cells import cell_len

from kprof.analysis.names.shorten import mark
from kprof.common.text import visible

Piece: TypeAlias = tuple[str, str]  # text, and a rich style

_QUOTED, _LONGEST_NAME = re.compile(r'"[^"]*"'), 240


WIDEST_NAME = 64  # cells, of the first column of a table


class Glyphs(NamedTuple):
    bar: str  # from the smallest part of a cell to a whole one
    branch: str
    last_branch: str
    trunk: str
    ellipsis: str
    levels: str  # from the lowest column to a whole cell


_UNICODE = Glyphs("▏▎▍▌▋▊▉█", "├ ", "└ ", "│ ", "…", "▁▂▃▄▅▆▇█")
_ASCII = Glyphs("#", "|-", "`-", "| ", "...", "_.-=*#")


class Canvas:
    def __init__(self, width: int = 80, encoding: str = "utf-8") -> None:
        self.width = width
        self.lines: list[list[Piece]] = []
        self.encoding = encoding
        #: The names in its tables, of which no two may be cut to look the same.
        self.names: Collection[str] = ()
        self.glyphs = _UNICODE if codecs.lookup(encoding).name.startswith("utf") else _ASCII

    def add(self, *pieces: Piece) -> None:
        self.lines.append([piece for piece in pieces if piece[0]])

    def paragraph(
        self, text: str, style: str = "", lead: Piece = ("", ""), indent: int = 0
    ) -> None:
        """Add wrapped text, of a few lines at most. `lead` starts its first line."""
        # A very long name must leave room for what is said of it.
        text = self.clean(_QUOTED.sub(self._brief, text))
        room = self.width - indent
        if cell_len(text) > len(text):
            room //= 2  # textwrap counts characters, and these can take two cells
        wrapper = textwrap.TextWrapper(
            room,
            initial_indent=" " * max(len(lead[0]) - indent, 0),
            break_on_hyphens=False,
            max_lines=8,
            placeholder=" " + self.glyphs.ellipsis,
        )
        for number, line in enumerate(wrapper.wrap(text)):
            self.add((" " * indent, "") if number else lead, (line.lstrip(), style))

    def _brief(self, found: re.Match[str]) -> str:
        text = found[0]
        return text if len(text) <= _LONGEST_NAME else text[:60] + self.glyphs.ellipsis + text[-60:]

    def clean(self, text: str) -> str:
        """Return text that does nothing to a terminal, and that the output can encode."""
        return visible(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def fit(self, text: str, width: int) -> str:
        """Return clean text of at most `width` cells. It keeps the end, a function's own name."""
        cut = self._cut(text, width)
        if cut != text and text in self.names and width > 2 * len(mark(text)):
            # Cutting is slow, so first look for what is left of the two ends.
            head, _, tail = cut.partition(self.glyphs.ellipsis)
            head, tail = head * (head in text), tail * text.endswith(tail)
            rivals = (n for n in self.names if n.endswith(tail) and head in n and n != text)
            if any(self._cut(name, width) == cut for name in rivals):
                return self._cut(text, width - len(mark(text))) + mark(text)
        return cut

    def _cut(self, text: str, width: int) -> str:
        if len(text) > 2 * (end := 4 * max(width, 64)):  # its middle is slow, and never shown
            text = text[:end] + text[-end:]
        text = self.clean(text)
        if cell_len(text) <= width:
            return text
        room = max(width - len(self.glyphs.ellipsis), 0)
        own_name = re.sub(r"^(\w+\.)+", "", text)
        if cell_len(own_name) > room and own_name != text:
            return self._cut(own_name, width)
        lead = room // 2 if own_name == text else min(room // 4, room - len(own_name))
        head, tail = text[:lead], text[len(text) - room :]
        while cell_len(head) > lead:
            head = head[:-1]
        while cell_len(head) + cell_len(tail) > room:
            tail = tail[1:]
        return head + self.glyphs.ellipsis + tail

    def pad(self, text: str, width: int) -> str:
        text = self.fit(text, width)
        return text + " " * (width - cell_len(text))

    def bar(self, share: float | None, width: int) -> str:
        parts = self.glyphs.bar
        whole, rest = divmod(round(min(share or 0, 1) * width * len(parts)), len(parts))
        return parts[-1] * whole + (parts[rest - 1] if rest else "")

    def columns(self, values: Sequence[float], height: int, full: float = 0) -> list[str]:
        """Return the lines of a chart, from the top. `full` or the largest value fills it."""
        levels = " " + self.glyphs.levels
        steps, top = len(levels) - 1, max(full, *values) or 1
        heights = [max(round(value / top * height * steps), value > 0) for value in values]
        return [
            "".join(levels[min(max(each - line * steps, 0), steps)] for each in heights)
            for line in reversed(range(height))
        ]

    def plain(self) -> str:
        return "\n".join("".join(text for text, _ in line).rstrip() for line in self.lines)
