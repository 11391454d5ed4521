"""`assert_sequence`, which checks that events occurred in a given order."""

from kprof import events as ev
from kprof.listeners import MatcherLike
from kprof.listeners._matchers import as_matcher
from kprof.testing._capture import EventSource, events_of
from kprof.testing._failure import failure_message
from kprof.testing._search import SequenceSearch


def assert_sequence(
    events: EventSource, *expected: MatcherLike, exact: bool = False
) -> list[ev.Event]:
    """Assert that the expected events occurred in this order, and return the events that matched.

    `events` is a `Recorder`, a trace from `kprof.load`, or a list of events.

    Each expectation is a matcher, or anything that can be used as one, such as a name, an event
    type, or an event whose default fields match anything. They may also be given as one list.
    Other events may occur before, between and after them, unless `exact` is true.

    An expected end is paired with the latest expected begin that it could belong to, and must be
    the end of that very span. So `"a", PopRegionEvent` is not met by the pop of a region inside a.

    On failure, the AssertionError names the first unmet expectation, and lists the events.
    """
    __tracebackhide__ = True
    if len(expected) == 1 and isinstance(expected[0], list | tuple):
        expected = tuple(expected[0])
    if not (expected or exact):
        raise TypeError("assert_sequence needs an expectation; to expect no event, pass exact=True")
    matchers = [as_matcher(expectation) for expectation in expected]
    recorded = events_of(events)
    search = SequenceSearch(recorded, matchers, exact)
    chosen = search.run()
    met_count = len(chosen)
    if met_count == len(matchers) and not (exact and met_count < len(recorded)):
        return [recorded[index] for index in chosen]

    next_index = chosen[-1] + 1 if chosen else 0
    comments = {index: f"expectation {number}" for number, index in enumerate(chosen, 1)}
    if exact and next_index < len(recorded):
        comments[next_index] = "not expected here"
    if met_count == len(matchers):
        headline = f"expected exactly {met_count:,} events, but there are {len(recorded):,}"
    else:
        number = met_count + 1
        headline = f"expectation {number} of {len(matchers)} was not met: {matchers[met_count]}"
        # Point out the nearest event that matches the unmet expectation, and why it was rejected.
        indexes = search.matching_indexes(met_count)
        later = [index for index in indexes if index >= next_index]
        earlier = [index for index in indexes if index < next_index and index not in comments]
        if later and not exact:
            comments[later[0]] = "fits, but ends another begin"
        elif earlier:
            comments[earlier[-1]] = f"fits expectation {number}, but comes too early"
    raise AssertionError(failure_message(headline, recorded, comments, next_index))
