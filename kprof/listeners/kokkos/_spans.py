"""Translating begin and end events into spans that a Kokkos tool accepts.

A tool expects each end to match the innermost begin, at most one open kernel, and a limited depth.
This module enforces those rules within each track. `_compilation.py` then moves compilations out of
kernels, and `_stack.py` merges the tracks.
"""

import itertools
from ctypes import byref, c_uint64
from dataclasses import dataclass
from typing import Any

from kprof import events as ev
from kprof.common.compiled_code import compilation_title
from kprof.common.devices import HOST_INDEXES, SPACE_SHIFT
from kprof.core.options import FORCED_FENCE_NAME
from kprof.listeners._pairs import BEGIN_TYPE_OF, Track
from kprof.listeners.kokkos._compilation import CompilationMover
from kprof.listeners.kokkos._library import Library, encode_name, space_handle
from kprof.listeners.kokkos._prediction import CompilationPredictor
from kprof.listeners.kokkos._stack import KERNEL_KINDS, Begin, ToolCalls, ToolStack

MAX_DEPTH = 500  # simple-kernel-timer has an array of 512 regions, and does not check its bounds
#: The kind of Kokkos span that each type of begin event becomes.
SPAN_KINDS: dict[type[ev.Event], str] = {
    ev.BeginParallelForEvent: "parallel_for",
    ev.BeginParallelReduceEvent: "parallel_reduce",
    ev.BeginParallelScanEvent: "parallel_scan",
    ev.BeginFenceEvent: "fence",
    ev.BeginDeepCopyEvent: "deep_copy",
    ev.PushRegionEvent: "region",
    ev.BeginCompileEvent: "region",
}


@dataclass(slots=True)
class _OpenSpan:
    key: tuple[type, int]  # its begin type, and its `event_id` or 0
    serial: int  # its `Begin.serial`, or 0 if it is hidden from the tool
    in_kernel: bool  # whether it is a kernel, or is inside one
    ends_at_fence: bool  # whether the tool gets its end only after the next forced fence


def entry_points(kind: str) -> tuple[str, str]:
    """Return the names of the tool's functions that begin and end a span of this kind."""
    if kind == "region":
        return "push_profile_region", "pop_profile_region"
    return f"begin_{kind}", f"end_{kind}"


class SpanTranslator:
    """Turns each track's begin and end events into steps for a `ToolStack`.

    `forced_fences` says that `--fence` is on, so that a fence follows each GPU launch. If the tool
    asks for fences, it then sees the launch and that fence as one kernel, as it would under Kokkos.
    """

    def __init__(self, library: Library, forced_fences: bool) -> None:
        self._functions = {
            kind: [library.event_functions[name] for name in entry_points(kind)]
            for kind in SPAN_KINDS.values()
        }
        self.waits_for_fences = forced_fences and library.wants_fencing
        self._uses_regions = library.defines(*entry_points("region"))
        self.stack = ToolStack(self._make_calls)
        self.mover = CompilationMover(self.stack)
        self._predictor = CompilationPredictor()
        #: If false, compilations are kept out of kernels but the tool gets no region for them.
        self.shows_compilations = True
        self._serials = itertools.count(1)
        self._open_spans: dict[Track, list[_OpenSpan]] = {}
        # The serial number of a track's GPU launch that has ended, and whose fence comes next.
        self._awaiting_fence: dict[Track, int] = {}
        self.too_deep_count = 0  # spans that were hidden from the tool by `MAX_DEPTH`
        self.unfenced_launch_count = 0  # GPU kernels of which the tool timed only the launch

    def begin(self, event: Any, is_late: bool) -> None:
        """Handle a begin event. `is_late` says that it is not being delivered as it happens."""
        track = (event.pid, event.track_id)
        begin_type = type(event)
        kind = SPAN_KINDS[begin_type]
        key = (begin_type, getattr(event, "event_id", 0))
        open_spans = self._open_spans.setdefault(track, [])
        in_kernel = bool(open_spans) and open_spans[-1].in_kernel
        if launch_serial := self._awaiting_fence.pop(track, 0):
            if kind == "fence" and event.name == FORCED_FENCE_NAME:
                # The fence takes the kernel's serial number, so its end will end the kernel.
                open_spans.append(_OpenSpan(key, launch_serial, in_kernel, False))
                return
            self.mover.end(track, launch_serial)  # no fence came, so end the kernel now
        if len(open_spans) >= MAX_DEPTH:
            self.too_deep_count += 1
            open_spans.append(_OpenSpan(key, 0, in_kernel, False))
            return

        is_kernel = kind in KERNEL_KINDS
        ends_at_fence = False
        args: tuple[Any, ...]
        if kind == "deep_copy":
            args = event.dst, event.src
        elif begin_type is ev.BeginCompileEvent:
            args = (encode_name(compilation_title(event.name)),)
        elif kind == "region" or (is_kernel and in_kernel and self._uses_regions):
            # A kernel inside a kernel becomes a region. Timer tools track only one open kernel,
            # and would attribute the outer kernel's time to the inner one.
            kind = "region"
            args = (encode_name(event.name),)
        else:
            args = encode_name(event.name), event.dev_id
            if is_kernel and not is_late and event.dev_id >> SPACE_SHIFT not in HOST_INDEXES:
                ends_at_fence = self.waits_for_fences
                if not ends_at_fence:
                    self.unfenced_launch_count += 1
        serial = next(self._serials)
        open_spans.append(_OpenSpan(key, serial, in_kernel or is_kernel, ends_at_fence))
        is_awaited = self._predictor.predict() if is_kernel and not is_late else None
        step = Begin(serial, kind, args, is_late, begin_type is ev.BeginCompileEvent)
        self.mover.begin(track, step, is_awaited)

    def end(self, event: ev.Event) -> None:
        """Handle an end event. One whose begin is not open is ignored."""
        track = (event.pid, event.track_id)
        key = (BEGIN_TYPE_OF[type(event)], getattr(event, "event_id", 0))
        if launch_serial := self._awaiting_fence.pop(track, 0):
            self.mover.end(track, launch_serial)  # no fence came, so end the kernel now
        open_spans = self._open_spans.get(track, [])
        depth = len(open_spans) - 1
        while depth >= 0 and open_spans[depth].key != key:
            depth -= 1
        if depth < 0:
            return
        span = open_spans[depth]
        del open_spans[depth:]  # `ToolStack` also ends any spans that are still open inside it
        if not open_spans:
            del self._open_spans[track]
        if span.ends_at_fence:
            self._awaiting_fence[track] = span.serial
        elif span.serial:
            self.mover.end(track, span.serial)

    def _make_calls(self, step: Begin) -> ToolCalls:
        """Return the calls that begin and end a span. ctypes values cannot be kept in a `Begin`."""
        begin, end = self._functions[step.kind]
        if step.is_compilation and not self.shows_compilations:
            return tuple, (), tuple, ()  # calls that do nothing
        if step.kind == "region":
            return begin, step.args, end, ()
        if step.kind == "deep_copy":
            dst, src = step.args
            dst_args = space_handle(dst.space), encode_name(dst.name), dst.ptr
            src_args = space_handle(src.space), encode_name(src.name), src.ptr
            return begin, (*dst_args, *src_args, src.size), end, ()
        tool_id = c_uint64()  # the tool sets this in the begin call
        return begin, (*step.args, byref(tool_id)), end, (tool_id,)
