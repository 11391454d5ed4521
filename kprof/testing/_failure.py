"""The text of a failed assertion."""

from collections.abc import Mapping, Sequence

from kprof import events as ev
from kprof.listeners._layout import listing

_SHOWN = 60


def explain(headline: str, events: Sequence[ev.Event], notes: Mapping[int, str], focus: int) -> str:
    """List the events with their notes. Of a long list, keep those noted and those near `focus`."""
    if not events:
        return f"{headline}\nNo event was recorded."
    first = max(min(focus - _SHOWN // 3, len(events) - _SHOWN), 0)
    shown = {*range(first, first + _SHOWN), *sorted(notes)[:_SHOWN]}
    lines, skipped = [headline, f"Recorded events ({len(events):,}):"], 0
    for index, line in enumerate(listing(events)):
        if index not in shown:
            skipped += 1
            continue
        if skipped:
            lines.append(f"  ... {skipped:,} more")
        skipped = 0
        lines.append(f"{line}   <- {notes[index]}" if index in notes else line)
    return "\n".join(lines + [f"  ... {skipped:,} more"] * bool(skipped))
