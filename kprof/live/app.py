"""The Textual application: keys, and putting the views on the screen."""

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
from kprof.live.dialogs import Choice, Help, QuitQuestion
from kprof.live.views import VIEWS, KernelsView, View
from kprof.live.views.view import FAR, Kept
from kprof.report.canvas import Canvas
from kprof.report.words import row_title

_POLL_SECONDS = 0.05


class Source(Protocol):
    picture: Snapshot
    error: Exception | None


class Page(Widget, can_focus=True):
    """The header and one view, drawn together."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "app.sort", "Sort"),
        Binding("slash", "app.filter", "Filter"),
        Binding("p,space", "app.pause", "Pause", key_display="p"),
        Binding("question_mark,h,f1", "app.help", "Help"),
        Binding("q", "app.quit", "Quit"),
        Binding("r", "app.regions", show=False),
        Binding("tab,right", "app.turn(1)", show=False),
        Binding("shift+tab,left", "app.turn(-1)", show=False),
        *(Binding(str(n + 1), f"app.show({n})", show=False) for n in range(len(VIEWS))),
        Binding("up,k", "app.move(-1)", show=False),
        Binding("down,j", "app.move(1)", show=False),
        Binding("pageup", "app.page(-1)", show=False),
        Binding("pagedown", "app.page(1)", show=False),
        Binding("home,g", f"app.move({-FAR})", show=False),
        Binding("end,G", f"app.move({FAR})", show=False),
    ]

    def __init__(self, draw: Callable[[int, int], Canvas]) -> None:
        super().__init__()
        self._draw = draw

    def render(self) -> Text:
        width, height = self.size
        lines = [Text.assemble(*line) for line in self._draw(width, height).lines[:height]]
        for line in lines:
            line.truncate(width, overflow="crop")
        return Text("\n", no_wrap=True).join(lines)


class Viewer(App[Choice]):
    """`owns_program` says that quitting gives the terminal back to a program that may still run."""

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
        source: Source,
        owns_program: bool = False,
        encoding: str = "utf-8",
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        # Under NO_COLOR, Textual would otherwise paint greys, and a background of its own.
        super().__init__(ansi_color=bool(os.environ.get("NO_COLOR")))
        self._source, self._owns_program = source, owns_program
        self._encoding, self._wanted = encoding, wanted
        self.picture = source.picture
        self.paused = False
        self.views = [view() for view in VIEWS]
        self.shown: View = self.views[0]
        self._names = Kept()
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
        if self._source.error or not self._wanted():
            self.exit("leave")
        elif not self.paused and self.picture is not self._source.picture:
            self.picture = self._source.picture
            self._page.refresh()
        if not self._source.picture.running and isinstance(self.screen, QuitQuestion):
            self.screen.dismiss("stay")  # its question no longer holds

    def _draw(self, width: int, height: int) -> Canvas:
        top, body = (Canvas(max(width, 20), self._encoding) for _ in range(2))
        body.names = self._names.get(self.picture, _names_in)
        self.shown.draw(self.picture, body, height - header.HEIGHT)
        header.draw_header(self.picture, self.views, self.shown, self.paused, top)
        top.lines += body.lines
        return top

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "suspend_process":
            return not self._owns_program  # the shell would still wait for `kprof run`
        return None if action == "sort" and not self.shown.sorts else True

    def action_show(self, number: int) -> None:
        self.shown = self.views[number % len(self.views)]
        self.refresh_bindings()
        self._page.refresh()

    def action_turn(self, step: int) -> None:
        self.action_show(self.views.index(self.shown) + step)

    def action_move(self, lines: int) -> None:
        self.shown.move(lines)
        self._page.refresh()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(self._page.size.height - header.HEIGHT - 2, 1))

    def action_sort(self) -> None:
        self.shown.next_sort()
        self._page.refresh()

    def action_regions(self) -> None:
        if isinstance(self.shown, KernelsView):
            self.shown.with_regions ^= True
            self._page.refresh()

    def action_pause(self) -> None:
        self.paused ^= True
        self._page.refresh()

    def action_filter(self) -> None:
        self._input.value, self._input.display = self.shown.filter, True
        self.screen.set_focus(self._input)  # at once, or the next key could go to the page

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._input.display:
            self.shown.filter = event.value
            self._page.refresh()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._close_filter(event.value)

    def action_clear_filter(self) -> None:
        self._close_filter("")

    def _close_filter(self, text: str) -> None:
        self.shown.filter, self._input.display = text, False
        self.screen.set_focus(self._page)
        self._page.refresh()

    def action_help(self) -> None:
        self.push_screen(Help())

    async def action_quit(self) -> None:
        if not (self._owns_program and self._source.picture.running):
            self.exit("leave")
        elif not isinstance(self.screen, QuitQuestion):
            self.push_screen(QuitQuestion(), self._answered)

    def _answered(self, choice: Choice | None) -> None:
        if choice != "stay":
            self.exit(choice)


def _names_in(picture: Snapshot) -> set[str]:
    rows = picture.summary["rows"]
    return {*map(row_title, rows), *(row["name"] for row in rows)}
