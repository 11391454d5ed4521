"""The list of event types, with each one's callback slot and partner."""

from kprof.events import _types as t

_KOKKOS_SLOTS: dict[type[t.Event], str] = {
    t.BeginParallelForEvent: "begin_parallel_for",
    t.EndParallelForEvent: "end_parallel_for",
    t.BeginParallelReduceEvent: "begin_parallel_reduce",
    t.EndParallelReduceEvent: "end_parallel_reduce",
    t.BeginParallelScanEvent: "begin_parallel_scan",
    t.EndParallelScanEvent: "end_parallel_scan",
    t.BeginFenceEvent: "begin_fence",
    t.EndFenceEvent: "end_fence",
    t.AllocateDataEvent: "allocate_data",
    t.DeallocateDataEvent: "deallocate_data",
    t.BeginDeepCopyEvent: "begin_deep_copy",
    t.EndDeepCopyEvent: "end_deep_copy",
    t.CreateProfileSectionEvent: "create_profile_section",
    t.StartProfileSectionEvent: "start_profile_section",
    t.StopProfileSectionEvent: "stop_profile_section",
    t.DestroyProfileSectionEvent: "destroy_profile_section",
    t.PushRegionEvent: "push_region",
    t.PopRegionEvent: "pop_region",
    t.ProfileEvent: "profile_event",
}
SLOTS: dict[type[t.Event], str] = {
    **_KOKKOS_SLOTS,
    t.BeginCompileEvent: "begin_compile",
    t.EndCompileEvent: "end_compile",
    t.DeviceTimeEvent: "device_time",
    t.DualViewModifyEvent: "dual_view_modify",
    t.DualViewSyncEvent: "dual_view_sync",
    t.DeclareMetadataEvent: "declare_metadata",
}

#: The 19 core types of Kokkos Tools.
EVENT_TYPES: tuple[type[t.Event], ...] = tuple(_KOKKOS_SLOTS)
#: Those, kprof's own, and the rest of Kokkos's. Later versions may add to it.
ALL_EVENT_TYPES: tuple[type[t.Event], ...] = tuple(SLOTS)

_PAIRS: dict[type[t.Event], type[t.Event]] = {
    t.BeginParallelForEvent: t.EndParallelForEvent,
    t.BeginParallelReduceEvent: t.EndParallelReduceEvent,
    t.BeginParallelScanEvent: t.EndParallelScanEvent,
    t.BeginFenceEvent: t.EndFenceEvent,
    t.AllocateDataEvent: t.DeallocateDataEvent,
    t.BeginDeepCopyEvent: t.EndDeepCopyEvent,
    t.CreateProfileSectionEvent: t.DestroyProfileSectionEvent,
    t.StartProfileSectionEvent: t.StopProfileSectionEvent,
    t.PushRegionEvent: t.PopRegionEvent,
    t.BeginCompileEvent: t.EndCompileEvent,
}


def get_name(event_type: type[t.Event]) -> str:
    """Return the name of an event type, as its text shows it."""
    if not (isinstance(event_type, type) and issubclass(event_type, t.Event)):
        raise TypeError(f"expected a class from kprof.events, not {event_type!r}")
    return event_type.__name__


def paired_event(event_type: type[t.Event]) -> type[t.Event]:
    """Return the type that closes what `event_type` opens."""
    name = get_name(event_type)
    if event_type not in _PAIRS:
        raise TypeError(f"{name} opens nothing; pass an opening type such as PushRegionEvent")
    return _PAIRS[event_type]
