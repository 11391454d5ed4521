"""Which event class stands for which record."""

import attrs

from kprof import events as ev
from kprof.tracefile import layout as fmt

_SPANS: dict[int, type[ev.Event]] = {
    fmt.REGION: ev.PushRegionEvent,
    fmt.FOR: ev.BeginParallelForEvent,
    fmt.REDUCE: ev.BeginParallelReduceEvent,
    fmt.SCAN: ev.BeginParallelScanEvent,
    fmt.FENCE: ev.BeginFenceEvent,
    fmt.COMPILE: ev.BeginCompileEvent,
}
#: {(record kind, label category): event class}
EVENT_OF: dict[tuple[int, int], type[ev.Event]] = {
    **{(fmt.BEGIN, category): begin for category, begin in _SPANS.items()},
    **{(fmt.END, category): ev.paired_event(begin) for category, begin in _SPANS.items()},
    (fmt.MARK, fmt.INSTANT): ev.ProfileEvent,
    (fmt.SECTION_CREATE, fmt.SECTION): ev.CreateProfileSectionEvent,
    (fmt.SECTION_START, fmt.SECTION): ev.StartProfileSectionEvent,
    (fmt.SECTION_STOP, fmt.SECTION): ev.StopProfileSectionEvent,
    (fmt.SECTION_DESTROY, fmt.SECTION): ev.DestroyProfileSectionEvent,
}
#: {event class: the positions of its attributes in `layout.EVENT_ATTRIBUTES`}
ATTRIBUTES_OF: dict[type[ev.Event], bytes] = {
    event_type: bytes(fmt.EVENT_ATTRIBUTES.index(field.name) for field in attrs.fields(event_type))
    for event_type in EVENT_OF.values()
}
