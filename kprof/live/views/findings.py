"""The report's findings, as they stand."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.text.summary import draw_finding


class FindingsView(View):
    title = "Findings"

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        page = Canvas(canvas.width, canvas.encoding)
        for finding in picture.summary["findings"]:
            if self.matches(finding["code"], finding["message"]):
                draw_finding(finding, page)
                page.add()
        if page.lines:
            canvas.lines += self.window(page.lines[:-1], height)
        else:
            self.say_empty(canvas, "Nothing was found." if picture.ended else "Nothing so far.")
