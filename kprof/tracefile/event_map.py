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
    fmt.COPY: ev.BeginDeepCopyEvent,
    fmt.COMPILE: ev.BeginCompileEvent,
}
_ON_DEVICES = (fmt.FOR, fmt.REDUCE, fmt.SCAN, fmt.COPY)
#: {(record kind, label category): event class}
EVENT_OF: dict[tuple[int, int], type[ev.Event]] = {
    **{(fmt.BEGIN, category): begin for category, begin in _SPANS.items()},
    **{(fmt.END, category): ev.paired_event(begin) for category, begin in _SPANS.items()},
    (fmt.MARK, fmt.INSTANT): ev.ProfileEvent,
    (fmt.SECTION_CREATE, fmt.SECTION): ev.CreateProfileSectionEvent,
    (fmt.SECTION_START, fmt.SECTION): ev.StartProfileSectionEvent,
    (fmt.SECTION_STOP, fmt.SECTION): ev.StopProfileSectionEvent,
    (fmt.SECTION_DESTROY, fmt.SECTION): ev.DestroyProfileSectionEvent,
    (fmt.ALLOCATE, fmt.MEMORY): ev.AllocateDataEvent,
    (fmt.DEALLOCATE, fmt.MEMORY): ev.DeallocateDataEvent,
    **{(fmt.DEVICE_TIME, category): ev.DeviceTimeEvent for category in _ON_DEVICES},
    (fmt.DUAL_VIEW_MODIFY, fmt.MEMORY): ev.DualViewModifyEvent,
    (fmt.DUAL_VIEW_SYNC, fmt.MEMORY): ev.DualViewSyncEvent,
    (fmt.METADATA, fmt.FACT): ev.DeclareMetadataEvent,
}
#: {event class: the positions in `layout.EVENT_ATTRIBUTES` of the attributes that are there}
ATTRIBUTES_OF: dict[type[ev.Event], bytes] = {
    event_type: bytes(
        fmt.EVENT_ATTRIBUTES.index(field.name)
        for field in attrs.fields(event_type)
        if field.name in fmt.EVENT_ATTRIBUTES
    )
    for event_type in EVENT_OF.values()
}
