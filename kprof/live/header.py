"""The three lines above every view: the command, the run's status, and the tabs."""

from collections.abc import Sequence

from rich.cells import cell_len

from kprof.analysis.live.snapshot import Snapshot
from kprof.live import status
from kprof.live.views import FindingsView, View
from kprof.report.canvas import Canvas, Segment
from kprof.report.phrases import command_text

HEIGHT = 3
_MIN_WIDTH_FOR_ALL_TITLES = 80  # on a narrower screen, only the current tab has its title


def draw_header(
    snapshot: Snapshot, views: Sequence[View], current: View, paused: bool, canvas: Canvas
) -> None:
    """Draw the header. `paused` says whether the user has paused the display."""
    _draw_command(snapshot, paused, canvas)
    _draw_status(snapshot, current, canvas)
    _draw_tabs(snapshot, views, current, canvas)


def _draw_command(snapshot: Snapshot, paused: bool, canvas: Canvas) -> None:
    command = snapshot.notice or command_text(snapshot.summary["meta"]["command"])
    warning = " display paused " if paused else ""
    canvas.add(
        ("kprof: ", "bold"),
        (canvas.pad(command, canvas.width - len("kprof: ") - len(warning)), "bold"),
        (warning, "bold reverse yellow"),
    )


def _draw_status(snapshot: Snapshot, view: View, canvas: Canvas) -> None:
    """Draw the run's status on the left, and as many of the view's settings as fit on the right."""
    segments: list[Segment] = [status.state(snapshot)]
    for detail in status.details(snapshot):
        segments += [("  ", ""), detail]
    available = canvas.width - sum(cell_len(text) for text, _ in segments)
    settings = [
        f'filter "{canvas.fit(view.filter, 16)}"' if view.filter else "",
        f"sorted by {view.sort}" if view.sort else "",
        view.position,
    ]
    while settings and cell_len("  ".join(settings)) + 2 > available:
        settings.pop()
    text = "  ".join(setting for setting in settings if setting)
    canvas.add(*segments, (" " * (available - cell_len(text)) + text, "dim"))


def _draw_tabs(snapshot: Snapshot, views: Sequence[View], current: View, canvas: Canvas) -> None:
    labels = []
    for number, view in enumerate(views, 1):
        label = str(number)
        if view is current or canvas.width >= _MIN_WIDTH_FOR_ALL_TITLES:
            label += f" {view.title}"
            if isinstance(view, FindingsView) and snapshot.summary["findings"]:
                label += f" ({len(snapshot.summary['findings'])})"
        labels.append(label)
    # Where the tabs would not fit, neighbours share the space between them.
    end = " " if sum(len(label) + 2 for label in labels) <= canvas.width else ""
    tabs = []
    for view, label in zip(views, labels, strict=True):
        style = "bold reverse" if view is current else ""
        tabs += [(" ", style if end else ""), (label + end, style)]
    canvas.add(*tabs)
