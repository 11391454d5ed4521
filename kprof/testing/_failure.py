"""The message of a failed assertion: a headline, and then the recorded events."""

from collections.abc import Mapping, Sequence

from kprof import events as ev
from kprof.listeners._output import format_events

_WINDOW_SIZE = 60  # events


def failure_message(
    headline: str, events: Sequence[ev.Event], comments: Mapping[int, str], focus: int
) -> str:
    """Return `headline`, followed by a numbered list of the events.

    `comments` has text to show beside some of the events, by index. Of a long list, only a window
    around the index `focus` and the first events that have comments are shown.
    """
    if not events:
        return f"{headline}\nNo event was recorded."
    window_start = max(min(focus - _WINDOW_SIZE // 3, len(events) - _WINDOW_SIZE), 0)
    shown = {*range(window_start, window_start + _WINDOW_SIZE), *sorted(comments)[:_WINDOW_SIZE]}
    lines = [headline, f"Recorded events ({len(events):,}):"]
    skipped = 0
    for index, line in enumerate(format_events(events)):
        if index not in shown:
            skipped += 1
            continue
        if skipped:
            lines.append(f"  ... {skipped:,} more")
        skipped = 0
        lines.append(f"{line}   <- {comments[index]}" if index in comments else line)
    if skipped:
        lines.append(f"  ... {skipped:,} more")
    return "\n".join(lines)
