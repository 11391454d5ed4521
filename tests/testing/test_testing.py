"""`kprof.testing` and the pytest plugin."""

import itertools
import os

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
    """Read "a( m )" as a region round a mark."""
    return [Pop() if w == ")" else Push(w[0]) if w[1:] else Mark(w) for w in text.split()]


def failure(check, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def launch(*names):
    for name in names:
        with kprof.kernel(name):
            pass


def test_a_partial_event_matches_and_the_matches_are_returned(kprof_events):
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
def test_an_end_is_tied_to_its_begin(recorded, expected, holds):
    if holds:
        assert assert_sequence(events(recorded), *events(expected)) == events(expected)
    else:
        assert "was not met" in failure(assert_sequence, events(recorded), *events(expected))


def test_blocks_need_not_nest_and_a_leak_is_not_covered_by_another_free():
    new, free = ev.AllocateDataEvent, ev.DeallocateDataEvent
    recorded = [new(X), new(Y), free(X), free(Y)]
    assert assert_sequence(recorded, "x", "y", kl.end_of("x"), free) == recorded
    assert assert_sequence(recorded, "y", free(X)) == recorded[1:3]
    assert "ends another begin" in failure(assert_sequence, recorded[:3], "y", free)


def ties(sequence):
    stack, pairs = [], {}
    for index, event in enumerate(sequence):
        if type(event) is Push:
            stack.append(index)
        elif type(event) is Pop and stack:
            pairs[index] = stack.pop()
    return pairs


words = st.sampled_from(["a(", "b(", ")", ")", "m"])


@given(st.lists(words, max_size=11), st.data())
def test_the_search_agrees_with_trying_everything(text, data):
    recorded = events(" ".join(text))
    expected = [event for event in recorded if data.draw(st.booleans())] or [Mark("m")]
    real, wanted = ties(recorded), ties(expected)
    possible = any(
        [recorded[i] for i in picks] == expected
        and all(real.get(picks[end]) == picks[begin] for end, begin in wanted.items())
        for picks in itertools.combinations(range(len(recorded)), len(expected))
    )
    try:
        found = assert_sequence(recorded, *expected)
    except AssertionError:
        found = None
    assert found == (expected if possible else None)


def test_a_failure_shows_the_events_and_the_first_unmet_expectation():
    assert failure(assert_sequence, events("n a( m )"), "a", Mark("m"), "n", "z").splitlines() == [
        "expectation 3 of 4 was not met: named('n')",
        "Recorded events (4):",
        '  0  ProfileEvent: {name = "n"}   <- fits expectation 3, but comes too early',
        '  1  PushRegionEvent: {name = "a"}   <- expectation 1',
        '  2    ProfileEvent: {name = "m"}   <- expectation 2',
        "  3  PopRegionEvent: {}",
    ]
    assert failure(assert_sequence, [], "a").endswith("No event was recorded.")
    long = failure(
        assert_sequence, events("a( ) " * 2000 + "m " + "a( ) " * 99), "a", Pop, "m", "z"
    )
    assert len(long.splitlines()) < 70
    assert '4000  ProfileEvent: {name = "m"}   <- expectation 3' in long


def test_exact_allows_nothing_else():
    assert len(assert_sequence(events("a( m )"), "a", "m", Pop, exact=True)) == 3
    assert assert_sequence([], exact=True) == []
    for expected in (["a", Pop], ["a"]):
        text = failure(assert_sequence, events("a( m )"), *expected, exact=True)
        assert '"m"}   <- not expected here' in text


def work():
    token = detailed_events.allocated(X)
    with kprof.region("solve"), detailed_events.copying("x -> y", Y, X, 1, "", 0):
        launch("a", "b")
    launch("c"), kprof.fence()
    detailed_events.deallocated(X, token)


USED = {"launches": 3, "copies": 1, "allocations": 1, "fences": 1}
USED |= {"copied_bytes": 80, "allocated_bytes": 80}


@pytest.mark.parametrize("name", USED)
def test_a_budget_holds_at_its_limit_and_fails_one_below(name):
    with budget(auto=False, **USED):
        work()
    text = failure(budget(auto=False, **{**USED, name: USED[name] - 1})(work))
    assert text.startswith(f"over the budget: {name} = {USED[name]} (at most {USED[name] - 1})\n")
    assert text.count("<- over the budget") == 1


def test_a_budget_reads_a_trace_and_takes_a_matcher():
    with kprof.record(auto=False) as recording:
        work()
    solve = kl.in_region("solve")
    assert_budget(recording.trace(), matcher=solve, launches=2, allocations=0)
    assert "launches = 2" in failure(assert_budget, recording.trace(), matcher=solve, launches=1)


def test_calls_into_numba_count_and_its_hooks_are_removed():
    plain = numba.njit(lambda x: x + 1)
    before = vars(type(plain)).copy()
    text = failure(budget(launches=1, compilations=0)(lambda: plain(plain(1))))
    assert "compilations = 1 (at most 0), launches = 2 (at most 1)" in text
    with budget(launches=0, auto=False):
        plain(1)
    assert vars(type(plain)) == before


def test_the_blocks_own_exception_is_not_replaced():
    with pytest.raises(KeyError), budget(launches=0, auto=False):
        launch("a")
        raise KeyError


def test_no_check_passes_for_want_of_events():
    with capture(matcher=lambda event: event.nme, auto=False) as recorder:
        launch("a")
    assert "matcher failed" in failure(assert_budget, recorder, launches=0)
    with kprof.register(kl.filtered(kl.Recorder(), lambda event: event.nme)) as wrapper:
        launch("a")
    assert "matcher failed" in failure(assert_budget, wrapper.listener, launches=0)
    with kprof.record(auto=False, max_size="64KiB") as recording:
        launch(*"a" * 10_000)
    assert "cannot be checked" in failure(assert_budget, recording.trace(), copies=0)
    kprof.pause()
    with pytest.raises(RuntimeError, match="pause"), budget(launches=0, auto=False):
        pass


@c_engine_only
def test_nor_when_the_queue_from_compiled_code_overflows():
    @numba.njit
    def flood():
        for _ in range(300_000):
            kprof.mark("m")

    inner = kl.Recorder(ev.BeginEvent)
    with capture(ev.BeginEvent, auto=False) as recorder, kprof.register(kl.every_nth(inner, 1)):
        flood()
    for one in (recorder, inner):
        assert "queue was full" in failure(assert_budget, one, launches=0)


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


def test_the_plugin_loads_kprof_only_for_its_fixture(script, python):
    tests = """
        import os, sys
        def test_without():
            assert "kprof" not in sys.modules and not os.path.exists("out")
        def test_with(kprof_events):
            import kprof, kprof.testing
            kprof.mark("seen")
            kprof.testing.assert_sequence(kprof_events, "unseen")
        def test_fresh(kprof_events):
            assert kprof_events.events == []
    """
    arguments = ["-W", "error", "-p", "no:hypothesispytest", script(tests, "test_user.py")]
    done = python("-m", "pytest", *arguments, env={"KPROF_OUTPUT": os.path.abspath("out")})
    assert "1 failed, 2 passed in" in done.stdout
    assert 'ProfileEvent: {name = "seen"}' in done.stdout
    assert "_sequence.py" not in done.stdout


def test_pytest_does_not_warn_when_an_installed_kprof_is_imported_first(script, cli):
    # pytest goes by a wheel's list of files, which an editable install lacks.
    os.makedirs("site/like_kprof-1.dist-info")
    script("Name: like_kprof\nVersion: 1", "site/like_kprof-1.dist-info/METADATA")
    script("[pytest11]\nkprof = _kprof_pytest", "site/like_kprof-1.dist-info/entry_points.txt")
    script("kprof/__init__.py,,", "site/like_kprof-1.dist-info/RECORD")
    os.symlink(os.path.dirname(kprof.__file__), "site/kprof")
    test = script("def test_nothing(): ...", "test_user.py")
    done = cli(
        "run", "-m", "pytest", "-W", "error", test, env={"PYTHONPATH": os.path.abspath("site")}
    )
    assert "1 passed in" in done.stdout
