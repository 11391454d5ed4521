"""The Memory tab: a chart of the live bytes in each memory space, over the whole run."""

import numpy as np

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.memory.totals import levels_over_time
from kprof.analysis.schema import Memory
from kprof.common import units
from kprof.live.status import elapsed_text
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.phrases import COLOURS, memory_text
from kprof.report.text.memory import fit_block

_AXIS_WIDTH = 9
_MAX_BLOCKS = 3
_OTHER_LINES = _MAX_BLOCKS + 3  # for each space: also its heading, its time axis and a blank line
_MIN_CHART_HEIGHT = 3
_MAX_CHART_HEIGHT = 12


class MemoryView(View):
    title = "Memory"

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        spaces = [memory for memory in snapshot.summary["memory"] if self.matches(memory["space"])]
        if not spaces:
            message = "No allocation has been recorded. For NumPy's and numba's, add --memory."
            self.draw_empty(canvas, message)
            return
        available = height // len(spaces) - _OTHER_LINES
        chart_height = min(max(available, _MIN_CHART_HEIGHT), _MAX_CHART_HEIGHT)
        content = Canvas(canvas.width, canvas.encoding)
        for memory in spaces:
            _draw_space(snapshot, memory, content, chart_height)
            content.add()
        canvas.lines += self.visible_items(content.lines[:-1], height)


def _draw_space(snapshot: Snapshot, memory: Memory, canvas: Canvas, chart_height: int) -> None:
    """Draw one memory space: its totals, its chart, and what was live at its peak."""
    prefix = (f"{canvas.fit(memory['space'], 24)}: ", "bold")
    canvas.paragraph(memory_text(memory, not snapshot.ended), prefix=prefix, indent=2)

    chart_width = max(canvas.width - _AXIS_WIDTH, 2)
    elapsed_ns = snapshot.now_ns - snapshot.start_ns
    edges = snapshot.start_ns + np.linspace(0, elapsed_ns, chart_width + 1).astype(np.int64)
    live_bytes = levels_over_time(snapshot.histories[memory["space"]], edges).tolist()
    for index, line in enumerate(canvas.bar_chart(live_bytes, chart_height)):
        axis_label = units.size(max(live_bytes)) if index == 0 else ""
        canvas.add((axis_label.rjust(_AXIS_WIDTH - 1) + " ", "dim"), (line, COLOURS["memory"]))
    canvas.add((" " * _AXIS_WIDTH + "0" + elapsed_text(elapsed_ns).rjust(chart_width - 1), "dim"))
    for block in memory["at_peak"][:_MAX_BLOCKS]:
        canvas.add((" " + fit_block(block, canvas, canvas.width - 1), ""))
