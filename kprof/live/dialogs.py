"""The viewer's two dialogs: the help, and the question asked on quitting while the program runs."""

from typing import ClassVar, Literal

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.events import Key
from textual.screen import ModalScreen
from textual.widgets import Static

#: What the user chose: to leave the program running, to interrupt it, or to stay in the viewer.
Choice = Literal["leave", "interrupt", "stay"]

CSS = """
Help, QuitQuestion { align: center middle; }
Help Static, QuitQuestion Static { width: 76; max-width: 100%; padding: 1 2; background: $panel; }
"""
_HELP = """\
[b]1[/] to [b]8[/], [b]Tab[/], [b]Left[/], [b]Right[/]   choose a view
[b]Up[/], [b]Down[/], [b]PgUp[/], [b]PgDn[/]       select or scroll; also [b]Home[/] and [b]End[/]
[b]Enter[/]   show the lines of the selected kernel
[b]s[/]   sort by the next column
[b]/[/]   filter this view by a part of a name; [b]Esc[/] clears it
[b]r[/]   list regions among the kernels
[b]p[/]   pause the display; the program and its recording go on
[b]q[/]   quit; the program stops only if you ask

[b]3+[/] calls: three have finished, and another is open.
[b]busy[/]: the share of the last second spent in it; two threads give 200%.
A sparkline shows that share over time, scaled to its own maximum.
The histogram has durations on a logarithmic axis.
In Threads, a hung thread is listed first, with its source location.
In Lines, [b]self[/] is CPU time with the libraries that a line calls.

[dim]Any key closes this."""
_QUESTION = """\
[b]The program is still running.[/]

[b]q[/]     leave the viewer. The program runs on and is still recorded,
      and its output returns to this terminal
[b]i[/]     interrupt the program, as Ctrl-C does, and leave
[b]Esc[/]   stay"""


class Dialog(ModalScreen[Choice]):
    """A screen that covers the page until a key closes it."""

    def action_close(self, choice: Choice) -> None:
        """Close it. Keys that arrive together are all queued for it, and only the first counts."""
        if self.app.screen is self:
            self.dismiss(choice)


class Help(Dialog):
    """Explains the keys and the columns. Any key closes it."""

    def compose(self) -> ComposeResult:
        yield Static(_HELP)

    def on_key(self, event: Key) -> None:
        event.stop()
        self.action_close("stay")


class QuitQuestion(Dialog):
    """Asks what should happen to the running program when the viewer quits."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,enter", "close('leave')"),
        Binding("i,ctrl+c", "close('interrupt')"),
        Binding("escape", "close('stay')"),
    ]

    def compose(self) -> ComposeResult:
        yield Static(_QUESTION)
