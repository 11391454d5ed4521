"""Timers. They read only the events' own times, so a replay gives what the live run gave."""

import os
from typing import Any, TextIO, TypeAlias

from kprof import events as ev
from kprof.core import registry
from kprof.core.eventset import Callbacks, Types
from kprof.listeners._base import Matching
from kprof.listeners._matchers import MatcherLike
from kprof.listeners._output import chosen_output, write
from kprof.listeners._pairs import KERNELS, Bounded, Launches, Names, Pairs, track_of
from kprof.listeners._timing import Tally, Timing, table, timing_of

_KINDS: dict[type[ev.Event], str] = {
    ev.BeginParallelForEvent: "for",
    ev.BeginParallelReduceEvent: "reduce",
    ev.BeginParallelScanEvent: "scan",
    ev.BeginFenceEvent: "fence",
    ev.PushRegionEvent: "region",
    ev.BeginDeepCopyEvent: "copy",
    ev.BeginCompileEvent: "compile",
    ev.StartProfileSectionEvent: "section",
}
_ENDS = frozenset(map(ev.paired_event, _KINDS))
_COMMON = (*KERNELS, ev.PushRegionEvent)


class _Compiling:
    """A track's time in compilation."""

    __slots__ = ("depth", "done_ns", "since_ns")

    def __init__(self) -> None:
        self.depth = self.since_ns = self.done_ns = 0

    def by(self, time_ns: int) -> int:
        return self.done_ns + (time_ns - self.since_ns if self.depth else 0)


_Place: TypeAlias = tuple[Tally, int, int]  # a tally, a pid and a track
# An open span's place, its start, and its track's time in compilation by then.
_Open: TypeAlias = tuple[_Place, int, int]


class Timer(Matching):
    """Times the kernels, fences, regions, copies, sections and compilations whose begin matches.

    With `file`, or as a tool, it prints its table when it is finalized.
    """

    _TIMED: Types = (*_KINDS, ev.DeviceTimeEvent)

    def __init__(self, matcher: MatcherLike | None = None, *, file: TextIO | None = None) -> None:
        super().__init__(matcher, self._TIMED)
        self._file = chosen_output(file)
        self._names = Names()
        self._pids: set[int] = set()
        self._forget()

    @property
    def timings(self) -> list[Timing]:
        """One for each name, kind and space, longest first, by the device's time if it is known."""
        rows = [row for row in self._rows() if row.calls or row.device_calls]
        return sorted(rows, key=lambda row: -(row.device_ns or row.total_ns))

    def __getitem__(self, name: str) -> Timing:
        """Return the timing of one name, summed over its kinds and spaces, without compilations."""
        registry.flush()
        with self._lock:
            found = [tally for tally in self._tallies.values() if tally.identity[0] == name]
            if found:
                return timing_of([t for t in found if t.identity[1] != "compile"] or found)
            known = sorted({tally.identity[0] for tally in self._tallies.values()})
        raise KeyError(f"nothing named {name!r} was timed; the first names are {known[:10]}")

    def __contains__(self, name: str) -> bool:
        return any(row.name == name for row in self._rows())

    __iter__ = None  # else Python would iterate by __getitem__(0); use `timings`

    def reset(self) -> None:
        """Start afresh, as after a warm-up. Spans that are open now will not count."""
        registry.flush()
        with self._lock:
            self._forget()

    def finalize(self) -> None:
        if self._file is not None:
            write(self._file, str(self))

    def __str__(self) -> str:
        rows, pids = self.timings, self._pids or {os.getpid()}
        source = f"pid {min(pids)}" if len(pids) == 1 else f"{len(pids)} processes"
        heading = f"{type(self).__name__}, {source}:"
        return "\n".join([heading, *table(rows)]) if rows else f"{heading} nothing was timed"

    def _forget(self) -> None:
        self._tallies: dict[object, Tally] = {}
        self._known: dict[object, Tally] = {}  # the same, by what an event has
        self._open: Pairs[_Open] = Pairs()
        self._launches: Launches[Tally | None] = Launches()
        self._depths: Bounded[_Place, int] = Bounded()
        self._compiling: Bounded[tuple[int, int], _Compiling] = Bounded()

    def _rows(self) -> list[Timing]:
        registry.flush()
        with self._lock:
            return [timing_of([tally]) for tally in list(self._tallies.values())]

    def _needs(self) -> Types:
        begins = {*self._TIMED, ev.BeginCompileEvent} - {ev.DeviceTimeEvent}
        if ev.StartProfileSectionEvent in begins:
            begins.add(ev.CreateProfileSectionEvent)
        return (*begins, *map(ev.paired_event, begins), ev.DeviceTimeEvent)

    def _callbacks(self, types: Types) -> Callbacks:
        """Kernels and regions take a shorter way, if there is nothing to choose them by."""
        callbacks = super()._callbacks(types)
        own = type(self).__call__ is Timer.__call__ and type(self)._see is Timer._see
        if own and not (types or self._test):
            for begin in set(_COMMON).intersection(self._TIMED):
                callbacks[begin] = self._hear_begin
                callbacks[ev.paired_event(begin)] = self._hear_end
        return callbacks

    def _hear_begin(self, event: Any) -> None:
        with self._lock:
            names = (event.name,)
            known = self._known.get((names, type(event), getattr(event, "dev_id", None)))
            self._begin(event, known or self._tally_for(event, names))

    def _hear_end(self, event: ev.Event) -> None:
        with self._lock:
            if (span := self._open.close(event)) is not None:
                self._end(event, span)

    def _see(self, event: Any, matches: bool) -> None:
        kind = type(event)
        names = self._names(event)
        if kind is ev.BeginCompileEvent or kind is ev.EndCompileEvent:
            self._note_compilation(event, 1 if kind is ev.BeginCompileEvent else -1)
        if kind in _KINDS:
            self._begin(event, self._tally_for(event, names) if matches else None)
        elif kind in _ENDS and (span := self._open.close(event)) is not None:
            self._end(event, span)
        elif kind is ev.DeviceTimeEvent:
            tally = self._launches.take(event, None)
            if matches and not event.event_id:  # a copy's, which only its name ties to it
                tally = self._tally(event.name, "copy", "")
            if tally is not None:
                tally.device_ns += event.device_ns
                tally.device_calls += 1

    def _tally_for(self, event: ev.Event, names: tuple[str, ...]) -> Tally | None:
        dev_id = getattr(event, "dev_id", None)
        if (tally := self._known.get(key := (names, type(event), dev_id))) is None:
            space = "" if dev_id is None else ev.space_name(dev_id)
            tally = self._known[key] = self._tally(" -> ".join(names), _KINDS[type(event)], space)
        return tally

    def _tally(self, *key: str) -> Tally:
        return self._tallies.get(key) or self._tallies.setdefault(key, Tally(*key))

    def _begin(self, event: ev.Event, tally: Tally | None) -> None:
        if tally is None:
            return self._open.open(event, None)
        pid, now, compiled_ns = event.pid, event.time_ns, 0
        self._pids.add(pid)
        if tally.on_device:
            self._launches.note(event, tally)
        place = (tally, pid, event.track_id)
        self._depths.put(place, self._depths.get(place, 0) + 1)
        if self._compiling and (compiling := self._compiling.get(place[1:])):
            compiled_ns = compiling.by(now)
        return self._open.open(event, (place, now, compiled_ns))

    def _end(self, event: ev.Event, span: _Open) -> None:
        place, start_ns, compiled_ns = span
        kind, now, compile_ns = type(event), event.time_ns, 0
        compiling = self._compiling and self._compiling.get(place[1:])
        if compiling and kind is not ev.EndCompileEvent:
            compile_ns = max(compiling.by(now) - compiled_ns, 0)
        if enclosing := self._depths.pop(place, 1) - 1:
            self._depths[place] = enclosing
        recursive = enclosing and kind is not ev.StopProfileSectionEvent  # sections do not nest
        place[0].add(now - start_ns - compile_ns, compile_ns, not recursive)

    def _note_compilation(self, event: ev.Event, step: int) -> None:
        key, now = track_of(event), event.time_ns
        track = self._compiling.put(key, self._compiling.pop(key, _Compiling()))
        track.done_ns, track.since_ns = track.by(now), now
        track.depth = max(track.depth + step, 0)


class KernelTimer(Timer):
    """Times the kernels whose begin matches, or all. Launch time and device time stay apart."""

    _TIMED = KERNELS


class RegionTimer(Timer):
    """Times the regions whose push matches, or all."""

    _TIMED = (ev.PushRegionEvent,)
