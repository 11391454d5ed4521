"""The program's own output. It is paged from its file, so any amount takes the same memory."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO

from rich.cells import chop_cells

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import FAR, View
from kprof.report.canvas import Canvas

_LONGEST_LINE = 1 << 12  # bytes; a longer one is shown in parts
_FARTHEST_SEARCH = 1 << 20  # for a line that matches the filter, in one step
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_ELSEWHERE = (
    "The program's output goes where it was sent. A copy is kept, and shown here, only when "
    "`kprof run --live` has a terminal."
)

Line = tuple[int, int, str]  # where it starts and ends in the file, and its text


class OutputView(View):
    title = "Output"

    def __init__(self) -> None:
        super().__init__()
        self._start: int | None = None  # of the top line; None follows the end
        self._moves = 0

    def move(self, lines: int) -> None:
        if abs(lines) >= FAR:
            self._start, self._moves = (0 if lines < 0 else None), 0
        else:
            self._moves += lines

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        if picture.output is None:
            return self.say_empty(canvas, _ELSEWHERE)
        path, size = picture.output
        shown: list[str] = []
        with contextlib.suppress(OSError), open(path, "rb") as file:
            shown = self._page(file, size, canvas, max(height, 1))
        if not shown:
            return self.say_empty(canvas, "The program has written nothing to the terminal.")
        canvas.lines += [[(text, "")] for text in shown]
        self.position = "" if self._start is None else f"{self._start / size:.0%}; End follows"
        return None

    def _page(self, file: BinaryIO, size: int, canvas: Canvas, height: int) -> list[str]:
        def wrapped(line: Line) -> list[str]:
            return chop_cells(canvas.clean(line[2]), canvas.width) or [""]

        last_page: list[str] = []
        last_start = size
        for line in self._matching(_backwards(file, size)):
            if len(last_page) >= height:
                break
            last_page, last_start = wrapped(line) + last_page, line[0]

        start, moves, self._moves = (
            last_start if self._start is None else self._start,
            self._moves,
            0,
        )
        passed = _backwards(file, start) if moves < 0 else _forwards(file, start, size)
        for line in itertools.islice(self._matching(passed), abs(moves)):
            start = line[1] if moves > 0 else line[0]
        self._start = None if start >= last_start else start
        if self._start is None:
            return last_page[-height:]
        lines = self._matching(_forwards(file, start, size))
        return list(itertools.islice(itertools.chain.from_iterable(map(wrapped, lines)), height))

    def _matching(self, lines: Iterator[Line]) -> Iterator[Line]:
        searched = 0
        for line in lines:
            searched += line[1] - line[0] + 32  # a short line costs as much to look at
            if self.matches(line[2]):
                yield line
            elif searched > _FARTHEST_SEARCH:
                return


def _forwards(file: BinaryIO, start: int, size: int) -> Iterator[Line]:
    file.seek(start)
    while data := file.readline(min(_LONGEST_LINE, max(size - start, 0))):
        yield start, start + len(data), _text(data)
        start += len(data)


def _backwards(file: BinaryIO, end: int) -> Iterator[Line]:
    while end > 0:
        file.seek(first := max(end - _LONGEST_LINE, 0))
        data = file.read(end - first)
        starts = [match.end() for match in re.finditer(b"\n", data[:-1])]
        for start in reversed([0, *starts] if not (first and starts) else starts):
            yield first + start, end, _text(data[start : end - first])
            end = first + start


def _text(data: bytes) -> str:
    """Return what a terminal would show: of a progress bar, its last state."""
    text = _ESCAPES.sub("", data.decode("utf-8", "backslashreplace"))
    return text.rstrip("\r\n").rpartition("\r")[2].expandtabs()
