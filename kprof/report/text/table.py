"""The one table layout of the text report: a name, three figures, a share and its bar."""

from kprof.common import units
from kprof.report.canvas import WIDEST_NAME, Canvas

_FIGURES = (10, 9, 9, 7)


class Table:
    def __init__(self, canvas: Canvas, wall_ns: int, title: str, last_figure: str) -> None:
        self._canvas, self._wall_ns = canvas, wall_ns
        self._bar = min(max((canvas.width - 40) // 4, 4), 20)
        self._name = min(canvas.width - sum(_FIGURES) - self._bar - 1, WIDEST_NAME)
        canvas.add()
        headings = _figures("calls", "total", last_figure, "wall")
        canvas.add((canvas.pad(title, self._name), "bold"), (headings, "dim"))

    def row(
        self,
        name: str,
        calls: str,
        total_ns: int,
        last_figure: str = "",
        colour: str = "",
        guides: str = "",
    ) -> None:
        share = total_ns / self._wall_ns if self._wall_ns else None
        self._canvas.add(
            (guides, "dim"),
            (self._canvas.pad(name, self._name - len(guides)), colour),
            (
                _figures(calls, units.duration(total_ns), last_figure, units.percent(share)) + " ",
                "",
            ),
            (self._canvas.bar(share, self._bar), colour),
        )

    def note(self, text: str) -> None:
        self._canvas.add(("  " + self._canvas.fit(text, self._canvas.width - 2), "dim"))


def calls_text(calls: int, unfinished: int) -> str:
    """Return a count, with a plus sign if more began than finished."""
    return units.count(calls) + "+" * bool(unfinished)


def _figures(*texts: str) -> str:
    return "".join(f" {text}".rjust(width) for text, width in zip(texts, _FIGURES, strict=True))
