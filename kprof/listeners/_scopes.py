"""The matchers that depend on earlier events. Their state is kept by process and track."""

from typing import Any

from kprof import events as ev
from kprof.listeners._matchers import Matcher, MatcherLike, Test, as_matcher
from kprof.listeners._pairs import CLOSERS, OPENERS, Bounded, Launches, Pairs, Track, track_of


def in_region(region: MatcherLike) -> Matcher:
    """Match what happens on a track between a matching push and its pop, but not those two."""
    inner = as_matcher(region)
    return Matcher(f"in_region({inner})", lambda: _Inside(inner, ev.PushRegionEvent))


def in_section(section: MatcherLike) -> Matcher:
    """Match what happens on the track that started a matching section, until it stops."""
    inner = as_matcher(section)
    return Matcher(f"in_section({inner})", lambda: _Inside(inner, ev.StartProfileSectionEvent))


def paired(begin: MatcherLike) -> Matcher:
    """Match the begins that `begin` matches, each with its own end and device time."""
    inner = as_matcher(begin)
    return Matcher(f"paired({inner})", lambda: _Paired(inner))


def end_of(begin: MatcherLike) -> Matcher:
    """Match only the ends of the begins that `begin` matches."""
    inner = as_matcher(begin)

    def start() -> Test:
        test = _Paired(inner)
        return lambda event: test(event) and type(event) in CLOSERS

    return Matcher(f"end_of({inner})", start)


class _Inside:
    def __init__(self, matcher: Matcher, opener: type[ev.Event]) -> None:
        self._test = matcher._start()
        self._opener, self._closer = opener, ev.paired_event(opener)
        self._scopes: Pairs[Track] = Pairs()
        self._open: Bounded[Track, int] = Bounded()
        self._launches: Launches[bool | None] = Launches()
        self._sections: Bounded[tuple[int, int], None] = Bounded()  # matched when created

    def __call__(self, event: Any) -> bool:
        matches, kind, track = self._test(event), type(event), track_of(event)
        if kind is self._closer and (owner := self._scopes.close(event)):
            if self._open.get(owner, 0) > 1:
                self._open[owner] -= 1
            else:
                self._open.pop(owner, None)
        inside = track in self._open
        if kind is self._opener:
            if kind is ev.StartProfileSectionEvent:
                matches = matches or (event.pid, event.section_id) in self._sections
            self._scopes.open(event, track if matches else None)
            if matches:
                self._open.put(track, self._open.get(track, 0) + 1)
        elif kind is ev.DeviceTimeEvent:  # it is read later, anywhere; its launch is what counts
            launched = self._launches.take(event, None)
            return inside if launched is None else launched
        elif kind is ev.CreateProfileSectionEvent and matches:
            self._sections.put((event.pid, event.section_id), None)
        elif kind is ev.DestroyProfileSectionEvent:
            self._sections.pop((event.pid, event.section_id), None)
        else:
            self._launches.note(event, inside)
        return inside


class _Paired:
    def __init__(self, matcher: Matcher) -> None:
        self._test = matcher._start()
        self._pairs: Pairs[bool] = Pairs()
        self._launches: Launches[bool] = Launches()

    def __call__(self, event: Any) -> bool:
        matches, kind = self._test(event), type(event)
        if kind in CLOSERS:
            return self._pairs.close(event) is not None
        if kind in OPENERS:
            self._pairs.open(event, matches or None)
            self._launches.note(event, matches)
        elif kind is ev.DeviceTimeEvent:
            return self._launches.take(event, matches)
        return matches
