"""The event class for each kind of record, which the engines and the reader share."""

import attrs

from kprof import events as ev
from kprof.tracefile import layout as fmt

_BEGIN_EVENTS: dict[int, type[ev.Event]] = {
    fmt.REGION: ev.PushRegionEvent,
    fmt.FOR: ev.BeginParallelForEvent,
    fmt.REDUCE: ev.BeginParallelReduceEvent,
    fmt.SCAN: ev.BeginParallelScanEvent,
    fmt.FENCE: ev.BeginFenceEvent,
    fmt.COPY: ev.BeginDeepCopyEvent,
    fmt.COMPILE: ev.BeginCompileEvent,
}
_DEVICE_CATEGORIES = (fmt.FOR, fmt.REDUCE, fmt.SCAN, fmt.COPY)
#: The event class, by the kind of a record and the category of its label.
EVENT_OF: dict[tuple[int, int], type[ev.Event]] = {
    **{(fmt.BEGIN, category): begin for category, begin in _BEGIN_EVENTS.items()},
    **{(fmt.END, category): ev.paired_event(begin) for category, begin in _BEGIN_EVENTS.items()},
    (fmt.MARK, fmt.INSTANT): ev.ProfileEvent,
    (fmt.SECTION_CREATE, fmt.SECTION): ev.CreateProfileSectionEvent,
    (fmt.SECTION_START, fmt.SECTION): ev.StartProfileSectionEvent,
    (fmt.SECTION_STOP, fmt.SECTION): ev.StopProfileSectionEvent,
    (fmt.SECTION_DESTROY, fmt.SECTION): ev.DestroyProfileSectionEvent,
    (fmt.ALLOCATE, fmt.MEMORY): ev.AllocateDataEvent,
    (fmt.DEALLOCATE, fmt.MEMORY): ev.DeallocateDataEvent,
    **{(fmt.DEVICE_TIME, category): ev.DeviceTimeEvent for category in _DEVICE_CATEGORIES},
    (fmt.DUAL_VIEW_MODIFY, fmt.MEMORY): ev.DualViewModifyEvent,
    (fmt.DUAL_VIEW_SYNC, fmt.MEMORY): ev.DualViewSyncEvent,
    (fmt.METADATA, fmt.METADATA_ITEM): ev.DeclareMetadataEvent,
}
#: For each event class, the indexes in `layout.EVENT_ATTRIBUTES` of those of its attributes that
#: are listed there.
ATTRIBUTES_OF: dict[type[ev.Event], bytes] = {
    event_type: bytes(
        fmt.EVENT_ATTRIBUTES.index(field.name)
        for field in attrs.fields(event_type)
        if field.name in fmt.EVENT_ATTRIBUTES
    )
    for event_type in EVENT_OF.values()
}
