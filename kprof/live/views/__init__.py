"""The viewer's tabs. Each draws a snapshot on a `Canvas`, and does not depend on Textual."""

from kprof.live.views.findings import FindingsView
from kprof.live.views.kernels import KernelsView
from kprof.live.views.lines import LinesView
from kprof.live.views.memory import MemoryView
from kprof.live.views.output import OutputView
from kprof.live.views.stream import StreamView
from kprof.live.views.threads import ThreadsView
from kprof.live.views.tree import TreeView
from kprof.live.views.view import View

__all__ = ["VIEWS", "FindingsView", "KernelsView", "LinesView", "View"]

VIEWS: tuple[type[View], ...] = (
    KernelsView,
    TreeView,
    ThreadsView,
    StreamView,
    MemoryView,
    FindingsView,
    OutputView,
    LinesView,
)
