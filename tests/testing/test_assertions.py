"""`capture`, `assert_sequence`, `budget` and `assert_budget`."""

import itertools

import numba
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof import listeners as kl
from kprof.core import detailed_events
from kprof.testing import assert_budget, assert_sequence, budget, capture
from support.helpers import c_engine_only

Push, Pop, Mark = ev.PushRegionEvent, ev.PopRegionEvent, ev.ProfileEvent
X, Y = ev.AllocDescriptor("Host", "x", 16, 80), ev.AllocDescriptor("Host", "y", 96, 8)


def events(text):
    """Parse a list of events. "a( m )" is a push of the region a, the mark m, and a pop."""

    def parse(word):
        if word == ")":
            return Pop()
        return Push(word[:-1]) if word.endswith("(") else Mark(word)

    return [parse(word) for word in text.split()]


def failure_text(check, *args, **options):
    """Call `check`, which must raise AssertionError, and return the error's message."""
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def launch(*names):
    for name in names:
        with kprof.kernel(name):
            pass


def test_an_event_with_default_fields_matches_and_the_matches_are_returned(kprof_events):
    with kprof.region("solve"):
        launch("a", "b")
    expected = ["solve", ev.BeginParallelForEvent("b"), ev.EndParallelForEvent, Pop()]
    _, begin, end, _ = assert_sequence(kprof_events, *expected)
    assert (begin.name, end.event_id) == ("b", begin.event_id)
    assert assert_sequence(kprof_events.events, expected)[1] is begin


@pytest.mark.parametrize(
    ("recorded", "expected", "holds"),
    [
        ("a( b( ) m )", "a( ) m", False),  # b's pop is not a's
        ("a( b( ) m )", "a( m )", True),
        ("a( b( ) m )", "a( b( m )", False),
        ("a( ) a( m )", "a( m )", True),  # the first a is the wrong one
        ("a( ) b( m )", "a( m )", False),
        ("a( ) b( )", "a( b( ) )", False),
        ("a( b( )", "a( )", False),  # unfinished
        ("a( b( ) m )", ") m", True),
        ("m", "m m", False),
    ],
)
def test_an_expected_end_must_belong_to_the_expected_begin(recorded, expected, holds):
    if holds:
        assert assert_sequence(events(recorded), *events(expected)) == events(expected)
    else:
        assert "was not met" in failure_text(assert_sequence, events(recorded), *events(expected))


def test_allocations_need_not_nest_and_another_deallocation_does_not_hide_a_leak():
    new, free = ev.AllocateDataEvent, ev.DeallocateDataEvent
    recorded = [new(X), new(Y), free(X), free(Y)]
    assert assert_sequence(recorded, "x", "y", kl.end_of("x"), free) == recorded
    assert assert_sequence(recorded, "y", free(X)) == recorded[1:3]
    assert "ends another begin" in failure_text(assert_sequence, recorded[:3], "y", free)


def begin_of_each_pop(sequence):
    """Return {index of a pop: index of its push}."""
    stack, pairs = [], {}
    for index, event in enumerate(sequence):
        if type(event) is Push:
            stack.append(index)
        elif type(event) is Pop and stack:
            pairs[index] = stack.pop()
    return pairs


words = st.sampled_from(["a(", "b(", ")", ")", "m"])


@given(st.lists(words, max_size=11), st.data())
def test_the_search_agrees_with_brute_force(text, data):
    recorded = events(" ".join(text))
    expected = [event for event in recorded if data.draw(st.booleans())] or [Mark("m")]
    real, wanted = begin_of_each_pop(recorded), begin_of_each_pop(expected)
    possible = any(
        [recorded[i] for i in picks] == expected
        and all(real.get(picks[end]) == picks[begin] for end, begin in wanted.items())
        for picks in itertools.combinations(range(len(recorded)), len(expected))
    )
    try:
        matched = assert_sequence(recorded, *expected)
    except AssertionError:
        matched = None
    assert matched == (expected if possible else None)


def test_a_failure_shows_the_events_and_the_first_unmet_expectation():
    assert failure_text(
        assert_sequence, events("n a( m )"), "a", Mark("m"), "n", "z"
    ).splitlines() == [
        "expectation 3 of 4 was not met: named('n')",
        "Recorded events (4):",
        '  0  ProfileEvent: {name = "n"}   <- fits expectation 3, but comes too early',
        '  1  PushRegionEvent: {name = "a"}   <- expectation 1',
        '  2    ProfileEvent: {name = "m"}   <- expectation 2',
        "  3  PopRegionEvent: {}",
    ]
    assert failure_text(assert_sequence, [], "a").endswith("No event was recorded.")
    long = failure_text(
        assert_sequence, events("a( ) " * 2000 + "m " + "a( ) " * 99), "a", Pop, "m", "z"
    )
    assert len(long.splitlines()) < 70
    assert '4000  ProfileEvent: {name = "m"}   <- expectation 3' in long


def test_exact_allows_nothing_else():
    assert len(assert_sequence(events("a( m )"), "a", "m", Pop, exact=True)) == 3
    assert assert_sequence([], exact=True) == []
    for expected in (["a", Pop], ["a"]):
        text = failure_text(assert_sequence, events("a( m )"), *expected, exact=True)
        assert '"m"}   <- not expected here' in text


def work():
    token = detailed_events.emit_allocation(X)
    with kprof.region("solve"), detailed_events.copying("x -> y", Y, X, 1, "", 0):
        launch("a", "b")
    launch("c")
    kprof.fence()
    detailed_events.emit_deallocation(X, token)


USED = {"launches": 3, "copies": 1, "allocations": 1, "fences": 1}
USED |= {"copied_bytes": 80, "allocated_bytes": 80}


@pytest.mark.parametrize("name", USED)
def test_a_budget_holds_at_its_limit_and_fails_one_below(name):
    with budget(auto=False, **USED):
        work()
    text = failure_text(budget(auto=False, **{**USED, name: USED[name] - 1})(work))
    assert text.startswith(f"over the budget: {name} = {USED[name]} (at most {USED[name] - 1})\n")
    assert text.count("<- over the budget") == 1


def test_a_budget_reads_a_trace_and_takes_a_matcher():
    with kprof.record(auto=False) as recording:
        work()
    solve = kl.in_region("solve")
    assert_budget(recording.trace(), matcher=solve, launches=2, allocations=0)
    assert "launches = 2" in failure_text(
        assert_budget, recording.trace(), matcher=solve, launches=1
    )


def test_calls_into_numba_count_and_its_hooks_are_removed():
    plain = numba.njit(lambda x: x + 1)
    before = vars(type(plain)).copy()
    text = failure_text(budget(launches=1, compilations=0)(lambda: plain(plain(1))))
    assert "compilations = 1 (at most 0), launches = 2 (at most 1)" in text
    with budget(launches=0, auto=False):
        plain(1)
    assert vars(type(plain)) == before


def test_the_blocks_own_exception_is_not_replaced():
    with pytest.raises(KeyError), budget(launches=0, auto=False):
        launch("a")
        raise KeyError


def test_a_check_fails_if_events_were_lost():
    with capture(matcher=lambda event: event.nme, auto=False) as recorder:
        launch("a")
    assert "matcher failed" in failure_text(assert_budget, recorder, launches=0)
    with kprof.register(kl.filtered(kl.Recorder(), lambda event: event.nme)) as wrapper:
        launch("a")
    assert "matcher failed" in failure_text(assert_budget, wrapper.listener, launches=0)
    with kprof.record(auto=False, max_size="48KiB") as recording:
        launch(*"a" * 10_000)
    assert "cannot be checked" in failure_text(assert_budget, recording.trace(), copies=0)
    kprof.pause()
    with pytest.raises(RuntimeError, match="pause"), budget(launches=0, auto=False):
        pass


@c_engine_only
def test_a_check_fails_if_the_queue_from_compiled_code_overflowed():
    @numba.njit
    def flood():
        for _ in range(300_000):
            kprof.mark("m")

    inner = kl.Recorder(ev.BeginEvent)
    with capture(ev.BeginEvent, auto=False) as recorder, kprof.register(kl.every_nth(inner, 1)):
        flood()
    for checked in (recorder, inner):
        assert "queue was full" in failure_text(assert_budget, checked, launches=0)


async def coroutine(): ...


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: budget(), "needs a limit"),
        (lambda: budget(copy=0), "did you mean 'copies'"),
        (lambda: budget(copies=-1), "0 or more"),
        (lambda: budget(copies="1"), "whole number"),
        (lambda: budget(copies=0)(coroutine), "only a plain function"),
        (lambda: assert_budget(kl.Recorder(ev.BeginEvent), copies=0), "cannot count copies"),
        (lambda: assert_sequence([]), "needs an expectation"),
        (lambda: assert_sequence(Push("a"), Pop), "expected a Recorder"),
        (lambda: assert_budget("run.kprof", copies=0), "kprof.load"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
