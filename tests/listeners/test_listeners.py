"""The recorder, the logger, the timers, and events that users define."""

import io
import os
import threading

import attrs
import numba
import pytest
from hypothesis import given, settings

import kprof
from kprof import emit
from kprof import events as ev
from kprof import listeners as kl
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout
from support.helpers import MS, c_engine_only, kinds, recorded
from support.programs import play, programs

GPU = ev.device_id("Cuda")


def spend(clock, annotation, ms):
    with annotation:
        clock.advance(ms)


def test_the_listeners_load_nothing_heavy(python):
    code = "import kprof.listeners, kprof.testing, sys; print(*sys.modules)"
    assert not {"numpy", "numba", "rich", "pytest"} & set(python("-c", code).stdout.split())


def test_a_recorder_keeps_its_types_until_cleared():
    with kprof.register(kl.Recorder(ev.BeginEvent, ev.ProfileEvent)) as recorder:
        kprof.mark("early")
        recorder.clear()
        with kprof.region("r"), kprof.kernel("k"):
            kprof.mark("m")
    assert kinds(recorder.events) == ["BeginParallelFor", "Profile"]
    assert str(recorder).splitlines()[::2] == ["2 events:", '  1  ProfileEvent: {name = "m"}']


@c_engine_only
def test_results_include_what_compiled_code_has_queued():
    @numba.njit
    def work():
        with kprof.region("inside"):
            pass

    with kprof.register(kl.Recorder()) as recorder, kprof.register(kl.RegionTimer()) as timer:
        work()
        assert kinds(recorder.events) == ["PushRegion", "PopRegion"]
        work()
        assert timer["inside"].calls == 2


def test_the_logger_indents_and_keeps_text_as_text(clock, capsys):
    narrow = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with kprof.register(kl.Logger()), kprof.register(kl.Logger(ev.ProfileEvent, file=narrow)):
        with kprof.region("a"):
            clock.advance(2)
            kprof.mark("\x1b[2J求")
        kprof.mark("z")
    out, err = capsys.readouterr()
    lines = err.splitlines()
    start = lines[0].index("Push")
    assert [(line.split()[0], line[start:]) for line in lines] == [
        ("0.000000", 'PushRegionEvent: {name = "a"}'),
        ("0.002000", '  ProfileEvent: {name = "\\x1b[2J求"}'),
        ("0.002000", "PopRegionEvent: {}"),
        ("0.002000", 'ProfileEvent: {name = "z"}'),
    ]
    assert (out, lines[0].split()[1:3]) == ("", ["pid", str(os.getpid())])
    assert narrow.buffer.getvalue().count(b"\n") == 2
    assert b"\\u6c42" in narrow.buffer.getvalue()


def test_timers_leave_out_compilation_and_count_recursion_once(clock, capsys):
    with (
        kprof.register(kl.KernelTimer()) as kernels,
        kprof.register(kl.RegionTimer("r")) as regions,
    ):
        with kprof.region("r"), kprof.region("other"), kprof.region("r"):
            with kprof.kernel("k"):
                spend(clock, kprof.Annotation(layout.COMPILE, "k"), 500)
                clock.advance(1)
            spend(clock, kprof.kernel("k"), 3)
            spend(clock, kprof.kernel("dot", "reduce"), 6)
            kprof.fence()
        assert kernels.timings == [
            kl.Timing("dot", "reduce", "Serial", 1, 6 * MS, 6 * MS, 6 * MS),
            kl.Timing("k", "for", "Serial", 2, 4 * MS, 1 * MS, 3 * MS, 500 * MS),
        ]
        assert regions.timings == [kl.Timing("r", "region", "", 2, *[10 * MS] * 3, 500 * MS)]
        assert str(kernels).splitlines()[1:] == [
            "  calls    total     mean      min      max  compile    kind   space  name",
            "      1  6.00 ms  6.00 ms  6.00 ms  6.00 ms        -  reduce  Serial  dot",
            "      2  4.00 ms  2.00 ms  1.00 ms  3.00 ms   500 ms     for  Serial  k",
        ]
        with kprof.kernel("k"):
            kernels.reset()
        spend(clock, kprof.kernel("k"), 2)
    assert (kernels["k"].calls, kernels["k"].mean_ns, capsys.readouterr()) == (1, 2 * MS, ("", ""))
    assert ("k" in kernels, "dot" in kernels) == (True, False)
    with pytest.raises(KeyError, match=r"'dot' was timed.*\['k'\]"):
        kernels["dot"]


def test_launch_time_and_device_time_stay_apart_live_and_in_replay(clock):
    def launch(name):
        with detailed_events.launching(engine.Span(layout.FOR, name, GPU, "")) as opened:
            clock.advance(1)
        return opened

    live, replayed = ([kl.KernelTimer(kl.in_region("r")), kl.Timer()] for _ in range(2))
    host, device = ev.AllocDescriptor("Host", "h", 8, 8), ev.AllocDescriptor("Cuda", "d", 8, 8)
    with recorded() as result, kprof.register(live[0]), kprof.register(live[1]):
        outside = launch("k")
        with kprof.region("r"):
            first, _ = launch("k"), launch("k")
            outside.device_time(0, 99 * MS)
            assert live[0]["k"].device_ns is None
        with detailed_events.copying("h -> d", device, host, GPU, "", 0) as copy:
            clock.advance(2)
        first.device_time(0, 30 * MS), copy.device_time(0, 7 * MS)
    for timer in replayed:
        result.trace.replay(timer)
    for kernels, everything in (live, replayed):
        assert kernels.timings == [kl.Timing("k", "for", "Cuda", 2, 2 * MS, MS, MS, 0, 30 * MS, 1)]
        assert (everything["h -> d"].total_ns, everything["h -> d"].device_ns) == (2 * MS, 7 * MS)


@settings(max_examples=settings().max_examples // 2)
@given(programs)
def test_a_timer_agrees_with_the_report(program):
    recording, heard = play(program)
    live, replayed = kl.Timer(), kl.Timer()
    for event in heard:
        live(event)
    recording.trace().replay(replayed)
    assert live.timings == replayed.timings
    timed = {(row.name, row.kind): (row.calls, row.total_ns) for row in live.timings}
    inside_compilation = "'compile'" in repr(program)  # the report gives its children their time
    for row in recording.summary().to_dict()["rows"]:
        calls, total_ns = timed.get((row["name"], row["kind"]), (0, 0))
        assert calls == row["calls"]
        assert total_ns == row["total_ns"] or row["unfinished"] or inside_compilation


def test_a_sequence_is_timed_only_in_its_order(clock):
    def regions(*pairs):
        for name, ms in pairs:
            spend(clock, kprof.region(name), ms)

    with kprof.register(kl.SequenceTimer("a", kl.name_matches("^b"), "a")) as timer:
        regions(("b", 100))
        with kprof.region("a"):
            regions(("a", 1), ("b", 1))
        regions(("a", 100), ("b1", 4))
        (thread := threading.Thread(target=regions, args=[("b", 100)])).start()
        thread.join()
        assert (timer.rounds, timer.complete) == (0, False)
        regions(("a", 8))
        assert (timer.rounds, timer.complete) == (1, True)
        regions(("a", 16))
    assert (timer.rounds, timer.complete) == (1, False)
    assert [(row.calls, row.total_ns // MS) for row in timer.timings] == [(2, 18), (1, 4), (1, 8)]
    timer.reset()
    assert [row.calls for row in timer.timings] == [0, 0, 0]


def test_threads_lose_no_count():
    def work():
        for _ in range(500):
            with kprof.region("r"), kprof.kernel("k"):
                pass

    timer = kl.KernelTimer()
    with kprof.register(kl.every_nth(kl.filtered(timer, kl.in_region("r")), 4)):
        threads = [threading.Thread(target=work) for _ in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            assert len(timer.timings) <= 1
            thread.join()
    assert timer["k"].calls == 1000


def test_a_fork_while_a_thread_is_inside_a_listener_does_not_hang(script, python):
    program = """
        import os, signal, threading, warnings, kprof, kprof.listeners as kl
        warnings.simplefilter("ignore")
        inside, go = threading.Event(), threading.Event()
        def slow(event):
            return event.name == "child" or inside.set() or go.wait()
        recorder = kprof.register(kl.Recorder(matcher=slow)).listener
        threading.Thread(target=kprof.mark, args=["thread"]).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            kprof.mark("child")
            os._exit(len(recorder.events))
        go.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script(program)).stdout == "1\n"


@attrs.frozen
class Residual(ev.NamedEvent):
    value: float = 0.0


@attrs.frozen
class Restart(ev.Event):
    pass


def test_a_users_event_reaches_its_type_its_traits_and_catch_alls(clock, heard):
    own, named, marks = [], [], []
    recorder = kl.Recorder(Residual, matcher=kl.in_region("solve") & Residual(value=0.5))
    with (
        recorded() as result,
        kprof.register(own.append, Residual),
        kprof.register(named.append, ev.NamedEvent),
        kprof.register(kprof.EventSet(profile_event=marks.append)),
        kprof.register(recorder),
        kprof.register(lambda event: emit(Restart()), Restart),
    ):
        with kprof.region("solve"):
            emit(Residual("r", 0.5)), emit(Restart())
        kprof.pause(), emit(Restart()), kprof.resume()
    assert kinds(heard) == ["PushRegion", "Residual", "Restart", "PopRegion"]
    assert (kinds(named), marks) == (["PushRegion", "Residual"], [])
    assert own == recorder.events == [Residual("r", 0.5)]
    assert (own[0].time_ns, own[0].pid, own[0].track_id) == (
        clock.ns,
        os.getpid(),
        heard[0].track_id,
    )
    assert kinds(result.trace.events()) == ["PushRegion", "PopRegion"]


def test_a_users_event_is_not_copied_unless_someone_wants_it():
    made = []

    @attrs.frozen
    class Counted(ev.Event):
        def __attrs_post_init__(self):
            made.append(self)

    with recorded(), kprof.register(id, ev.PushRegionEvent):
        emit(Counted())
    assert len(made) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emit("text"), "not a str"),
        (lambda: emit(Restart), "not a class"),
        (lambda: emit(ev.PopRegionEvent()), "use kprof.region"),
        (lambda: emit(type("Plain", (ev.Event,), {})()), "Plain with @attrs.frozen"),
        (lambda: kprof.register(kprof.EventSet(push_region=id), Restart), "Restart has no slot"),
    ],
)
def test_a_wrong_users_event_is_refused_even_if_nobody_listens(call, message):
    with pytest.raises(TypeError, match=message):
        call()
