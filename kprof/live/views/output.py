"""The Output tab: what the program wrote to the terminal.

Only the visible lines are read from the saved file, so memory use does not grow with the output.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rich.cells import chop_cells

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import TO_THE_END, View
from kprof.report.canvas import Canvas

_MAX_LINE_BYTES = 1 << 12  # a longer line is treated as several
_MAX_SEARCH_BYTES = 1 << 20  # how far one search for lines that match the filter reads
_LINE_COST_BYTES = 32  # the fixed cost of examining a line, which counts towards that limit
_ESCAPE_SEQUENCES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_NOT_SAVED = (
    "The program's output is saved, and shown here, only when `kprof run --live` runs in a "
    "terminal. Otherwise it just goes to its usual destination."
)


class _Line(NamedTuple):
    """A line of output, and its byte offsets in the file."""

    start: int
    end: int
    text: str


class OutputView(View):
    title = "Output"

    def __init__(self) -> None:
        super().__init__()
        self._offset: int | None = None  # of the top line, or None to follow the end of the file
        self._pending_lines = 0  # to scroll by in the next `draw`, which has the file open

    def move(self, lines: int) -> None:
        if abs(lines) >= TO_THE_END:
            self._offset = 0 if lines < 0 else None
            self._pending_lines = 0
        else:
            self._pending_lines += lines

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        if snapshot.output is None:
            self.draw_empty(canvas, _NOT_SAVED)
            return
        path, size = snapshot.output
        page: list[str] = []
        with contextlib.suppress(OSError), open(path, "rb") as file:
            page = self._read_page(file, size, canvas, max(height, 1))
        if not page:
            self.draw_empty(canvas, "The program has written nothing to the terminal.")
            return
        canvas.lines += [[(text, "")] for text in page]
        self.position = "" if self._offset is None else f"{self._offset / size:.0%}; End follows"

    def _read_page(self, file: BinaryIO, size: int, canvas: Canvas, height: int) -> list[str]:
        """Apply any pending scroll, and return up to `height` wrapped lines from there."""

        def wrapped(line: _Line) -> list[str]:
            return chop_cells(canvas.clean(line.text), canvas.width) or [""]

        last_page: list[str] = []
        last_page_offset = size
        for line in self._matching(_lines_backwards(file, size)):
            if len(last_page) >= height:
                break
            last_page = wrapped(line) + last_page
            last_page_offset = line.start

        offset = last_page_offset if self._offset is None else self._offset
        offset = self._scrolled(file, size, offset, self._pending_lines)
        self._pending_lines = 0
        if offset >= last_page_offset:
            self._offset = None
            return last_page[-height:]
        self._offset = offset
        lines = self._matching(_lines_forwards(file, offset, size))
        return list(itertools.islice(itertools.chain.from_iterable(map(wrapped, lines)), height))

    def _scrolled(self, file: BinaryIO, size: int, offset: int, count: int) -> int:
        """Return the offset `count` matching lines after `offset`, or before it if negative."""
        lines = _lines_backwards(file, offset) if count < 0 else _lines_forwards(file, offset, size)
        for line in itertools.islice(self._matching(lines), abs(count)):
            offset = line.end if count > 0 else line.start
        return offset

    def _matching(self, lines: Iterator[_Line]) -> Iterator[_Line]:
        """Yield the lines that match the filter, and give up after `_MAX_SEARCH_BYTES`."""
        searched_bytes = 0
        for line in lines:
            searched_bytes += line.end - line.start + _LINE_COST_BYTES
            if self.matches(line.text):
                yield line
            elif searched_bytes > _MAX_SEARCH_BYTES:
                return


def _lines_forwards(file: BinaryIO, start: int, size: int) -> Iterator[_Line]:
    """Yield the lines between the offsets `start` and `size`."""
    file.seek(start)
    while data := file.readline(min(_MAX_LINE_BYTES, max(size - start, 0))):
        yield _Line(start, start + len(data), _decode(data))
        start += len(data)


def _lines_backwards(file: BinaryIO, end: int) -> Iterator[_Line]:
    """Yield the lines before the offset `end`, the last one first."""
    while end > 0:
        block_start = max(end - _MAX_LINE_BYTES, 0)
        file.seek(block_start)
        block = file.read(end - block_start)
        line_starts = [match.end() for match in re.finditer(b"\n", block[:-1])]
        # The text before the first newline may be the tail of a line, so it is left for the next
        # block, unless this block starts the file or has no newline.
        if block_start == 0 or not line_starts:
            line_starts.insert(0, 0)
        for start in reversed(line_starts):
            yield _Line(block_start + start, end, _decode(block[start : end - block_start]))
            end = block_start + start


def _decode(data: bytes) -> str:
    """Return a line without escape sequences. Of a progress bar, only its last state is kept."""
    text = _ESCAPE_SEQUENCES.sub("", data.decode("utf-8", "backslashreplace"))
    return text.rstrip("\r\n").rpartition("\r")[2].expandtabs()
