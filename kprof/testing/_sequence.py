"""Asserting that events occur in an order, with each end tied to its begin."""

from kprof import events as ev
from kprof.listeners import MatcherLike
from kprof.listeners._matchers import as_matcher
from kprof.testing._capture import Source, events_of
from kprof.testing._failure import explain
from kprof.testing._search import Search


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
    search = Search(recorded, matchers, exact)
    path = search.run()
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
