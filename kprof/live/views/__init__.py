"""The viewer's pages. Each draws a picture on a canvas, and knows nothing of Textual."""

from kprof.live.views.findings import FindingsView
from kprof.live.views.kernels import KernelsView
from kprof.live.views.memory import MemoryView
from kprof.live.views.output import OutputView
from kprof.live.views.stream import StreamView
from kprof.live.views.threads import ThreadsView
from kprof.live.views.tree import TreeView
from kprof.live.views.view import View

__all__ = ["VIEWS", "FindingsView", "KernelsView", "View"]

VIEWS: tuple[type[View], ...] = (
    KernelsView,
    TreeView,
    ThreadsView,
    StreamView,
    MemoryView,
    FindingsView,
    OutputView,
)
