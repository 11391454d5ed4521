"""The Findings tab: the report's findings so far."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.text.findings import draw_finding


class FindingsView(View):
    title = "Findings"

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        content = Canvas(canvas.width, canvas.encoding)
        for finding in snapshot.summary["findings"]:
            if self.matches(finding["code"], finding["message"]):
                draw_finding(finding, content, max_code_width=canvas.width)
                content.add()
        if content.lines:
            canvas.lines += self.visible_items(content.lines[:-1], height)
        else:
            self.draw_empty(canvas, "No findings." if snapshot.ended else "No findings so far.")
