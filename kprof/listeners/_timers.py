"""Timers. They read only the events' own times, so a replay gives what the live run gave."""

import os
from typing import Any, TextIO, TypeAlias

from kprof import events as ev
from kprof.core import registry
from kprof.core.eventset import Types
from kprof.listeners._base import Matching
from kprof.listeners._matchers import MatcherLike
from kprof.listeners._output import chosen_output, write
from kprof.listeners._pairs import CLOSERS, KERNELS, Bounded, Launches, Names, Pairs, track_of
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


class _Track:
    """Kept while something is open on it."""

    __slots__ = ("compiled_ns", "compiling", "open", "since_ns")

    def __init__(self) -> None:
        self.open: dict[Tally, int] = {}
        self.compiling = self.since_ns = self.compiled_ns = 0

    def compiled_by(self, time_ns: int) -> int:
        return self.compiled_ns + (time_ns - self.since_ns if self.compiling else 0)


# An open span's tally, start, track's key, track, and the track's time in compilation at its start.
_Open: TypeAlias = tuple[Tally, int, tuple[int, int], _Track, int]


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
        self._tracks: Bounded[tuple[int, int], _Track] = Bounded()

    def _rows(self) -> list[Timing]:
        registry.flush()
        with self._lock:
            return [timing_of([tally]) for tally in list(self._tallies.values())]

    def _needs(self) -> Types:
        begins = {*self._TIMED, ev.BeginCompileEvent} - {ev.DeviceTimeEvent}
        if ev.StartProfileSectionEvent in begins:
            begins.add(ev.CreateProfileSectionEvent)
        return (*begins, *map(ev.paired_event, begins), ev.DeviceTimeEvent)

    def _see(self, event: Any, matches: bool) -> None:
        kind = type(event)
        names = self._names(event)
        if kind is ev.BeginCompileEvent or kind is ev.EndCompileEvent:
            self._note_compilation(event, 1 if kind is ev.BeginCompileEvent else -1)
        if kind in _KINDS:
            self._begin(event, self._tally_for(event, names) if matches else None)
        elif kind in CLOSERS and (span := self._open.close(event)) is not None:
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
        self._pids.add(event.pid)
        self._launches.note(event, tally)
        key, now = track_of(event), event.time_ns
        track = self._tracks.get(key) or self._tracks.put(key, _Track())
        track.open[tally] = track.open.get(tally, 0) + 1
        return self._open.open(event, (tally, now, key, track, track.compiled_by(now)))

    def _end(self, event: ev.Event, span: _Open) -> None:
        tally, start_ns, key, track, compiled_ns = span
        kind, now = type(event), event.time_ns
        compile_ns = 0 if kind is ev.EndCompileEvent else track.compiled_by(now) - compiled_ns
        if enclosing := track.open.pop(tally) - 1:
            track.open[tally] = enclosing
        if not (track.open or track.compiling):
            self._tracks.pop(key, None)
        recursive = enclosing and kind is not ev.StopProfileSectionEvent  # sections do not nest
        tally.add(now - start_ns - compile_ns, compile_ns, not recursive)

    def _note_compilation(self, event: ev.Event, step: int) -> None:
        key = track_of(event)
        track = self._tracks.get(key) or self._tracks.put(key, _Track())
        track.compiled_ns, track.since_ns = track.compiled_by(event.time_ns), event.time_ns
        track.compiling = max(track.compiling + step, 0)
        if not (track.open or track.compiling):
            del self._tracks[key]


class KernelTimer(Timer):
    """Times the kernels whose begin matches, or all. Launch time and device time stay apart."""

    _TIMED = KERNELS


class RegionTimer(Timer):
    """Times the regions whose push matches, or all."""

    _TIMED = (ev.PushRegionEvent,)
