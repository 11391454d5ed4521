"""The live viewer's Textual application: it handles keys, and puts the views on the screen."""

import os
from collections.abc import Callable
from typing import ClassVar, Protocol

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Footer, Input

from kprof.analysis.live.snapshot import Snapshot
from kprof.live import dialogs, header
from kprof.live.dialogs import Choice, Dialog, Help, QuitQuestion
from kprof.live.views import VIEWS, KernelsView, LinesView, View
from kprof.live.views.view import TO_THE_END, SnapshotCache
from kprof.report.canvas import Canvas, leading_cells
from kprof.report.phrases import row_title

_POLL_SECONDS = 0.05
_MIN_WIDTH = 20  # on a narrower screen, lines are drawn this wide and then cropped


class SnapshotSource(Protocol):
    """What the viewer needs of a `Feed`: the latest snapshot, and the error if reading failed."""

    snapshot: Snapshot
    error: Exception | None


class Page(Widget, can_focus=True):
    """The widget that shows the header and the current view.

    `draw` is called with the widget's width and height, and returns the lines to show.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "app.show_lines", "Lines"),
        Binding("s", "app.sort", "Sort"),
        Binding("slash", "app.filter", "Filter"),
        Binding("p,space", "app.pause", "Pause", key_display="p"),
        Binding("question_mark,h,f1", "app.help", "Help"),
        Binding("q", "app.quit", "Quit"),
        Binding("r", "app.toggle_regions", show=False),
        Binding("tab,right", "app.switch_view(1)", show=False),
        Binding("shift+tab,left", "app.switch_view(-1)", show=False),
        *(Binding(str(i + 1), f"app.show_view({i})", show=False) for i in range(len(VIEWS))),
        Binding("up,k", "app.move(-1)", show=False),
        Binding("down,j", "app.move(1)", show=False),
        Binding("pageup", "app.page(-1)", show=False),
        Binding("pagedown", "app.page(1)", show=False),
        Binding("home,g", f"app.move({-TO_THE_END})", show=False),
        Binding("end,G", f"app.move({TO_THE_END})", show=False),
    ]

    def __init__(self, draw: Callable[[int, int], Canvas]) -> None:
        super().__init__()
        self._draw = draw

    def render(self) -> Text:
        width, height = self.size
        lines = [Text.assemble(*line) for line in self._draw(width, height).lines[:height]]
        for line in lines:
            line.plain = leading_cells(line.plain, width)
        return Text("\n", no_wrap=True).join(lines)


class Viewer(App[Choice]):
    """The live viewer. Running it returns the user's `Choice` on quitting.

    `owns_program` is true under `kprof run --live`, where quitting hands the terminal back to a
    program that may still be running. The viewer exits as soon as `keep_going()` returns False.
    """

    TITLE = "kprof"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "Page"
    CSS = dialogs.CSS + "Page { height: 1fr; text-wrap: nowrap; } Input { display: none; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", show=False),
        Binding("ctrl+z", "suspend_process", show=False),
        Binding("escape", "clear_filter", show=False),
    ]

    def __init__(
        self,
        source: SnapshotSource,
        owns_program: bool = False,
        encoding: str = "utf-8",
        keep_going: Callable[[], bool] = lambda: True,
    ) -> None:
        # Under NO_COLOR, Textual would otherwise use shades of grey, and its own background.
        super().__init__(ansi_color=bool(os.environ.get("NO_COLOR")))
        self._source = source
        self._owns_program = owns_program
        self._encoding = encoding
        self._keep_going = keep_going
        self.snapshot = source.snapshot
        self.paused = False
        self.views = [view() for view in VIEWS]
        self.current_view: View = self.views[0]  # the current tab
        self._names_cache = SnapshotCache()
        self._page = Page(self._draw)
        self._input = Input(
            placeholder="part of a name; Enter keeps it, Esc clears it", compact=True
        )

    def compose(self) -> ComposeResult:
        yield self._page
        yield self._input
        yield Footer()

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self.poll)

    def poll(self) -> None:
        """Show the latest snapshot unless the display is paused, or exit if it is time to."""
        if self._source.error or not self._keep_going():
            self.exit("leave")
        elif not self.paused and self.snapshot is not self._source.snapshot:
            self.snapshot = self._source.snapshot
            self._page.refresh()
        if not self._source.snapshot.running and isinstance(self.screen, QuitQuestion):
            self.screen.dismiss("stay")  # the program has ended, so there is nothing to ask

    def _draw(self, width: int, height: int) -> Canvas:
        screen = Canvas(max(width, _MIN_WIDTH), self._encoding)
        body = Canvas(screen.width, self._encoding)
        body.names = self._names_cache.get(self.snapshot, _names_in)
        # The view is drawn first, because that sets the scroll position which the header shows.
        self.current_view.draw(self.snapshot, body, height - header.HEIGHT)
        header.draw_header(self.snapshot, self.views, self.current_view, self.paused, screen)
        screen.lines += body.lines
        return screen

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Tell Textual whether an action is enabled (True), greyed out (None) or hidden (False)."""
        if action == "suspend_process":
            # Suspending only the viewer would leave the shell still waiting for `kprof run`.
            return not self._owns_program
        if action == "show_lines":
            return isinstance(self.current_view, KernelsView)
        return None if action == "sort" and not self.current_view.sorts else True

    def action_show_view(self, index: int) -> None:
        self.current_view = self.views[index % len(self.views)]
        self.refresh_bindings()
        self._page.refresh()

    def action_show_lines(self) -> None:
        """Open the Lines view, filtered to the row that is selected in the Kernels view."""
        if isinstance(self.current_view, KernelsView) and (row := self.current_view.selected_row):
            (lines,) = (view for view in self.views if isinstance(view, LinesView))
            lines.show_row(row)
            self.action_show_view(self.views.index(lines))

    def action_switch_view(self, step: int) -> None:
        self.action_show_view(self.views.index(self.current_view) + step)

    def action_move(self, lines: int) -> None:
        self.current_view.move(lines)
        self._page.refresh()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self._page.size.height - header.HEIGHT - 2, 1))

    def action_sort(self) -> None:
        self.current_view.next_sort()
        self._page.refresh()

    def action_toggle_regions(self) -> None:
        if isinstance(self.current_view, KernelsView):
            self.current_view.with_regions = not self.current_view.with_regions
            self._page.refresh()

    def action_pause(self) -> None:
        self.paused = not self.paused
        self._page.refresh()

    def action_filter(self) -> None:
        self._input.value = self.current_view.filter
        self._input.display = True
        # `Input.focus` takes effect later, so the next key could still go to the page.
        self._page.screen.set_focus(self._input)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._input.display:
            self.current_view.filter = event.value
            self._page.refresh()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close_filter(event.value)

    def action_clear_filter(self) -> None:
        self._close_filter("")

    def _close_filter(self, text: str) -> None:
        self.current_view.filter = text
        self._input.display = False
        self._page.screen.set_focus(self._page)
        self._page.refresh()

    def action_help(self) -> None:
        if not isinstance(self.screen, Dialog):
            self.push_screen(Help())

    async def action_quit(self) -> None:
        if not (self._owns_program and self._source.snapshot.running):
            self.exit("leave")
        elif not isinstance(self.screen, QuitQuestion):
            self.push_screen(QuitQuestion(), self._on_quit_choice)

    def _on_quit_choice(self, choice: Choice | None) -> None:
        if choice != "stay":
            self.exit(choice)


def _names_in(snapshot: Snapshot) -> set[str]:
    """Return every row name that a view can show, for `Canvas.names`."""
    rows = snapshot.summary["rows"]
    return {*map(row_title, rows), *(row["name"] for row in rows)}
