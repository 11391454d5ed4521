"""Matchers, `filtered` and `every_nth`."""

import asyncio
import collections
import re
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof import listeners as kl
from kprof.common import bounded
from support.helpers import kinds
from support.programs import play, programs

GPU = ev.device_id("Cuda", 0, 2)
X, Y = ev.AllocDescriptor("Host", "x", 16, 80), ev.AllocDescriptor("Cuda", "y", 16, 80)
EVENTS = [
    ev.PushRegionEvent("solve"),  # 0
    ev.AllocateDataEvent(X),
    ev.AllocateDataEvent(Y),
    ev.BeginDeepCopyEvent(Y, X),
    ev.EndDeepCopyEvent(),
    ev.BeginParallelForEvent("axpy", GPU, 7),  # 5
    ev.EndParallelForEvent(7),
    ev.PushRegionEvent("solve"),
    ev.PopRegionEvent(),
    ev.PopRegionEvent(),
    ev.CreateProfileSectionEvent("halo", 1),  # 10
    ev.StartProfileSectionEvent(1),
    ev.BeginParallelReduceEvent("dot", 1, 8),
    ev.EndParallelReduceEvent(8),
    ev.DeviceTimeEvent("axpy", GPU, 7, 0, 5),
    ev.DeallocateDataEvent(Y),  # 15
    ev.StopProfileSectionEvent(1),
    ev.DeallocateDataEvent(X),
    ev.DestroyProfileSectionEvent(1),
]
SOLVE = kl.in_region("solve")
INSIDE = [1, 2, 3, 4, 5, 6, 7, 8, 14]


def matched_indexes(matcher, wrap=None):
    """Return the indexes of the `EVENTS` that a recorder keeps, or that `wrap` forwards."""
    seen = []
    listener = wrap(seen.append, matcher) if wrap else kl.Recorder(matcher=matcher)
    for event in EVENTS:
        listener(event)
    index = {id(event): number for number, event in enumerate(EVENTS)}
    return [index[id(event)] for event in (seen if wrap else listener.events)]


@pytest.mark.parametrize(
    ("matcher", "expected"),
    [
        (ev.BeginEvent, [5, 12]),
        (ev.EndEvent | ev.PopRegionEvent, [6, 8, 9, 13]),
        (kl.of_type(ev.DataEvent, ev.PushRegionEvent, name="x"), [1, 17]),
        (kl.of_type(ev.AllocateDataEvent, size=lambda n: n > 8, space=re.compile("^C")), [2]),
        (kl.of_type(ev.BeginDeepCopyEvent, dst={"space": "Cuda"}), [3]),
        (kl.of_type(ev.BeginDeepCopyEvent, src={"space": "Cuda"}), []),
        (ev.BeginParallelForEvent("axpy"), [5]),
        (ev.AllocateDataEvent(ev.AllocDescriptor(name="y")), [2]),
        ("x", [1, 3, 17]),
        (kl.named("dot", "halo"), [10, 11, 12]),
        (re.compile("xp"), [5, 14]),
        (kl.with_id(7), [5, 6, 14]),
        (kl.on_space("Cuda"), [2, 3, 5, 14, 15]),
        (kl.on_space(SimpleNamespace(dev_id=GPU)), [5, 14]),
        (kl.on_space(ev.device_id("Cuda")), []),
        (lambda event: getattr(event, "device_ns", 0), [14]),
        (SOLVE, INSIDE),
        (kl.in_section("halo"), [12, 13, 15]),
        (kl.in_section(ev.CreateProfileSectionEvent("halo")), [12, 13, 15]),
        (kl.in_section("solve") | kl.in_region("halo"), []),
        (kl.paired("axpy"), [5, 6, 14]),
        (kl.paired("x"), [1, 3, 4, 17]),
        (kl.paired(SOLVE & "solve"), [7, 8]),
        (kl.paired(~SOLVE & "solve"), [0, 9]),
        (kl.end_of(kl.named("y", "dot")), [4, 13, 15]),
        # `&` and `|` must not short-circuit, and a matcher that is used twice has two states.
        (ev.BeginEvent & SOLVE, [5]),
        (ev.PushRegionEvent | SOLVE, [0, *INSIDE]),
        (SOLVE & SOLVE, INSIDE),
        (SOLVE & ~SOLVE, []),
    ],
)
def test_each_matcher_selects_the_expected_events(matcher, expected):
    assert matched_indexes(matcher) == expected


@pytest.mark.parametrize(
    ("matcher", "expected"),
    [
        ("axpy", [5, 6, 14]),
        ("halo", [10, 11, 16, 18]),
        (ev.StartProfileSectionEvent, [10, 11, 16, 18]),
        (SOLVE, [*INSIDE, 15, 17]),
        (~SOLVE & ~kl.named("halo"), [0, 9, 12, 13]),
    ],
)
def test_a_filter_keeps_begins_and_ends_together(matcher, expected):
    assert matched_indexes(matcher, kl.filtered) == expected


def test_a_matcher_can_be_called_while_listeners_use_it():
    matcher = kl.in_region("solve")
    assert [matcher(event) for event in EVENTS[:2]] == [False, True]
    assert matched_indexes(matcher) == INSIDE


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SOLVE and SOLVE, r"with &, \| and ~"),
        (lambda: SOLVE & 3, "3 is not a matcher"),
        (lambda: kl.named(re.compile("a")), "see name_matches"),
        (lambda: kl.of_type(ev.PushRegionEvent, nam="a"), "no field 'nam'; it has name"),
        (lambda: kl.of_type(int), "expected a class from kprof.events"),
        (lambda: kl.on_space(None), "a space, its name or its dev_id"),
        (lambda: kl.on_space("CUDA"), "did you mean 'Cuda'"),
        (lambda: kl.Recorder(SOLVE), "pass it as matcher="),
        (lambda: kl.Logger(file="log.txt"), "an open text file"),
        (lambda: kl.filtered(kl.Recorder, SOLVE), r"Recorder\(\) instead"),
        (lambda: kl.every_nth(print, 0), "1 or more"),
        (lambda: kl.SequenceTimer(), "regions in order"),
    ],
)
def test_a_mistake_is_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_state_is_kept_for_each_thread_and_task():
    async def task(name):
        with kprof.region(name):
            await asyncio.sleep(0)
            kprof.mark(f"in {name}")

    async def main():
        await asyncio.gather(task("other"), task("solve"), task("last"))

    recorder = kl.Recorder(ev.ProfileEvent, matcher=SOLVE | kl.in_section("halo"))
    with kprof.register(recorder):
        asyncio.run(main())
        with kprof.region("solve"), kprof.Section("halo"):
            thread = threading.Thread(target=kprof.mark, args=["thread"])
            thread.start()
            thread.join()
        section = kprof.Section("halo")
        section.start()
        kprof.mark("in halo")
        thread = threading.Thread(target=section.stop)
        thread.start()
        thread.join()
        kprof.mark("stopped")
    assert [event.name for event in recorder.events] == ["in solve", "in halo"]


def test_equal_ids_in_two_processes_are_not_confused():
    pairs = [
        (ev.BeginFenceEvent("a", 0, 1, pid=1), ev.BeginFenceEvent("b", 0, 1, pid=2)),
        (ev.PushRegionEvent("a", pid=1), ev.PushRegionEvent("b", pid=2)),
    ]
    for (first, second), fields in zip(pairs, ([1], []), strict=True):
        matcher, end = kl.paired("a"), ev.paired_event(type(first))
        events = [first, second, end(*fields, pid=1), end(*fields, pid=2)]
        assert list(map(matcher, events)) == [True, False, True, False]


def test_a_matcher_gets_all_events_when_its_listener_is_registered_for_some_types():
    seen, recorder = [], kl.Recorder(matcher=SOLVE)
    with (
        kprof.register(recorder, ev.BeginEvent),
        kprof.register(kl.filtered(seen.append, SOLVE), ev.BeginEvent),
    ):
        kprof.fence("out")
        with kprof.region("solve"):
            kprof.fence("in")
    assert [event.name for event in seen + recorder.events] == ["in", "in"]


@pytest.mark.parametrize(
    ("wrap", "second"), [(lambda x: kl.filtered(x, "k"), "x"), (lambda x: kl.every_nth(x, 2), "k")]
)
def test_a_wrapper_takes_any_listener_and_finalizes_it(wrap, second):
    seen = []

    class Slots:
        end_parallel_for = seen.append

        def finalize(self):
            seen.append("finalized")

    for inner in (Slots(), kprof.EventSet(end_parallel_for=seen.append)):
        with kprof.register(wrap(wrap(inner))):
            for name in ("k", second):
                with kprof.kernel(name):
                    pass
    assert kinds(seen) == ["EndParallelFor", "str", "EndParallelFor"]


def test_every_nth_counts_each_name_separately_and_forwards_other_events():
    seen, regions = [], []
    with (
        kprof.register(kl.every_nth(seen.append, 4)),
        kprof.register(kl.every_nth(regions.append, 5, ev.PushRegionEvent), ev.PopRegionEvent),
    ):
        for _ in range(9):
            with kprof.region("step"), kprof.kernel("a"), kprof.kernel("b"):
                pass
    names = collections.Counter(event.name for event in seen if isinstance(event, ev.NamedEvent))
    assert (names, len(seen), len(regions)) == ({"step": 9, "a": 3, "b": 3}, 30, 2)


matchers = st.recursive(
    st.sampled_from(["a", "b", "section 0", ev.EndEvent, ev.BeginEvent]).map(
        lambda m: kl.where(bool) & m
    ),
    lambda inner: st.one_of(
        inner.map(lambda m: ~m),
        inner.map(kl.in_region),
        inner.map(kl.in_section),
        st.tuples(inner, inner).map(lambda two: two[0] & two[1]),
        st.tuples(inner, inner).map(lambda two: two[0] | two[1]),
    ),
    max_leaves=4,
)


@settings(max_examples=settings().max_examples // 2)
@given(programs, matchers, st.integers(1, 3))
def test_every_end_has_its_begin_with_any_filter(program, matcher, n):
    _, received = play([("region", "b", "with", program)])
    seen = []
    listener = kl.every_nth(kl.filtered(seen.append, matcher), n, ev.Event)
    stack, end_of = [], {}
    for event in received:
        listener(event)
        if isinstance(event, ev.BeginEvent | ev.PushRegionEvent | ev.BeginCompileEvent):
            stack.append(event)
        elif isinstance(event, ev.EndEvent | ev.PopRegionEvent | ev.EndCompileEvent):
            end_of[id(stack.pop())] = id(event)
    passed = set(map(id, seen))
    assert all((begin in passed) == (end in passed) for begin, end in end_of.items())
    created, running = set(), set()
    for event in seen:
        match event:
            case ev.CreateProfileSectionEvent(section_id=number):
                created.add(number)
            case ev.StartProfileSectionEvent(section_id=number):
                assert number in created - running
                running.add(number)
            case ev.StopProfileSectionEvent(section_id=number):
                running.remove(number)
            case ev.DestroyProfileSectionEvent(section_id=number):
                assert number in created - running


@pytest.mark.parametrize("abandoned", [False, True])
def test_memory_is_bounded_even_if_spans_never_end_and_device_times_never_arrive(
    monkeypatch, abandoned
):
    monkeypatch.setattr(bounded, "MAX_ENTRIES", 20 if abandoned else 10**6)
    everything = kl.paired(SOLVE | kl.in_section("halo") | ev.Event)
    listeners = [kl.every_nth(kl.filtered(kl.Timer(), everything), 1), kl.SequenceTimer("solve")]

    def run(numbers):
        for n in numbers:
            events = [
                ev.PushRegionEvent("solve", track_id=n),
                ev.CreateProfileSectionEvent("halo", n, track_id=n),
                ev.StartProfileSectionEvent(n, track_id=n),
                ev.BeginParallelForEvent("k", GPU, n, track_id=n),
                ev.EndParallelForEvent(n, track_id=n),
                ev.StopProfileSectionEvent(n, track_id=n),
                ev.DestroyProfileSectionEvent(n, track_id=n),
                ev.PopRegionEvent(track_id=n),
                ev.DeviceTimeEvent("k", GPU, n, track_id=n),
            ]
            for event in events[:4] if abandoned else events:
                for listener in listeners:
                    listener(event)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = run(range(1000, 1100)), run(range(1100, 1500))
    finally:
        tracemalloc.stop()
    assert late - early < 400 * 50
