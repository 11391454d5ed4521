"""The sections and blocks that a tool knows of. It must never hear of one that it does not."""

from ctypes import c_uint32
from typing import Any

from kprof import events as ev
from kprof.listeners.kokkos._library import Library
from kprof.listeners.kokkos._values import space_of, text


class Sections:
    def __init__(self, library: Library) -> None:
        self._calls = library.events
        self._ids: dict[tuple[int, int], c_uint32] = {}
        self._starts: dict[tuple[int, int], int] = {}  # threads may run one section at once

    def create(self, event: ev.CreateProfileSectionEvent) -> None:
        key, its_id = (event.pid, event.section_id), c_uint32()
        self._destroy(key)
        self._calls["create_profile_section"](text(event.name), its_id)
        self._ids[key] = its_id

    def start(self, event: ev.StartProfileSectionEvent) -> None:
        if (key := (event.pid, event.section_id)) in self._ids:
            self._starts[key] = self._starts.get(key, 0) + 1
            if self._starts[key] == 1:
                self._calls["start_profile_section"](self._ids[key])

    def stop(self, event: ev.StopProfileSectionEvent) -> None:
        if self._starts.get(key := (event.pid, event.section_id)):
            self._starts[key] -= 1
            if not self._starts[key]:
                self._calls["stop_profile_section"](self._ids[key])

    def destroy(self, event: ev.DestroyProfileSectionEvent) -> None:
        self._destroy((event.pid, event.section_id))

    def close(self) -> None:
        for key in list(self._ids):
            self._destroy(key)

    def _destroy(self, key: tuple[int, int]) -> None:
        if (its_id := self._ids.pop(key, None)) is not None:
            if self._starts.pop(key, 0):
                self._calls["stop_profile_section"](its_id)
            self._calls["destroy_profile_section"](its_id)


class Blocks:
    def __init__(self, library: Library) -> None:
        self._calls = library.events
        self._live: dict[tuple[int, str, int], tuple[Any, bytes, int, int]] = {}
        self._addresses: set[int] = set()

    def allocate(self, event: ev.DataEvent) -> None:
        self.deallocate(event)  # if its address is in use, that block's end was lost
        block = event.alloc
        address = block.ptr
        while address in self._addresses:  # in a replay, by another process
            address += 1
        self._addresses.add(address)
        told = space_of(block.space), text(block.name), address, block.size
        self._live[event.pid, block.space, block.ptr] = told
        self._calls["allocate_data"](*told)

    def deallocate(self, event: ev.DataEvent) -> None:
        if told := self._live.pop((event.pid, event.alloc.space, event.alloc.ptr), None):
            self._calls["deallocate_data"](*told)
            self._addresses.discard(told[2])
