"""Event sets and listeners: registering them, delivering to them, and handling their errors."""

import functools
import os
import signal
import sys
import threading
import tracemalloc

import attrs
import pytest

import kprof
from kprof import events as ev
from kprof.core.backend import engine
from support.helpers import c_engine_only, kinds, recorded


@pytest.mark.parametrize("event_type", ev.ALL_EVENT_TYPES)
def test_each_type_has_its_own_getter_and_setter(event_type):
    def callback(event):
        pass

    before = kprof.get_callback_from_eventset(event_type, kprof.get_callbacks())
    assert before is None
    kprof.get_callback_setter(event_type)(callback)
    now = kprof.get_callbacks()
    assert kprof.get_callback_from_eventset(event_type, now) is callback
    assert [t for t in ev.ALL_EVENT_TYPES if kprof.get_callback_from_eventset(t, now)] == [
        event_type
    ]
    kprof.get_callback_setter(event_type)(before)
    assert kprof.get_callbacks() == kprof.EventSet()


def test_the_slots_are_spelled_as_in_kokkos():
    assert " ".join(attrs.fields_dict(kprof.EventSet)) == (
        "begin_parallel_for end_parallel_for begin_parallel_reduce end_parallel_reduce "
        "begin_parallel_scan end_parallel_scan begin_fence end_fence allocate_data deallocate_data "
        "begin_deep_copy end_deep_copy create_profile_section start_profile_section "
        "stop_profile_section destroy_profile_section push_region pop_region profile_event "
        "begin_compile end_compile device_time dual_view_modify dual_view_sync declare_metadata"
    )


def test_getting_and_setting_copy_the_set():
    marks = []
    given = kprof.EventSet(profile_event=marks.append)
    kprof.set_callbacks(given)
    given.profile_event = None
    kprof.get_callbacks().profile_event = None
    kprof.mark("kept")
    assert marks == [ev.ProfileEvent("kept")]


def test_the_global_set_runs_first_then_listeners_in_order():
    order = []
    with kprof.register(lambda e: order.append(1)), kprof.register(lambda e: order.append(2)):
        kprof.set_callbacks(kprof.EventSet(profile_event=lambda e: order.append(0)))
        kprof.mark("x")
    assert order == [0, 1, 2]


def test_a_slot_set_inside_a_span_gets_its_end():
    seen = []
    kprof.get_callback_setter(ev.PushRegionEvent)(seen.append)
    with kprof.region("r"):
        kprof.get_callback_setter(ev.PopRegionEvent)(seen.append)
    assert kinds(seen) == ["PushRegion", "PopRegion"]


def test_the_three_forms_of_listener():
    class Methods(list):
        def end_fence(self, event):
            self.append(event)

    from_set, from_callable = [], []
    with (
        kprof.register(kprof.EventSet(push_region=from_set.append)),
        kprof.register(Methods()) as methods,
        kprof.register(from_callable.append, ev.BeginEvent, ev.ProfileEvent),
        kprof.region("r"),
    ):
        kprof.fence()
        kprof.mark("m")
    assert kinds(from_set) == ["PushRegion"]
    assert kinds(methods) == ["EndFence"]
    assert kinds(from_callable) == ["BeginFence", "Profile"]


def test_events_have_their_time_process_and_track(received, clock):
    kprof.mark("here")
    thread = threading.Thread(target=kprof.mark, args=["there"])
    thread.start()
    thread.join()
    assert [(event.time_ns, event.pid) for event in received] == [(clock.ns, os.getpid())] * 2
    assert received[0].track_id != received[1].track_id


class Misspelt:
    def push_region(self, event): ...
    def end_paralel_for(self, event): ...


class Prefixed:
    def on_region_push(self, event): ...


class TakesNothing:
    def pop_region(self): ...


async def awaits(event): ...


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([42], "not callable, and has no slot"),
        ([Misspelt()], "end_paralel_for is not a slot; did you mean 'end_parallel_for'"),
        ([Prefixed()], "'on_region_push'; did you mean '(push|pop)_region'"),
        ([Misspelt], r"register Misspelt\(\) instead"),
        ([TakesNothing()], "pop_region must take one argument"),
        ([lambda: None], "must take one argument"),
        ([awaits], "would never run"),
        ([kprof.EventSet()], "would get no event"),
        ([kprof.EventSet(push_region=print), ev.EndEvent], "would get no event"),
        ([print, "push_region"], r"expected a class from kprof\.events"),
    ],
)
def test_a_wrong_listener_is_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        kprof.register(*arguments)


def test_a_wrong_event_set_is_refused():
    with pytest.raises(TypeError, match="did you mean 'begin_parallel_for'"):
        kprof.EventSet(begin_parallelfor=print)
    with pytest.raises(TypeError, match="did you mean 'pop_region'"):
        kprof.EventSet().pop_regoin = print
    with pytest.raises(TypeError, match="push_region must be a function"):
        kprof.EventSet(push_region=3)
    with pytest.raises(TypeError, match="BeginEvent has no slot"):
        kprof.get_callback_setter(ev.BeginEvent)
    with pytest.raises(TypeError, match=r"kprof\.register"):
        kprof.set_callbacks(print)


def test_unregistering_inside_a_callback_takes_effect_at_once():
    seen = []

    def first(event):
        first_handle.unregister()
        second_handle.unregister()
        seen.append("first")

    first_handle = kprof.register(first)
    second_handle = kprof.register(lambda event: seen.append("second"))
    kprof.mark("a")
    kprof.mark("b")
    assert seen == ["first"]


def test_a_listener_registered_inside_a_callback_gets_no_end_without_its_begin():
    late, handles = [], []
    with (
        kprof.register(lambda e: handles.append(kprof.register(late.append)), ev.PushRegionEvent),
        kprof.region("outer"),
    ):
        kprof.mark("inside")
    handles[0].unregister()
    assert late == [ev.ProfileEvent("inside")]


def test_registering_from_many_threads_loses_no_event(received):
    missed = []

    def register_repeatedly(name):
        for _ in range(100):
            received = []
            with kprof.register(received.append):
                kprof.mark(name)
            if received.count(ev.ProfileEvent(name)) != 1:
                missed.append(name)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=register_repeatedly, args=[str(i)]) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    assert (missed, len(received)) == ([], 600)


@pytest.mark.parametrize("error", [ValueError, SystemExit, StopIteration])
def test_a_listeners_exception_is_reported_once_and_does_not_reach_the_program(error, capsys):
    def broken(event):
        raise error("my fault")

    after = []
    with kprof.register(broken), kprof.register(after.append):
        assert [kprof.kernel(abs)(-n) for n in (1, 2)] == [1, 2]
    assert len(after) == 4
    report = capsys.readouterr().err
    assert report.count("kprof: the listener") == 1
    assert f"{error.__name__}: my fault" in report


@pytest.mark.parametrize("when", [ev.PushRegionEvent, ev.PopRegionEvent])
def test_ctrl_c_inside_a_listener_reaches_the_program_and_closes_the_span(when):
    with (
        recorded() as result,
        kprof.register(lambda event: signal.raise_signal(signal.SIGINT), when),
    ):
        with pytest.raises(KeyboardInterrupt), kprof.region("a"):
            pass
        with pytest.raises(KeyboardInterrupt):
            kprof.region("b")(abs)(1)
    assert (result.calls, result.codes) == ({"a": 1, "b": 1}, [])


def time_out(*args):
    raise TimeoutError


@pytest.mark.parametrize(
    "on_signal",
    [time_out, functools.partial(time_out, 1), type("Object", (), {"__call__": time_out})()],
)
def test_a_signal_handlers_exception_inside_a_listener_reaches_the_program(on_signal):
    previous = signal.signal(signal.SIGUSR1, on_signal)
    with kprof.register(lambda e: signal.raise_signal(signal.SIGUSR1)), pytest.raises(TimeoutError):
        kprof.mark("x")
    signal.signal(signal.SIGUSR1, previous)


def test_events_that_a_listener_causes_are_recorded_but_not_delivered(received):
    with recorded() as result, kprof.register(lambda event: kprof.fence("mine")):
        kprof.mark("cause")
    assert received == [ev.ProfileEvent("cause")]
    assert result.calls == {"mine": 1}


def test_no_event_object_is_built_for_a_type_that_no_listener_wants():
    class Spy:
        built = 0

        def __set__(self, event, value):
            Spy.built += 1

    ev.PushRegionEvent.pid = Spy()
    try:
        with recorded(), kprof.register(id, ev.ProfileEvent), kprof.region("unwanted"):
            pass
        assert Spy.built == 0
        with kprof.register(id), kprof.region("wanted"):
            pass
        assert Spy.built == 1
    finally:
        del ev.PushRegionEvent.pid


def test_finalize_runs_once_at_unregistration_and_after_a_replay():
    class Tool(list):
        profile_event = list.append

        def finalize(self):
            self.append("done")

    with recorded() as result:
        handle = kprof.register(live := Tool())
        kprof.mark("m")
        handle.unregister()
        handle.unregister()
    result.trace.replay(replayed := Tool())
    assert live == replayed == [ev.ProfileEvent("m"), "done"]


def test_spans_and_listeners_leak_nothing():
    payload = object()
    function = kprof.kernel("k")(lambda x: x)

    def work():
        for _ in range(3000):
            with kprof.region("r"):
                function(payload)
                kprof.mark("m")

    with kprof.record(auto=False), kprof.register(id):
        work()
        references = sys.getrefcount(payload)
        tracemalloc.start()
        work()
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert sys.getrefcount(payload) == references
    assert kept < 50_000  # in bytes; a leak of one small object for each span would exceed it


@c_engine_only
def test_a_thread_delivers_only_a_limited_number_of_events_that_other_threads_keep_queuing():
    received = []
    feeding = True

    def listener(event):
        if feeding and len(received) in range(0, 5000, 1000):  # keep the queue from emptying
            thread = threading.Thread(target=engine.emit_native_spans, args=[500])
            thread.start()
            thread.join()
        received.append(event)

    with kprof.register(listener):
        engine.emit_native_spans(1)
        kprof.mark("own")
        delivered = len(received)
        feeding = False
    assert delivered < 2000
    assert len(received) == 3 + 2000  # the rest were delivered at unregistration
