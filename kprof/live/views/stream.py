"""The latest typed events, coloured by kind and indented by nesting."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import FAR, View
from kprof.report.canvas import Canvas
from kprof.report.text.events import process_labels, track_and_indent
from kprof.report.words import COLOURS
from kprof.tracefile.layout import category_name

_LONGEST = 400  # characters; no screen shows more of a line


class StreamView(View):
    title = "Events"

    def __init__(self) -> None:
        super().__init__()
        self._back = 0  # lines scrolled up from the latest

    def move(self, lines: int) -> None:
        self._back = min(max(self._back - lines, 0), FAR)

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        entries = [e for e in picture.stream if self.matches(e.name, type(e.event).__name__)]
        if not entries:
            return self.say_empty(canvas, "There has been no event.")
        self._back = min(self._back, max(len(entries) - height, 0))
        self._top = max(len(entries) - height - self._back, 0)
        origin_ns, labels = picture.run.start_ns, process_labels(picture.run)
        for entry in self.window(entries, height):
            event, colour = entry.event, COLOURS.get(category_name(entry.category), "")
            kind, _, values = str(event).partition("Event: ")
            closed = "" if hasattr(event, "name") or "name = " in values else f"  {entry.name}"
            canvas.add(
                (f"{(event.time_ns - origin_ns) / 1e9:10.6f} ", "dim"),
                (canvas.clean(track_and_indent(entry, labels)), "dim"),
                (kind, colour),
                (canvas.clean(f" {values[1:-1]}".rstrip()[:_LONGEST]), ""),
                (canvas.clean(closed[:_LONGEST]), "dim"),
            )
        if self.position and picture.events > len(picture.stream):
            self.position += " latest"
        return None
