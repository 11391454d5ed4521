"""The Threads tab: the spans that each thread has open now, and how long they have been open."""

from kprof.analysis.live.snapshot import Snapshot
from kprof.analysis.live.threads import Activity, OpenSpan
from kprof.common import units
from kprof.common.text import location_text
from kprof.live.views.view import View
from kprof.report import usage
from kprof.report.canvas import MAX_NAME_WIDTH, Canvas
from kprof.report.phrases import COLOURS, comma_separated
from kprof.report.text.events import process_prefixes
from kprof.tracefile.layout import category_name

_STUCK_NS = 2 * 10**9  # a thread that is in a span, with no event for this long, is highlighted
_MAX_INDENT_LEVELS = 10
_AGE_WIDTH = 9
_HEADING_DEPTH = -1  # stands for the line that names a thread, above its spans


class ThreadsView(View):
    title = "Threads"
    sorts = ("time inside", "thread")

    def draw(self, snapshot: Snapshot, canvas: Canvas, height: int) -> None:
        if usage_text := usage.run_usage_text(snapshot.summary):
            canvas.add((canvas.fit(usage_text, canvas.width), "dim"))
            height -= 1
        prefixes = process_prefixes(snapshot.run)
        activities = self._list_activities(snapshot, prefixes)
        if not activities:
            if any(each.header.lost_from_ns is not None for each in snapshot.run.processes):
                self.draw_empty(canvas, "Recording has stopped, so what is open is unknown.")
            elif snapshot.ended:
                self.draw_empty(canvas, "Nothing was open at the end.")
            else:
                self.draw_empty(canvas, "No thread has had an event.")
            return
        title = "Still open at the end" if snapshot.ended else "Inside, right now"
        canvas.add((title.ljust(_name_width(canvas)) + "for".rjust(_AGE_WIDTH), "bold"))
        lines = [
            (activity, depth)
            for activity in activities
            for depth in (_HEADING_DEPTH, *range(len(activity.open_spans)))
        ]
        for activity, depth in self.visible_items(lines, height - 1):
            if depth == _HEADING_DEPTH:
                _draw_thread(canvas, activity, prefixes)
            else:
                _draw_span(canvas, activity.open_spans[depth], depth)

    def _list_activities(self, snapshot: Snapshot, prefixes: dict[str, str]) -> list[Activity]:
        """Return the threads and tasks that match the filter, in the chosen order."""
        activities = [
            activity
            for activity in snapshot.activities
            if self.matches(
                _thread_name(activity, prefixes), *(span.label.name for span in activity.open_spans)
            )
        ]
        process_indices = {path: index for index, path in enumerate(prefixes)}
        activities.sort(
            key=lambda activity: (
                process_indices[activity.process.path],
                activity.thread,
                activity.task or 0,
            )
        )
        if self.sort == "time inside":
            activities.sort(key=_likely_hangs_first)
        return activities


def _likely_hangs_first(activity: Activity) -> int:
    """Put the oldest innermost span first. Threads in no span follow, the latest active first."""
    return -activity.open_spans[-1].age_ns if activity.open_spans else activity.since_last_event_ns


def _thread_name(activity: Activity, prefixes: dict[str, str]) -> str:
    task = "" if activity.task is None else f", task {activity.task}"
    thread = f"thread {activity.thread}"
    if activity.thread_name:
        thread = f"{activity.thread_name} ({thread})"
    return f"{prefixes[activity.process.path]}{thread}{task}"


def _name_width(canvas: Canvas) -> int:
    return min(canvas.width * 55 // 100, MAX_NAME_WIDTH)


def _draw_thread(canvas: Canvas, activity: Activity, prefixes: dict[str, str]) -> None:
    notes = []
    if not activity.open_spans:
        notes.append("in no span")
    if activity.since_last_event_ns:
        notes.append(f"last event {units.duration(activity.since_last_event_ns)} ago")
    is_stuck = activity.open_spans and activity.since_last_event_ns >= _STUCK_NS
    canvas.add(
        (canvas.clean(_thread_name(activity, prefixes)), "bold"),
        (f"  {', '.join(notes)}", "yellow" if is_stuck else "dim"),
    )


def _draw_span(canvas: Canvas, span: OpenSpan, depth: int) -> None:
    label = span.label
    indent = "  " * min(depth + 1, _MAX_INDENT_LEVELS)
    kind = category_name(label.category)
    details = comma_separated([kind, location_text(label.file, label.line)])
    canvas.add(
        (indent + canvas.pad(label.name, _name_width(canvas) - len(indent)), COLOURS.get(kind, "")),
        (units.duration(span.age_ns).rjust(_AGE_WIDTH), ""),
        ("  " + canvas.clean(details), "dim"),
    )
