"""The Events tab: the latest events, coloured by kind and indented by nesting."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import TO_THE_END, View
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS
from kprof.report.text.events import process_prefixes, track_and_indent
from kprof.tracefile.layout import category_name

_MAX_TEXT_LENGTH = 400  # characters; no screen is wider


class StreamView(View):
    title = "Events"

    def __init__(self) -> None:
        super().__init__()
        self._scrollback = 0  # how many lines it is scrolled up from the latest event

    def move(self, lines: int) -> None:
        self._scrollback = min(max(self._scrollback - lines, 0), TO_THE_END)

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        entries = [
            entry
            for entry in snapshot.latest_events
            if self.matches(entry.name, type(entry.event).__name__)
        ]
        if not entries:
            self.draw_empty(canvas, "No event has been recorded.")
            return
        self._scrollback = min(self._scrollback, max(len(entries) - height, 0))
        self._top = max(len(entries) - height - self._scrollback, 0)
        start_ns = snapshot.run.start_ns
        prefixes = process_prefixes(snapshot.run)
        for entry in self.visible_items(entries, height):
            event = entry.event
            # An event prints as its class name, a colon, and its fields in braces.
            kind, _, fields = str(event).partition("Event: ")
            # An end event has no name, so add the name of the span that it closes.
            has_name = hasattr(event, "name") or "name = " in fields
            closed_span = "" if has_name else f"  {entry.name}"
            canvas.add(
                (f"{(event.time_ns - start_ns) / 1e9:10.6f} ", "dim"),
                (canvas.clean(track_and_indent(entry, prefixes)), "dim"),
                (kind, COLOURS.get(category_name(entry.category), "")),
                (canvas.clean(f" {fields[1:-1]}".rstrip()[:_MAX_TEXT_LENGTH]), ""),
                (canvas.clean(closed_span[:_MAX_TEXT_LENGTH]), "dim"),
            )
        if self.position and snapshot.events > len(snapshot.latest_events):
            self.position += " latest"
