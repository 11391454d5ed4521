"""Reporting sections and allocations to a Kokkos tool.

A tool may abort on a call about a section or an address that it does not know, and on an address
that is allocated twice. So these classes track what the tool has been told, and keep it consistent.
"""

from ctypes import c_uint32

from kprof import events as ev
from kprof.listeners._pairs import SectionKey
from kprof.listeners.kokkos._library import Library, SpaceHandle, encode_name, space_handle


class Sections:
    """Forwards section events, replacing kprof's section ids by the ids that the tool assigns."""

    def __init__(self, library: Library) -> None:
        self._functions = library.event_functions
        self._tool_ids: dict[SectionKey, c_uint32] = {}
        # Several threads may run a section at once. The tool gets the first start and last stop.
        self._running_counts: dict[SectionKey, int] = {}

    def create(self, event: ev.CreateProfileSectionEvent) -> None:
        key = (event.pid, event.section_id)
        self._destroy(key)
        tool_id = c_uint32()
        self._functions["create_profile_section"](encode_name(event.name), tool_id)
        self._tool_ids[key] = tool_id

    def start(self, event: ev.StartProfileSectionEvent) -> None:
        key = (event.pid, event.section_id)
        if key in self._tool_ids:
            self._running_counts[key] = self._running_counts.get(key, 0) + 1
            if self._running_counts[key] == 1:
                self._functions["start_profile_section"](self._tool_ids[key])

    def stop(self, event: ev.StopProfileSectionEvent) -> None:
        key = (event.pid, event.section_id)
        if self._running_counts.get(key):
            self._running_counts[key] -= 1
            if not self._running_counts[key]:
                self._functions["stop_profile_section"](self._tool_ids[key])

    def destroy(self, event: ev.DestroyProfileSectionEvent) -> None:
        self._destroy((event.pid, event.section_id))

    def close(self) -> None:
        """Stop and destroy all remaining sections."""
        for key in list(self._tool_ids):
            self._destroy(key)

    def _destroy(self, key: SectionKey) -> None:
        if (tool_id := self._tool_ids.pop(key, None)) is not None:
            if self._running_counts.pop(key, 0):
                self._functions["stop_profile_section"](tool_id)
            self._functions["destroy_profile_section"](tool_id)


class Allocations:
    """Forwards allocations and deallocations, so that each live allocation has its own address."""

    def __init__(self, library: Library) -> None:
        self._functions = library.event_functions
        # {(pid, space, ptr): the arguments that the tool got for this live allocation}
        self._live: dict[tuple[int, str, int], tuple[SpaceHandle, bytes, int, int]] = {}
        self._reported_addresses: set[int] = set()

    def allocate(self, event: ev.DataEvent) -> None:
        self.deallocate(event)  # if this address is still live, its deallocation event was lost
        alloc = event.alloc
        address = alloc.ptr
        while address in self._reported_addresses:  # in a replay, two processes may share one
            address += 1
        self._reported_addresses.add(address)
        args = space_handle(alloc.space), encode_name(alloc.name), address, alloc.size
        self._live[event.pid, alloc.space, alloc.ptr] = args
        self._functions["allocate_data"](*args)

    def deallocate(self, event: ev.DataEvent) -> None:
        if args := self._live.pop((event.pid, event.alloc.space, event.alloc.ptr), None):
            self._functions["deallocate_data"](*args)
            _, _, address, _ = args
            self._reported_addresses.discard(address)
