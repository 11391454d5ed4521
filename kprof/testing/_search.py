"""The search behind `assert_sequence`: choosing one event for each expectation, in order.

Taking the first event that matches each expectation is not enough. An expected end must be the end
of the begin that was chosen earlier, so a choice of begin may turn out to be wrong. For example,
to find `push "a", mark, pop`, the search must skip a region "a" that has no mark inside it. So it
backtracks.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from kprof import events as ev
from kprof.listeners._matchers import Matcher
from kprof.listeners._pairs import BEGIN_TYPE_OF, BEGIN_TYPES, END_TYPES, OpenPairs

_UNREACHABLE = -1


class _PendingEnd(NamedTuple):
    """The end of a begin that has been chosen. A later expectation may have to use this end."""

    match_mask: int  # bit n is set if the end matches expectation n
    begin_type: object
    event_index: int  # or `_UNREACHABLE` if the search is past it, or the span never ended


class _State(NamedTuple):
    """A point in the search."""

    met_count: int  # the number of expectations met, which is also the index of the next
    pending_ends: tuple[_PendingEnd, ...]
    start: int  # the index of the first event that may be chosen for the next expectation


class SequenceSearch:
    """A depth-first search that tries the earliest events first.

    It never visits a state twice, so it fails quickly even on a long list of events. With `exact`,
    it may not skip any event.
    """

    def __init__(
        self, events: Sequence[ev.Event], matchers: Sequence[Matcher], exact: bool
    ) -> None:
        self._event_count = len(events)
        self._expectation_count = len(matchers)
        self._exact = exact
        # A synthetic end is never chosen. It shows which expectations refer to the end of an
        # unfinished span, so that they are not met by the end of some other span.
        extended, self._end_indexes = _add_missing_ends(events)
        # For an end event, the type of its begin. For any other event, None.
        self._begin_types = [
            BEGIN_TYPE_OF[type(event)] if type(event) in END_TYPES else None for event in extended
        ]
        # For each event, a mask in which bit n is set if it matches expectation n.
        self._match_masks = [0] * len(extended)
        # For each expectation, the indexes of the events that match it, by their `_begin_types`.
        self._matches: list[dict[object, list[int]]] = [{} for _ in matchers]
        for expectation, matcher in enumerate(matchers):
            for index, matches in enumerate(map(matcher._new_predicate(), extended)):
                if matches:
                    self._match_masks[index] |= 1 << expectation
                    group = self._matches[expectation].setdefault(self._begin_types[index], [])
                    group.append(index)
        # {(met_count, pending_ends): the lowest `start` from which that has been searched}
        self._searched_from: dict[tuple[int, tuple[_PendingEnd, ...]], int] = {}

    def matching_indexes(self, expectation: int) -> list[int]:
        """Return the indexes of all events that match an expectation, in any position."""
        masks = self._match_masks[: self._event_count]
        return [index for index, mask in enumerate(masks) if _has_bit(mask, expectation)]

    def run(self) -> list[int]:
        """Return the index of an event for each expectation, or for as many as can be met."""
        best: list[int] = []
        chosen: list[int] = []
        stack = [self._next_states(_State(0, (), 0))]
        while stack and len(best) < self._expectation_count:
            state = next(stack[-1], None)
            if state is None:
                stack.pop()
                continue
            del chosen[state.met_count - 1 :]
            chosen.append(state.start - 1)
            if len(chosen) > len(best):
                best = chosen.copy()
            stack.append(self._next_states(state))
        return best

    def _next_states(self, state: _State) -> Iterator[_State]:
        """Yield the state that follows from each event that can meet the next expectation."""
        expectation, pending_ends, start = state
        # Search one interval at a time, each up to the next pending end. Once the search is past
        # an end, its index no longer matters. Dropping it makes states equal that differ only in
        # which earlier begin they chose, so that only the first of them is searched further.
        while start < self._event_count:
            pending_ends = tuple([_expire_before(start, end) for end in pending_ends])
            interval_stop = min(
                [end.event_index + 1 for end in pending_ends if end.event_index != _UNREACHABLE],
                default=self._event_count,
            )
            searched_from = self._searched_from.get((expectation, pending_ends))
            if searched_from is not None and searched_from <= start:
                return
            self._searched_from[expectation, pending_ends] = start
            if self._exact:
                stop = start + 1
            elif searched_from is not None:
                stop = searched_from
            else:
                stop = interval_stop
            for index in self._candidates(expectation, pending_ends, start, stop):
                still_pending = self._pending_after(expectation, pending_ends, index)
                yield _State(expectation + 1, still_pending, index + 1)
            if self._exact or searched_from is not None:
                return
            start = interval_stop

    def _candidates(
        self, expectation: int, pending_ends: tuple[_PendingEnd, ...], start: int, stop: int
    ) -> Iterator[int]:
        """Return the indexes in `range(start, stop)` that can meet an expectation, in order."""
        groups: list[Iterator[int]] = []
        for begin_type, indexes in self._matches[expectation].items():
            # If pending ends of this type match, then the latest is the only one allowed.
            required = [
                end.event_index
                for end in pending_ends
                if end.begin_type is begin_type and _has_bit(end.match_mask, expectation)
            ]
            if required:
                indexes = required[-1:]
            positions = range(bisect_left(indexes, start), bisect_left(indexes, stop))
            groups.append(map(indexes.__getitem__, positions))  # lazily, and with no copy
        return groups[0] if len(groups) == 1 else heapq.merge(*groups)

    def _pending_after(
        self, expectation: int, pending_ends: tuple[_PendingEnd, ...], index: int
    ) -> tuple[_PendingEnd, ...]:
        """Return the ends that are pending once the event at `index` has met `expectation`."""
        if (end_index := self._end_indexes.get(index)) is not None:
            new_end = _PendingEnd(
                self._match_masks[end_index],
                self._begin_types[end_index],
                end_index if end_index < self._event_count else _UNREACHABLE,
            )
            pending_ends += (new_end,)
        # Drop the end that was just chosen, and those that match no later expectation.
        later = expectation + 1
        return tuple(
            [end for end in pending_ends if end.event_index != index and end.match_mask >> later]
        )


def _has_bit(mask: int, bit: int) -> bool:
    return (mask >> bit) & 1 == 1


def _expire_before(start: int, end: _PendingEnd) -> _PendingEnd:
    if end.event_index < start:
        return _PendingEnd(end.match_mask, end.begin_type, _UNREACHABLE)
    return end


def _add_missing_ends(events: Sequence[ev.Event]) -> tuple[list[ev.Event], dict[int, int]]:
    """Return the events followed by a synthetic end for each unfinished begin.

    The second result maps the index of each begin to the index of its end in that list.
    """
    open_pairs: OpenPairs[int] = OpenPairs()
    end_indexes: dict[int, int] = {}
    for index, event in enumerate(events):
        if type(event) in BEGIN_TYPES:
            open_pairs.open(event, index)
        elif type(event) in END_TYPES and (begin_index := open_pairs.close(event)) is not None:
            end_indexes[begin_index] = index
    extended = list(events)
    for index in reversed(range(len(events))):  # the innermost first
        begin = events[index]
        if type(begin) in BEGIN_TYPES and index not in end_indexes:
            end_type: Any = ev.paired_event(type(begin))
            fields = {field.name: getattr(begin, field.name) for field in attrs.fields(end_type)}
            end_indexes[index] = len(extended)
            extended.append(end_type(**fields))
    return extended, end_indexes
