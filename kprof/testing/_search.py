"""Finding the events that meet a sequence of expectations. The first that fits may be wrong."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from kprof import events as ev
from kprof.listeners._matchers import Matcher
from kprof.listeners._pairs import CLOSERS, FAMILY, OPENERS, Pairs

_GONE = -1


class _Tie(NamedTuple):
    """A begin that has met an expectation, and whose end may have to meet a later one."""

    fits: int  # a bit for each expectation that its end would meet
    family: object  # the begin's type
    end: int  # the end's index, or _GONE if it has passed or never comes


class _State(NamedTuple):
    met: int
    ties: tuple[_Tie, ...]
    start: int  # the first event that may meet the next expectation


class Search:
    """Depth first, earliest event first. No state is tried twice, which keeps a failure quick."""

    def __init__(
        self, events: Sequence[ev.Event], matchers: Sequence[Matcher], exact: bool
    ) -> None:
        self._count, self._goal, self._exact = len(events), len(matchers), exact
        # An unfinished begin's made-up end shows which expectations it leaves unmet.
        everything, self._ends = _with_all_ends(events)
        self._families = [FAMILY[type(e)] if type(e) in CLOSERS else None for e in everything]
        self.fits = [0] * len(everything)
        self._hits: list[dict[object, list[int]]] = [{} for _ in matchers]
        for number, matcher in enumerate(matchers):
            for index, fits in enumerate(map(matcher._start(), everything)):
                if fits:
                    self.fits[index] |= 1 << number
                    self._hits[number].setdefault(self._families[index], []).append(index)
        self._tried: dict[tuple[int, tuple[_Tie, ...]], int] = {}  # from which event on

    def run(self) -> list[int]:
        """Return the indexes of the events that meet the most expectations."""
        best: list[int] = []
        path: list[int] = []
        stack = [self._next_states(_State(0, (), 0))]
        while stack and len(best) < self._goal:
            if (state := next(stack[-1], None)) is None:
                stack.pop()
                continue
            path[state.met - 1 :] = [state.start - 1]
            if len(path) > len(best):
                best = path.copy()
            stack.append(self._next_states(state))
        return best

    def _next_states(self, state: _State) -> Iterator[_State]:
        """Yield what follows from each event that can meet the next expectation."""
        met, ties, start = state
        while start < self._count:
            # Go from one tied end to the next: past its end, one begin is as good as another.
            ties = tuple([_Tie(t.fits, t.family, _GONE) if t.end < start else t for t in ties])
            stop = min([tie.end + 1 for tie in ties if tie.end != _GONE], default=self._count)
            tried = self._tried.get((met, ties))
            if tried is not None and tried <= start:
                return
            self._tried[met, ties] = start
            last = start + 1 if self._exact else stop if tried is None else tried
            for index in self._candidates(met, ties, start, last):
                yield _State(met + 1, self._ties_after(met, ties, index), index + 1)
            if self._exact or tried is not None:
                return
            start = stop

    def _candidates(self, met: int, ties: tuple[_Tie, ...], start: int, stop: int) -> Iterator[int]:
        groups: list[Iterator[int]] = []
        for family, hits in self._hits[met].items():
            if own := [tie.end for tie in ties if tie.family is family and tie.fits >> met & 1]:
                hits = own[-1:]
            places = range(bisect_left(hits, start), bisect_left(hits, stop))
            groups.append(map(hits.__getitem__, places))
        return groups[0] if len(groups) == 1 else heapq.merge(*groups)

    def _ties_after(self, met: int, ties: tuple[_Tie, ...], index: int) -> tuple[_Tie, ...]:
        if (end := self._ends.get(index)) is not None:
            ties += (
                _Tie(self.fits[end], self._families[end], end if end < self._count else _GONE),
            )
        return tuple([tie for tie in ties if tie.end != index and tie.fits >> met + 1])


def _with_all_ends(events: Sequence[ev.Event]) -> tuple[list[ev.Event], dict[int, int]]:
    """Return the events, then an end for each unfinished begin; and {begin's index: end's}."""
    pairs: Pairs[int] = Pairs()
    ends: dict[int, int] = {}
    for index, event in enumerate(events):
        if type(event) in OPENERS:
            pairs.open(event, index)
        elif type(event) in CLOSERS and (begin := pairs.close(event)) is not None:
            ends[begin] = index
    everything = list(events)
    for index in reversed(range(len(events))):
        if type(events[index]) in OPENERS and index not in ends:
            kind: Any = ev.paired_event(type(events[index]))
            ends[index] = len(everything)
            everything.append(
                kind(**{f.name: getattr(events[index], f.name) for f in attrs.fields(kind)})
            )
    return everything, ends
