"""Tables of the event types: the name of each one's callback, and which type ends which."""

from kprof.events import _types as types

_KOKKOS_SLOTS: dict[type[types.Event], str] = {
    types.BeginParallelForEvent: "begin_parallel_for",
    types.EndParallelForEvent: "end_parallel_for",
    types.BeginParallelReduceEvent: "begin_parallel_reduce",
    types.EndParallelReduceEvent: "end_parallel_reduce",
    types.BeginParallelScanEvent: "begin_parallel_scan",
    types.EndParallelScanEvent: "end_parallel_scan",
    types.BeginFenceEvent: "begin_fence",
    types.EndFenceEvent: "end_fence",
    types.AllocateDataEvent: "allocate_data",
    types.DeallocateDataEvent: "deallocate_data",
    types.BeginDeepCopyEvent: "begin_deep_copy",
    types.EndDeepCopyEvent: "end_deep_copy",
    types.CreateProfileSectionEvent: "create_profile_section",
    types.StartProfileSectionEvent: "start_profile_section",
    types.StopProfileSectionEvent: "stop_profile_section",
    types.DestroyProfileSectionEvent: "destroy_profile_section",
    types.PushRegionEvent: "push_region",
    types.PopRegionEvent: "pop_region",
    types.ProfileEvent: "profile_event",
}
#: The name of each type's callback: a field of `EventSet`, or a method of a listener.
SLOTS: dict[type[types.Event], str] = {
    **_KOKKOS_SLOTS,
    types.BeginCompileEvent: "begin_compile",
    types.EndCompileEvent: "end_compile",
    types.DeviceTimeEvent: "device_time",
    types.DualViewModifyEvent: "dual_view_modify",
    types.DualViewSyncEvent: "dual_view_sync",
    types.DeclareMetadataEvent: "declare_metadata",
}

#: The 19 core types of Kokkos Tools.
EVENT_TYPES: tuple[type[types.Event], ...] = tuple(_KOKKOS_SLOTS)
#: The core types, plus kprof's own types and Kokkos's other ones. Later versions may add more.
ALL_EVENT_TYPES: tuple[type[types.Event], ...] = tuple(SLOTS)

_PAIRS: dict[type[types.Event], type[types.Event]] = {
    types.BeginParallelForEvent: types.EndParallelForEvent,
    types.BeginParallelReduceEvent: types.EndParallelReduceEvent,
    types.BeginParallelScanEvent: types.EndParallelScanEvent,
    types.BeginFenceEvent: types.EndFenceEvent,
    types.AllocateDataEvent: types.DeallocateDataEvent,
    types.BeginDeepCopyEvent: types.EndDeepCopyEvent,
    types.CreateProfileSectionEvent: types.DestroyProfileSectionEvent,
    types.StartProfileSectionEvent: types.StopProfileSectionEvent,
    types.PushRegionEvent: types.PopRegionEvent,
    types.BeginCompileEvent: types.EndCompileEvent,
}


def get_name(event_type: type[types.Event]) -> str:
    """Return the name of an event type, such as "PushRegionEvent", as `str(event)` shows it."""
    if not (isinstance(event_type, type) and issubclass(event_type, types.Event)):
        raise TypeError(f"expected a class from kprof.events, not {event_type!r}")
    return event_type.__name__


def paired_event(event_type: type[types.Event]) -> type[types.Event]:
    """Return the event type that ends what `event_type` begins.

    For example, that is `PopRegionEvent` for `PushRegionEvent`, and `DeallocateDataEvent` for
    `AllocateDataEvent`. Raise TypeError for a type that begins nothing.
    """
    name = get_name(event_type)
    if event_type not in _PAIRS:
        raise TypeError(f"{name} opens nothing; pass an opening type such as PushRegionEvent")
    return _PAIRS[event_type]
