"""A buffer of styled lines for a terminal, with helpers that fit any text to a width.

Widths are in terminal cells, of which a character can take two. Text that comes from the profiled
program must pass through `clean`, `pad`, `paragraph` or a `fit` method: they escape control
characters. Nothing here cuts a text inside a number.
"""

import bisect
import codecs
import re
import textwrap
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from rich.cells import cell_len

from kprof.analysis.names.shorten import MODULE_PATH, hash_suffix
from kprof.common import cutting
from kprof.common.text import visible

Segment: TypeAlias = tuple[str, str]  # text, and its style as the rich library names it

MAX_NAME_WIDTH = 64  # a table's first column is wider only if a name needs it
TAB_WIDTH = 4  # in source code

_QUOTED = re.compile(r'"[^"]*"')
_LOCATION = re.compile(r":[0-9]+$")
_MAX_QUOTED_LENGTH = 240  # a longer quoted name in a paragraph is abbreviated
_QUOTED_END_LENGTH = 60  # how much of each of its ends is kept
_MAX_PARAGRAPH_LINES = 8
_MIN_PARAGRAPH_CELLS = 800  # in a narrow terminal, allow enough lines for this much text
_UNBREAKABLE_SPACE = "\0"  # between a number and its unit; cleaned text has none of its own


class Glyphs(NamedTuple):
    """The characters that bars, trees and charts are drawn with."""

    bar: str  # horizontal fills, from the smallest fraction of a cell to a whole cell
    branch: str
    last_branch: str
    trunk: str
    ellipsis: str
    levels: str  # vertical fills, from the lowest to a whole cell

    def above(self, guides: str) -> str:
        """Return the lines of a tree that lead down to a node with these `guides`."""
        return guides.replace(self.branch, self.trunk).replace(self.last_branch, self.trunk)


_UNICODE = Glyphs("▏▎▍▌▋▊▉█", "├ ", "└ ", "│ ", "…", "▁▂▃▄▅▆▇█")
_ASCII = Glyphs("#", "|-", "`-", "| ", "...", "_.-=*#")


def leading_cells(text: str, width: int) -> str:
    """Return the start of `text` that fits in `width` cells, without a part of a number."""
    if cell_len(text) <= width:
        return text
    too_long = bisect.bisect(range(len(text) + 1), width, key=lambda end: cell_len(text[:end]))
    return cutting.head(text, max(too_long - 1, 0))


def split_cells(text: str, width: int) -> list[str]:
    """Split `text` into parts of at most `width` cells. A number that is wider gets its own."""
    parts = []
    while text:
        parts.append(leading_cells(text, width) or text[: cutting.cut_after_number(text, 1)])
        text = text[len(parts[-1]) :]
    return parts


class _Wrapper(textwrap.TextWrapper):
    """Breaks a word that is longer than a line, such as a path, outside its numbers."""

    def _handle_long_word(
        self, reversed_chunks: list[str], cur_line: list[str], cur_len: int, width: int
    ) -> None:
        word = reversed_chunks.pop()
        spaced = word.replace(_UNBREAKABLE_SPACE, " ")
        end = cutting.cut_before_number(spaced, max(width - cur_len, 0))
        if not (end or cur_line):
            end = cutting.cut_after_number(spaced, 1)
        cur_line += filter(None, [word[:end]])
        reversed_chunks += filter(None, [word[end:]])


class Canvas:
    """Lines of styled text for an output with a given width and encoding."""

    def __init__(
        self, width: int = 80, encoding: str = "utf-8", max_text_width: int | None = None
    ) -> None:
        self.width = width
        #: The width of paragraphs, which are hard to read if they are as wide as a table can be.
        self.text_width = min(width, max_text_width or width)
        self.lines: list[list[Segment]] = []
        self.encoding = encoding
        #: The names that its tables will show. `fit` keeps them distinct when it truncates them.
        self.names: Collection[str] = ()
        self.glyphs = _UNICODE if codecs.lookup(encoding).name.startswith("utf") else _ASCII

    def blank_copy(self) -> "Canvas":
        """Return a canvas like this one, but without any lines."""
        copy = Canvas(self.width, self.encoding, self.text_width)
        copy.names = self.names
        return copy

    def name_width(self, available: int, longest: int) -> int:
        """Return the width of a table's first column. `longest` is that of its widest text."""
        return min(available, max(longest, MAX_NAME_WIDTH))

    def add(self, *segments: Segment) -> None:
        """Add one line. With no segments, it is blank."""
        self.lines.append([(text, style) for text, style in segments if text])

    def paragraph(
        self, text: str, style: str = "", prefix: Segment = ("", ""), indent: int = 0
    ) -> None:
        """Add a few lines of wrapped text. `prefix` starts the first; the others are indented."""
        # Abbreviate very long names, or they would fill the paragraph and the rest would be cut.
        text = self.clean(_QUOTED.sub(self._abbreviate_quoted, text))
        wrap_width = self.text_width - indent
        if cell_len(text) > len(text):
            wrap_width //= 2  # textwrap counts characters, and some of these take two cells
        wrapper = _Wrapper(
            wrap_width,
            initial_indent=" " * max(len(prefix[0]) - indent, 0),
            break_on_hyphens=False,
            max_lines=max(_MAX_PARAGRAPH_LINES, _MIN_PARAGRAPH_CELLS // self.text_width),
            placeholder=" " + self.glyphs.ellipsis,
        )
        text = cutting.NUMBER.sub(lambda number: number[0].replace(" ", _UNBREAKABLE_SPACE), text)
        for index, line in enumerate(wrapper.wrap(text)):
            line = line.replace(_UNBREAKABLE_SPACE, " ")
            self.add((" " * indent, "") if index else prefix, (line.lstrip(), style))

    def _abbreviate_quoted(self, match: re.Match[str]) -> str:
        text = match[0]
        if len(text) <= _MAX_QUOTED_LENGTH:
            return text
        head, tail = cutting.head(text, _QUOTED_END_LENGTH), cutting.tail(text, _QUOTED_END_LENGTH)
        return head + self.glyphs.ellipsis + tail

    def clean(self, text: str) -> str:
        """Escape control characters, and any character that the output cannot encode."""
        return visible(text).encode(self.encoding, "backslashreplace").decode(self.encoding)

    def fit(self, text: str, width: int) -> str:
        """Return `text`, cleaned and truncated to at most `width` cells.

        If another of `names` would be truncated to the same result, a short hash is appended.
        """
        truncated = self._truncate(text, width)
        if truncated == text or text not in self.names:
            return truncated
        suffix = hash_suffix(text)
        if width > 2 * len(suffix) and self._is_ambiguous(text, truncated, width):
            return self._truncate(text, width - len(suffix)) + suffix
        return truncated

    def _is_ambiguous(self, text: str, truncated: str, width: int) -> bool:
        """Whether a name other than `text` is also truncated to `truncated`."""
        # Truncating is slow, so only try names that contain both of the ends that were kept.
        # An end that was changed by escaping cannot be searched for.
        head, _, tail = truncated.partition(self.glyphs.ellipsis)
        if head not in text:
            head = ""
        if not text.endswith(tail):
            tail = ""
        return any(
            self._truncate(name, width) == truncated
            for name in self.names
            if name.endswith(tail) and head in name and name != text
        )

    def _truncate(self, text: str, width: int) -> str:
        """Clean `text`, and cut out its middle. A dotted name loses its module path first."""
        end_length = 4 * max(width, MAX_NAME_WIDTH)
        if len(text) > 2 * end_length:  # the middle would be slow to clean, and is never shown
            text = cutting.head(text, end_length) + cutting.tail(text, end_length)
        text = self.clean(text)
        if cell_len(text) <= width:
            return text
        available = max(width - len(self.glyphs.ellipsis), 0)
        unqualified = MODULE_PATH.sub("", text)
        if unqualified == text:
            head_width = available // 2
        elif cell_len(unqualified) > available:
            return self._truncate(unqualified, width)
        else:
            head_width = min(available // 4, available - len(unqualified))
        head, tail = leading_cells(text, head_width), text[max(len(text) - available, 0) :]
        while cell_len(head) + cell_len(tail) > available:
            tail = tail[1:]
        return head + self.glyphs.ellipsis + cutting.tail(text, len(tail))

    def fit_source(self, text: str, width: int) -> str:
        """Return a line of source code, cleaned and cut at its end to at most `width` cells."""
        # Characters can have no width, so their number needs a limit of its own.
        max_length = 4 * max(width, 0)
        shown = self.clean(cutting.head(text, max_length).expandtabs(TAB_WIDTH))
        if len(text) <= max_length and cell_len(shown) <= width:
            return shown
        if width < len(self.glyphs.ellipsis):
            return ""
        shown = leading_cells(shown, width - len(self.glyphs.ellipsis))
        return shown.rstrip() + self.glyphs.ellipsis

    def fit_location(self, location: str, width: int) -> str:
        """Fit a location such as "heat.py:22" to `width` cells, but never cut its line number."""
        file, colon, line = location.rpartition(":")
        if not (colon and line.isdecimal()):
            return self.fit(location, width)
        return f"{self.fit(file, width - len(colon + line))}:{line}"

    def fit_details(self, text: str, width: int) -> str:
        """Fit a comma-separated list to `width` cells, by dropping whole items from its end.

        If even the first item is too wide, it is cut at its end, unless that is a line number.
        """
        text = self.clean(text)
        while cell_len(text) > width and ", " in text:
            text = text.rpartition(", ")[0]
        return (self.fit_location if _LOCATION.search(text) else self.fit_source)(text, width)

    def pad(self, text: str, width: int) -> str:
        """Return `fit(text, width)`, padded with spaces to exactly `width` cells."""
        text = self.fit(text, width)
        return text + " " * (width - cell_len(text))

    def bar(self, share: float | None, width: int) -> str:
        """Return a horizontal bar that is `width` cells long when `share` is 1."""
        fills, share = self.glyphs.bar, min(max(share or 0, 0), 1)
        full_cells, remainder = divmod(round(share * width * len(fills)), len(fills))
        return fills[-1] * full_cells + (fills[remainder - 1] if remainder else "")

    def bar_chart(self, values: Sequence[float], height: int, full_scale: float = 0) -> list[str]:
        """Return the `height` lines of a chart with a vertical bar for each value, top line first.

        A bar has the full height at `full_scale` or at the largest value, whichever is greater.
        """
        fills = " " + self.glyphs.levels
        steps_per_line = len(fills) - 1
        top = max(full_scale, *values) or 1
        bar_steps = [
            max(round(value / top * height * steps_per_line), 1) if value > 0 else 0
            for value in values
        ]
        return [
            "".join(
                fills[min(max(steps - line * steps_per_line, 0), steps_per_line)]
                for steps in bar_steps
            )
            for line in reversed(range(height))
        ]

    def plain(self) -> str:
        """Return all the lines as one string, without styles."""
        return "\n".join("".join(text for text, _ in line).rstrip() for line in self.lines)
