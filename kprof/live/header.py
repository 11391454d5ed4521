"""The lines above the view: the command, its state, and the tabs."""

from collections.abc import Sequence

from rich.cells import cell_len

from kprof.analysis.live.snapshot import Snapshot
from kprof.live import status
from kprof.live.views import FindingsView, View
from kprof.report.canvas import Canvas, Piece
from kprof.report.words import command_text

HEIGHT = 3


def draw_header(
    picture: Snapshot, views: Sequence[View], shown: View, paused: bool, canvas: Canvas
) -> None:
    command = picture.notice or command_text(picture.summary["meta"]["command"])
    warning = [(" display paused ", "bold reverse yellow")] * paused
    room = canvas.width - 7 - _length(warning)
    canvas.add(("kprof: ", "bold"), (canvas.pad(command, room), "bold"), *warning)

    facts = [status.state(picture)]
    for fact in status.facts(picture):
        facts += [("  ", ""), fact]
    settings = [shown.sort and f"by {shown.sort}", shown.position]
    settings.insert(0, shown.filter and f'filter "{canvas.fit(shown.filter, 16)}"')
    while settings and _length(facts) + cell_len("  ".join(settings)) + 2 > canvas.width:
        settings.pop()
    text = "  ".join(filter(None, settings))
    canvas.add(*facts, (" " * (canvas.width - _length(facts) - cell_len(text)) + text, "dim"))

    tabs = []
    for number, view in enumerate(views, 1):
        count = len(picture.summary["findings"]) * isinstance(view, FindingsView)
        title = f" {view.title}" + f" ({count})" * bool(count)
        fits = canvas.width >= 80 or view is shown
        tabs.append((f" {number}{title * fits} ", "bold reverse" if view is shown else ""))
    canvas.add(*tabs)


def _length(pieces: Sequence[Piece]) -> int:
    return sum(cell_len(text) for text, _ in pieces)
