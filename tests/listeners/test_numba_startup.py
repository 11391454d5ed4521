"""numba's start-up is stored as a compilation, but listeners do not get it as one."""

import pytest

import kprof
from kprof import events as ev
from kprof import listeners as kl
from kprof.common.compiled_code import NUMBA_STARTUP
from kprof.core.backend import engine
from kprof.testing import assert_budget
from kprof.tracefile import layout as fmt
from support.helpers import MS

COMPILE_EVENTS = (ev.BeginCompileEvent, ev.EndCompileEvent)


def first_call(clock):
    """In a region of 5 ms: start numba, during which an extension compiles, and then compile."""

    def compilation(name):
        return engine.Span(fmt.COMPILE, name, 0, "", 0)

    with kprof.region("work"):
        with compilation(NUMBA_STARTUP):
            clock.advance(100)
            with compilation(NUMBA_STARTUP):  # the extension's function finds numba still starting
                pass
            with compilation("extension"):
                clock.advance(10)
        with compilation("f"):
            clock.advance(20)
        clock.advance(5)


@pytest.fixture(params=["live", "replay"])
def deliver(request, clock):
    """Return a function that gives a listener the events of `first_call`."""

    def live(listener, *types):
        with kprof.register(listener, *types):
            first_call(clock)

    def replay(listener, *types):
        with kprof.record(auto=False) as recording:
            first_call(clock)
        recording.trace().replay(listener, *types)

    return live if request.param == "live" else replay


def names(events):
    return [getattr(event, "name", "end") for event in events if type(event) in COMPILE_EVENTS]


def test_a_listener_gets_only_the_compilations_of_functions(deliver):
    events, ends, filtered = [], [], []
    deliver(events.append)
    deliver(ends.append, ev.EndCompileEvent)
    deliver(kl.filtered(filtered.append, kl.of_type(ev.BeginCompileEvent)))
    assert names(events) == names(filtered) == ["extension", "end", "f", "end"]
    assert names(ends) == ["end", "end"]


@pytest.mark.parametrize("wrap", [lambda timer: timer, lambda timer: kl.every_nth(timer, 1)])
def test_a_timer_leaves_it_out_of_a_region_and_has_no_row_for_it(wrap, deliver):
    timer = kl.Timer()
    deliver(wrap(timer))
    assert (timer["work"].total_ns, timer["work"].compile_ns) == (5 * MS, 130 * MS)
    assert {timing.name for timing in timer.timings} == {"work", "extension", "f"}


def test_the_global_set_and_a_traces_events_leave_it_out(clock):
    events = []
    kprof.set_callbacks(kprof.EventSet(begin_compile=events.append, end_compile=events.append))
    try:
        with kprof.record(auto=False) as recording:
            first_call(clock)
    finally:
        kprof.set_callbacks(kprof.EventSet())
    assert names(events) == names(recording.trace().events()) == ["extension", "end", "f", "end"]
    assert_budget(recording.trace(), compilations=2)
