"""`SpanEdge`: what the engines and the trace reader tell the code that assembles whole spans.

The public events leave out some of what a report is made from, such as a copy's name, the flags of
an end, and which span launched a parallel loop. Edges have all of it. They are private.
"""

from typing import NamedTuple, TypeAlias

#: What identifies a row of the report: its name, kind and space.
RowKey: TypeAlias = tuple[str, str, str]


class SpanEdge(NamedTuple):
    """The begin or the end of a span, a section or a parallel loop.

    It is delivered just after the public event for the same record, if there is one.
    """

    kind: int  # BEGIN, END, SECTION_START or SECTION_STOP, from tracefile/layout.py
    category: int
    flags: int  # valid for an end
    name: str  # valid for a begin or a start, and so is `dev_id`
    dev_id: int
    event_id: int  # a kernel's, fence's or section's id, or the number of a loop's launch
    time_ns: int
    pid: int
    track_id: int
    thread_id: int  # the `track_id` of the thread on which the track is running
    #: On the track of a parallel loop's worker, this says which spans launched the loop. Live, it
    #: is the `event_id` of the loop's begin. In a replay it is those spans, outermost first.
    launch: int | tuple[RowKey, ...] = 0
    selected: bool = True  # a filter clears this on a begin, to keep its span from the listener
