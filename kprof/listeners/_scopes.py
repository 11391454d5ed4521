"""The matchers that depend on which spans are open. They keep state for each process and track."""

from typing import Any

from kprof import events as ev
from kprof.common.bounded import BoundedDict
from kprof.listeners._matchers import Matcher, MatcherLike, Predicate, as_matcher
from kprof.listeners._pairs import (
    BEGIN_TYPES,
    END_TYPES,
    OpenPairs,
    PendingLaunches,
    SectionKey,
    Track,
    track_of,
)


def in_region(region: MatcherLike) -> Matcher:
    """Match the events inside any region whose push event `region` matches.

    Only events on the region's own track (its thread or task) are inside it. The push and
    the pop themselves are not. A kernel's device time matches if the kernel was launched inside.
    """
    inner = as_matcher(region)
    return Matcher(f"in_region({inner})", lambda: _InScope(inner, ev.PushRegionEvent))


def in_section(section: MatcherLike) -> Matcher:
    """Match the events between the start and the stop of any section that `section` matches.

    `section` may match either the create event or the start event. Only events on the track that
    started the section are inside it. A kernel's device time matches if its launch does.
    """
    inner = as_matcher(section)
    return Matcher(f"in_section({inner})", lambda: _InScope(inner, ev.StartProfileSectionEvent))


def paired(begin: MatcherLike) -> Matcher:
    """Match the begin events that `begin` matches, and also their ends and their device times.

    An end event matches if and only if its begin did. An event that belongs to no pair, such as a
    mark, matches if `begin` matches it.
    """
    inner = as_matcher(begin)
    return Matcher(f"paired({inner})", lambda: _Paired(inner))


def end_of(begin: MatcherLike) -> Matcher:
    """Match only the end events of the begin events that `begin` matches."""
    inner = as_matcher(begin)

    def new_predicate() -> Predicate:
        is_paired = _Paired(inner)
        return lambda event: is_paired(event) and type(event) in END_TYPES

    return Matcher(f"end_of({inner})", new_predicate)


class _InScope:
    """The predicate of `in_region` and `in_section`. A scope is a matching region or section."""

    def __init__(self, matcher: Matcher, begin_type: type[ev.Event]) -> None:
        self._predicate = matcher._new_predicate()
        self._begin_type = begin_type
        self._end_type = ev.paired_event(begin_type)
        # The track on which each open scope began. A section may be stopped from another track.
        self._scope_tracks: OpenPairs[Track] = OpenPairs()
        self._open_counts: BoundedDict[Track, int] = BoundedDict()
        self._launched_inside: PendingLaunches[bool | None] = PendingLaunches()
        # The sections whose create event matched. Only the keys are used.
        self._matched_sections: BoundedDict[SectionKey, None] = BoundedDict()

    def __call__(self, event: Any) -> bool:
        matches = self._predicate(event)
        event_type = type(event)
        track = track_of(event)
        if event_type is self._end_type and (scope_track := self._scope_tracks.close(event)):
            if self._open_counts.get(scope_track, 0) > 1:
                self._open_counts[scope_track] -= 1
            else:
                self._open_counts.pop(scope_track, None)
        inside = track in self._open_counts
        if event_type is self._begin_type:
            if event_type is ev.StartProfileSectionEvent:
                matches = matches or (event.pid, event.section_id) in self._matched_sections
            self._scope_tracks.open(event, track if matches else None)
            if matches:
                self._open_counts.put(track, self._open_counts.get(track, 0) + 1)
        elif event_type is ev.DeviceTimeEvent:
            # A device time arrives later, on any track, so use the result for its launch.
            launched_inside = self._launched_inside.pop(event, None)
            return inside if launched_inside is None else launched_inside
        elif event_type is ev.CreateProfileSectionEvent and matches:
            self._matched_sections.put((event.pid, event.section_id), None)
        elif event_type is ev.DestroyProfileSectionEvent:
            self._matched_sections.pop((event.pid, event.section_id), None)
        else:
            self._launched_inside.add(event, inside)
        return inside


class _Paired:
    """The predicate of `paired`. It repeats a begin's result for its end and its device time."""

    def __init__(self, matcher: Matcher) -> None:
        self._predicate = matcher._new_predicate()
        self._matched_begins: OpenPairs[bool] = OpenPairs()
        self._launches: PendingLaunches[bool] = PendingLaunches()

    def __call__(self, event: Any) -> bool:
        matches = self._predicate(event)
        event_type = type(event)
        if event_type in END_TYPES:
            return self._matched_begins.close(event) is not None
        if event_type in BEGIN_TYPES:
            self._matched_begins.open(event, True if matches else None)
            self._launches.add(event, matches)
        elif event_type is ev.DeviceTimeEvent:
            return self._launches.pop(event, matches)
        return matches
