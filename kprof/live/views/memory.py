"""Live bytes in each memory space, over the whole run."""

import numpy as np

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.memory.totals import levels_over_time
from kprof.common import units
from kprof.live.status import elapsed
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.words import COLOURS, block_text, memory_text

_AXIS = 9
_BLOCKS = 3


class MemoryView(View):
    title = "Memory"

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        spaces = [memory for memory in picture.summary["memory"] if self.matches(memory["space"])]
        if not spaces:
            text = "No allocation has been recorded. For NumPy's and numba's, add --memory."
            return self.say_empty(canvas, text)
        page, width = Canvas(canvas.width, canvas.encoding), max(canvas.width - _AXIS, 2)
        length_ns = picture.now_ns - picture.start_ns
        edges = picture.start_ns + np.linspace(0, length_ns, width + 1).astype(np.int64)
        chart_height = min(max(height // len(spaces) - _BLOCKS - 3, 3), 12)
        for memory in spaces:
            lead = (f"{page.fit(memory['space'], 24)}: ", "bold")
            when = "at the end" if picture.ended else "now"
            page.paragraph(memory_text(memory, when), lead=lead, indent=2)
            levels = levels_over_time(picture.histories[memory["space"]], edges).tolist()
            for number, line in enumerate(page.columns(levels, chart_height)):
                label = "" if number else units.size(max(levels))
                page.add((label.rjust(_AXIS - 1) + " ", "dim"), (line, COLOURS["memory"]))
            page.add((" " * _AXIS + "0" + elapsed(length_ns).rjust(width - 1), "dim"))
            for block in memory["at_peak"][:_BLOCKS]:
                page.add((" " + page.fit(block_text(block), page.width - 1), ""))
            page.add()
        canvas.lines += self.window(page.lines[:-1], height)
        return None
