"""Asserting that events occur in an order, with each end tied to its begin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from kprof import events as ev
from kprof.listeners import MatcherLike
from kprof.listeners._matchers import Matcher, as_matcher
from kprof.listeners._pairs import CLOSERS, FAMILY, OPENERS, Pairs
from kprof.testing._capture import Source, events_of
from kprof.testing._failure import explain

_GONE = -1


class _Tie(NamedTuple):
    """A begin that has met an expectation, and whose end has met none yet."""

    fits: int  # a bit for each later expectation that its end would meet
    family: object  # the begin's type
    end: int  # the end's index, or _GONE if it has passed or never comes


_State = tuple[int, tuple[_Tie, ...]]  # how many expectations are met, and the ties
_Path = tuple[int, ...]  # the events that met them


def assert_sequence(events: Source, *expected: MatcherLike, exact: bool = False) -> list[ev.Event]:
    """Assert that the expected events occur in this order, and return those that did.

    An expectation is any matcher, or an event whose default fields match anything. An expected
    end must be that of the latest begin, expected before it, whose end it can be. Other events may
    come in between, unless `exact`.
    """
    __tracebackhide__ = True
    if len(expected) == 1 and isinstance(expected[0], list | tuple):
        expected = tuple(expected[0])
    if not (expected or exact):
        raise TypeError("assert_sequence needs an expectation; to expect no event, pass exact=True")
    matchers, recorded = [as_matcher(one) for one in expected], events_of(events)
    search = _Search(recorded, matchers)
    path = search.run(exact, branching=False)
    if len(path) < len(matchers) and not exact:
        path = search.run(exact, branching=True)
    if len(path) == len(matchers) and not (exact and len(path) < len(recorded)):
        return [recorded[index] for index in path]

    met, after = len(path), path[-1] + 1 if path else 0
    notes = {index: f"expectation {number}" for number, index in enumerate(path, 1)}
    if exact and after < len(recorded):
        notes[after] = "not expected here"
    if met == len(matchers):
        headline = f"expected exactly {met:,} events, but there are {len(recorded):,}"
    else:
        headline = f"expectation {met + 1} of {len(matchers)} was not met: {matchers[met]}"
        hits = [i for i in range(len(recorded)) if search.fits[i] >> met & 1]
        if late := [index for index in hits if index >= after and not exact]:
            notes[late[0]] = "fits, but ends another begin"
        elif early := [index for index in hits if index < after and index not in notes]:
            notes[early[-1]] = f"fits expectation {met + 1}, but comes too early"
    raise AssertionError(explain(headline, recorded, notes, after))


class _Search:
    """Follows every way of meeting the expectations at once: the first that fits may be wrong."""

    def __init__(self, events: Sequence[ev.Event], matchers: Sequence[Matcher]) -> None:
        self._count, self._goal = len(events), len(matchers)
        everything, self._ends = _with_all_ends(events)
        tests = [matcher._start() for matcher in matchers]
        # An unfinished begin's made-up end shows which expectations it leaves unmet.
        self.fits = [
            sum(test(event) << bit for bit, test in enumerate(tests)) for event in everything
        ]
        self._families = [FAMILY[type(e)] if type(e) in CLOSERS else None for e in everything]

    def run(self, exact: bool, branching: bool) -> _Path:
        """Return the events that meet the most expectations. Without `branching`, never go back."""
        states: dict[_State, _Path] = {(0, ()): ()}
        best: _Path = ()
        for index in range(self._count):
            if len(best) == self._goal or not states:
                break
            if not (self.fits[index] or exact):
                continue
            following: dict[_State, _Path] = {}
            for state, path in states.items():
                advanced = self._advance(state, index)
                if advanced is not None:
                    following.setdefault(advanced, (*path, index))
                    best = max(best, (*path, index), key=len)
                if not exact and (branching or advanced is None):
                    ties = (t._replace(end=_GONE) if t.end == index else t for t in state[1])
                    following[state[0], tuple(ties)] = path
            states = following
        return best

    def _advance(self, state: _State, index: int) -> _State | None:
        met, ties = state
        if not self.fits[index] >> met & 1:
            return None
        if (family := self._families[index]) is not None:
            own = [tie for tie in ties if tie.fits >> met & 1 and tie.family is family]
            if own and own[-1].end != index:
                return None
            ties = tuple(tie for tie in ties if tie.end != index)
        elif (end := self._ends.get(index)) is not None:
            ties += (
                _Tie(self.fits[end], self._families[end], end if end < self._count else _GONE),
            )
        return met + 1, tuple(tie for tie in ties if tie.fits >> met + 1)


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
