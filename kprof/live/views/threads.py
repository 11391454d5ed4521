"""What each thread is inside right now, and for how long."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import Activity, OpenSpan
from kprof.common import units
from kprof.live.views.view import View
from kprof.report.canvas import Canvas
from kprof.report.text.events import process_labels
from kprof.report.words import COLOURS, place_text
from kprof.tracefile.layout import category_name

_STUCK_NS = 2 * 10**9
_DEEPEST_INDENT = 10


class ThreadsView(View):
    title = "Threads"
    sorts = ("time inside", "thread")

    def draw(self, picture: Snapshot, canvas: Canvas, height: int) -> None:
        labels = process_labels(picture.run)
        order = {path: number for number, path in enumerate(labels)}

        def name(one: Activity) -> str:
            task = "" if one.task is None else f", task {one.task}"
            return f"{labels[one.process.path]}thread {one.thread}{task}"

        chosen = [
            one
            for one in picture.activities
            if self.matches(name(one), *(span.label.name for span in one.inside))
        ]
        chosen.sort(key=lambda one: (order[one.process.path], one.thread, one.task or 0))
        if self.sort == "time inside":  # a hang first, and those that may have ended last
            chosen.sort(key=lambda one: -one.inside[-1].age_ns if one.inside else one.quiet_ns)
        if not chosen:
            text = (
                "Nothing was open at the end." if picture.ended else "No thread has had an event."
            )
            return self.say_empty(canvas, text)

        title = "Still open at the end" if picture.ended else "Inside, right now"
        canvas.add((title.ljust(_name_width(canvas)) + "for".rjust(9), "bold"))
        lines = [(one, depth) for one in chosen for depth in range(-1, len(one.inside))]
        for one, depth in self.window(lines, height - 1):
            if depth >= 0:
                _span(canvas, one.inside[depth], depth)
                continue
            stuck = one.inside and one.quiet_ns >= _STUCK_NS
            note = f"last event {units.duration(one.quiet_ns)} ago" if one.quiet_ns else ""
            note = ", ".join(filter(None, ["in no span" * (not one.inside), note]))
            canvas.add(
                (canvas.clean(name(one)), "bold"), (f"  {note}", "yellow" if stuck else "dim")
            )
        return None


def _name_width(canvas: Canvas) -> int:
    return min(canvas.width * 11 // 20, 64)


def _span(canvas: Canvas, span: OpenSpan, depth: int) -> None:
    label, indent = span.label, "  " * min(depth + 1, _DEEPEST_INDENT)
    kind = category_name(label.category)
    place = ", ".join(filter(None, [kind, place_text(label.file, label.line)]))
    canvas.add(
        (indent + canvas.pad(label.name, _name_width(canvas) - len(indent)), COLOURS.get(kind, "")),
        (units.duration(span.age_ns).rjust(9), ""),
        ("  " + canvas.clean(place), "dim"),
    )
