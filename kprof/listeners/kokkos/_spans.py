"""Turning begins and ends into what a Kokkos tool can bear: nested, named and not too deep."""

import itertools
from ctypes import byref, c_uint64
from dataclasses import dataclass
from typing import Any

from kprof import events as ev
from kprof.common.devices import HOST_INDEXES, SPACE_SHIFT
from kprof.listeners._pairs import FAMILY, Track
from kprof.listeners.kokkos._library import Library
from kprof.listeners.kokkos._stack import Begin, Stack
from kprof.listeners.kokkos._values import space_of, text

DEEPEST = 500  # simple-kernel-timer has room for 512 regions, and does not check
_KERNELS = ("parallel_for", "parallel_reduce", "parallel_scan")
KINDS: dict[type[ev.Event], str] = {
    ev.BeginParallelForEvent: "parallel_for",
    ev.BeginParallelReduceEvent: "parallel_reduce",
    ev.BeginParallelScanEvent: "parallel_scan",
    ev.BeginFenceEvent: "fence",
    ev.BeginDeepCopyEvent: "deep_copy",
    ev.PushRegionEvent: "region",
    ev.BeginCompileEvent: "region",
}
_FORCED_FENCE = "kprof --fence"


@dataclass(slots=True)
class _Open:
    key: tuple[type, int]
    serial: int  # 0 if the tool is not told
    in_kernel: bool
    waits: bool  # its end is put off until the device has done it


def entry_points(kind: str) -> tuple[str, str]:
    if kind == "region":
        return "push_profile_region", "pop_profile_region"
    return f"begin_{kind}", f"end_{kind}"


class Spans:
    """`fenced` says that `--fence` is on, so a fence follows each launch on a GPU."""

    def __init__(self, library: Library, fenced: bool) -> None:
        self._calls = {
            kind: [library.events[name] for name in entry_points(kind)] for kind in KINDS.values()
        }
        self.fenced = fenced and library.wants_fencing
        self._has_regions = library.defines(*entry_points("region"))
        self.stack = Stack(self._bind)
        self._serials = itertools.count(1)
        self._open: dict[Track, list[_Open]] = {}
        self._unfenced: dict[Track, int] = {}  # a launch that has ended, and awaits its fence
        self.too_deep = self.launches = 0

    def begin(self, event: Any, late: bool) -> None:
        track, family = (event.pid, event.track_id), type(event)
        kind, key = KINDS[family], (family, getattr(event, "event_id", 0))
        opened = self._open.setdefault(track, [])
        in_kernel = bool(opened) and opened[-1].in_kernel
        if launch := self._unfenced.pop(track, 0):
            if kind == "fence" and event.name == _FORCED_FENCE:
                opened.append(_Open(key, launch, in_kernel, False))
                return
            self.stack.add(track, launch)
        if len(opened) >= DEEPEST:
            self.too_deep += 1
            opened.append(_Open(key, 0, in_kernel, False))
            return

        is_kernel, waits = kind in _KERNELS, False
        args: tuple[Any, ...]
        if kind == "deep_copy":
            args = event.dst, event.src
        elif family is ev.BeginCompileEvent:
            args = (text(f"compiling {event.name}"),)
        elif kind == "region" or (is_kernel and in_kernel and self._has_regions):
            # A timer has room for one open kernel, and would give the outer's time to the inner.
            kind, args = "region", (text(event.name),)
        else:
            args = text(event.name), event.dev_id
            if is_kernel and not late and event.dev_id >> SPACE_SHIFT not in HOST_INDEXES:
                waits = self.fenced
                self.launches += not waits
        serial = next(self._serials)
        opened.append(_Open(key, serial, in_kernel or is_kernel, waits))
        self.stack.add(track, Begin(serial, kind, args, late))

    def end(self, event: ev.Event) -> None:
        track, key = (
            (event.pid, event.track_id),
            (FAMILY[type(event)], getattr(event, "event_id", 0)),
        )
        if launch := self._unfenced.pop(track, 0):
            self.stack.add(track, launch)
        opened = self._open.get(track, [])
        depth = len(opened) - 1
        while depth >= 0 and opened[depth].key != key:
            depth -= 1
        if depth < 0:
            return
        span = opened[depth]
        del opened[depth:]  # the stack, too, ends whatever is still open inside
        if not opened:
            del self._open[track]
        if span.waits:
            self._unfenced[track] = span.serial
        elif span.serial:
            self.stack.add(track, span.serial)

    def _bind(self, step: Begin, its_id: c_uint64) -> tuple[Any, Any, Any, Any]:
        begin, end = self._calls[step.kind]
        if step.kind == "region":
            return begin, step.args, end, ()
        if step.kind == "deep_copy":
            sides = [(space_of(side.space), text(side.name), side.ptr) for side in step.args]
            return begin, (*sides[0], *sides[1], step.args[1].size), end, ()
        return begin, (*step.args, byref(its_id)), end, (its_id,)
