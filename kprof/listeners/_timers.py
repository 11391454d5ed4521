"""Listeners that time spans.

They use the events' timestamps and never read a clock, so a replay gives the same results as the
live run.
"""

import os
from typing import Any, TextIO, TypeAlias

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.common.compiled_code import NUMBA_STARTUP
from kprof.core import registry
from kprof.core.eventset import Callbacks, EventTypes
from kprof.listeners._base import Matching
from kprof.listeners._matchers import MatcherLike
from kprof.listeners._output import resolve_output, write_lines
from kprof.listeners._pairs import (
    KERNEL_BEGIN_TYPES,
    EventNames,
    OpenPairs,
    PendingLaunches,
    Track,
    track_of,
)
from kprof.listeners._timing import Accumulator, Timing, format_table, to_timing

#: The `Timing.kind` of each type of begin event that can be timed.
_SPAN_KINDS: dict[type[ev.Event], str] = {
    ev.BeginParallelForEvent: "for",
    ev.BeginParallelReduceEvent: "reduce",
    ev.BeginParallelScanEvent: "scan",
    ev.BeginFenceEvent: "fence",
    ev.PushRegionEvent: "region",
    ev.BeginDeepCopyEvent: "copy",
    ev.BeginCompileEvent: "compile",
    ev.StartProfileSectionEvent: "section",
}
_SPAN_END_TYPES = frozenset(map(ev.paired_event, _SPAN_KINDS))
_FAST_PATH_TYPES = (*KERNEL_BEGIN_TYPES, ev.PushRegionEvent)


class _CompileClock:
    """Measures how long one track has spent compiling. Nested compilations count once."""

    __slots__ = ("depth", "total_ns", "updated_ns")

    def __init__(self) -> None:
        self.depth = 0  # the number of open compilations
        self.updated_ns = 0  # when `depth` last changed
        self.total_ns = 0  # the compile time up to `updated_ns`

    def total_at(self, time_ns: int) -> int:
        """Return the nanoseconds spent compiling up to the timestamp `time_ns`."""
        return self.total_ns + (time_ns - self.updated_ns if self.depth else 0)


# These are plain tuples, because one of each is built for every span.
#: (accumulator, pid, track_id). Spans that nest with the same key are recursive calls.
_RecursionKey: TypeAlias = tuple[Accumulator, int, int]
#: (recursion key, start timestamp, the track's total compile time at the start)
OpenSpan: TypeAlias = tuple[_RecursionKey, int, int]


class Timer(Matching):
    """A listener that times kernels, fences, regions, copies, sections and compilations.

    With `matcher`, it times only the spans whose begin event matches. Read the results from
    `timings` or as `timer[name]`, or print the timer for a table. If `file` is given, or if it runs
    under `--tool`, it prints the table when it is finalized.
    """

    _TIMED_TYPES: EventTypes = (*_SPAN_KINDS, ev.DeviceTimeEvent)
    _kprof_takes_startup = True  # numba's, which is subtracted as a compilation is

    def __init__(self, matcher: MatcherLike | None = None, *, file: TextIO | None = None) -> None:
        super().__init__(matcher, self._TIMED_TYPES)
        self._file = resolve_output(file)
        self._names_of = EventNames()
        self._pids: set[int] = set()
        self._reset_state()

    @property
    def timings(self) -> list[Timing]:
        """A `Timing` for each name, kind and space, longest first.

        They are sorted by device time where that is known, and otherwise by total time.
        """
        timings = [timing for timing in self._all_timings() if timing.calls or timing.device_calls]
        return sorted(timings, key=lambda timing: -(timing.device_ns or timing.total_ns))

    def __getitem__(self, name: str) -> Timing:
        """Return the `Timing` of one name, summed over its kinds and spaces, or raise KeyError.

        Compilations of that name are left out, unless nothing else has the name.
        """
        registry.flush()
        with self._lock:
            named = [sums for sums in self._accumulators.values() if sums.name == name]
            if named:
                runs = [sums for sums in named if sums.kind != "compile"]
                return to_timing(runs or named)
            known = sorted({sums.name for sums in self._accumulators.values()})
        raise KeyError(f"nothing named {name!r} was timed; the first names are {known[:10]}")

    def __contains__(self, name: str) -> bool:
        """Return whether `timer[name]` exists."""
        return any(timing.name == name for timing in self._all_timings())

    __iter__ = None  # or Python would iterate by calling `__getitem__(0)`; iterate over `timings`

    def reset(self) -> None:
        """Discard the results so far, as after a warm-up. Spans that are open now are not timed."""
        registry.flush()
        with self._lock:
            self._reset_state()

    def finalize(self) -> None:
        """Print the table, if there is a file to print to. Unregistering calls this."""
        if self._file is not None:
            write_lines(self._file, str(self))

    def __str__(self) -> str:
        timings = self.timings
        pids = self._pids or {os.getpid()}
        processes = f"pid {min(pids)}" if len(pids) == 1 else f"{len(pids)} processes"
        heading = f"{type(self).__name__}, {processes}:"
        if not timings:
            return f"{heading} nothing was timed"
        return "\n".join([heading, *format_table(timings)])

    def _reset_state(self) -> None:
        self._accumulators: dict[object, Accumulator] = {}  # by (name, kind, space)
        # The same accumulators, by a key that is cheaper to build: (names, event type, dev_id).
        self._accumulator_cache: dict[object, Accumulator] = {}
        self._open_spans: OpenPairs[OpenSpan] = OpenPairs()
        self._launches: PendingLaunches[Accumulator | None] = PendingLaunches()
        self._recursion_depths: BoundedDict[_RecursionKey, int] = BoundedDict()
        self._compile_clocks: BoundedDict[Track, _CompileClock] = BoundedDict()

    def _all_timings(self) -> list[Timing]:
        """Return a `Timing` for each accumulator, including those with no finished span."""
        registry.flush()
        with self._lock:
            return [to_timing([sums]) for sums in list(self._accumulators.values())]

    def _required_types(self) -> EventTypes:
        # Compilations are subtracted from other spans, and only a create event names a section.
        begin_types = {*self._TIMED_TYPES, ev.BeginCompileEvent} - {ev.DeviceTimeEvent}
        if ev.StartProfileSectionEvent in begin_types:
            begin_types.add(ev.CreateProfileSectionEvent)
        return (*begin_types, *map(ev.paired_event, begin_types), ev.DeviceTimeEvent)

    def _callbacks(self, types: EventTypes) -> Callbacks:
        """Use a fast path for kernels and regions, if there is no filter and no override."""
        callbacks = super()._callbacks(types)
        cls = type(self)
        is_overridden = cls.__call__ is not Timer.__call__ or cls._handle is not Timer._handle
        if not (is_overridden or types or self._predicate):
            for begin_type in set(_FAST_PATH_TYPES).intersection(self._TIMED_TYPES):
                callbacks[begin_type] = self._fast_begin
                callbacks[ev.paired_event(begin_type)] = self._fast_end
        return callbacks

    def _fast_begin(self, event: Any) -> None:
        with self._lock:
            names = (event.name,)
            sums = self._accumulator_cache.get((names, type(event), getattr(event, "dev_id", None)))
            if sums is None:
                sums = self._accumulator_for(event, names)
            self._begin_span(event, sums)

    def _fast_end(self, event: ev.Event) -> None:
        with self._lock:
            if (span := self._open_spans.close(event)) is not None:
                self._end_span(event, span)

    def _handle(self, event: Any, matches: bool) -> None:
        event_type = type(event)
        names = self._names_of(event)
        if event_type is ev.BeginCompileEvent or event_type is ev.EndCompileEvent:
            self._update_compile_clock(event, 1 if event_type is ev.BeginCompileEvent else -1)
            matches = matches and names != (NUMBA_STARTUP,)
        if event_type in _SPAN_KINDS:
            self._begin_span(event, self._accumulator_for(event, names) if matches else None)
        elif event_type in _SPAN_END_TYPES and (span := self._open_spans.close(event)) is not None:
            self._end_span(event, span)
        elif event_type is ev.DeviceTimeEvent:
            sums = self._launches.pop(event, None)
            if matches and not event.event_id:  # a copy has no id, so it is found by its name
                sums = self._accumulator(event.name, "copy", "")
            if sums is not None:
                sums.device_ns += event.device_ns
                sums.device_calls += 1

    def _accumulator_for(self, event: ev.Event, names: tuple[str, ...]) -> Accumulator | None:
        """Return the accumulator for a begin event's span. A subclass returns None to skip it."""
        dev_id = getattr(event, "dev_id", None)
        key = (names, type(event), dev_id)
        sums = self._accumulator_cache.get(key)
        if sums is None:
            space = "" if dev_id is None else ev.space_name(dev_id)
            sums = self._accumulator(" -> ".join(names), _SPAN_KINDS[type(event)], space)
            self._accumulator_cache[key] = sums
        return sums

    def _accumulator(self, name: str, kind: str, space: str) -> Accumulator:
        sums = self._accumulators.get((name, kind, space))
        if sums is None:
            sums = self._accumulators.setdefault(
                (name, kind, space), Accumulator(name, kind, space)
            )
        return sums

    def _begin_span(self, event: ev.Event, sums: Accumulator | None) -> None:
        """Open the span of a begin event. If `sums` is None, the span is not timed."""
        if sums is None:
            self._open_spans.open(event, None)
            return
        pid = event.pid
        start_ns = event.time_ns
        self._pids.add(pid)
        if sums.on_device:
            self._launches.add(event, sums)
        key = (sums, pid, event.track_id)
        self._recursion_depths.put(key, self._recursion_depths.get(key, 0) + 1)
        compile_ns_at_start = 0
        if self._compile_clocks and (clock := self._compile_clocks.get((pid, event.track_id))):
            compile_ns_at_start = clock.total_at(start_ns)
        self._open_spans.open(event, (key, start_ns, compile_ns_at_start))

    def _end_span(self, event: ev.Event, span: OpenSpan) -> None:
        """Add a finished span to its accumulator, less the time that its track spent compiling."""
        key, start_ns, compile_ns_at_start = span
        sums, pid, track_id = key
        event_type = type(event)
        end_ns = event.time_ns
        compile_ns = 0
        if self._compile_clocks and event_type is not ev.EndCompileEvent:
            clock = self._compile_clocks.get((pid, track_id))
            if clock is not None:
                compile_ns = max(clock.total_at(end_ns) - compile_ns_at_start, 0)
        still_open = self._recursion_depths.pop(key, 1) - 1
        if still_open:
            self._recursion_depths[key] = still_open
        # Sections of one name may overlap without nesting, so they are never recursive.
        is_outermost = not still_open or event_type is ev.StopProfileSectionEvent
        sums.add(end_ns - start_ns - compile_ns, compile_ns, is_outermost)

    def _update_compile_clock(self, event: ev.Event, depth_change: int) -> None:
        track = track_of(event)
        # Removing and adding it again makes it the newest entry, which is the last to be evicted.
        clock = self._compile_clocks.put(track, self._compile_clocks.pop(track, _CompileClock()))
        clock.total_ns = clock.total_at(event.time_ns)
        clock.updated_ns = event.time_ns
        clock.depth = max(clock.depth + depth_change, 0)


class KernelTimer(Timer):
    """A `Timer` for kernels only: all of them, or those whose begin event `matcher` matches.

    For a GPU kernel, the host's launch time and the device's run time are reported separately.
    """

    _TIMED_TYPES = KERNEL_BEGIN_TYPES


class RegionTimer(Timer):
    """A `Timer` for regions only: all of them, or those whose push event `matcher` matches."""

    _TIMED_TYPES = (ev.PushRegionEvent,)
