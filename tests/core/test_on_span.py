"""`on_span` gets each finished span, with the report's figures, live and in a replay."""

import contextlib
import threading

import pytest
from hypothesis import given, settings

import kprof
from kprof import events as ev
from kprof.core.backend import engine
from kprof.listeners import Recorder, Span, every_nth, filtered, in_region
from kprof.tracefile import layout as fmt
from support import span_programs
from support.helpers import MS, kinds, recorded
from support.span_programs import Spans, assert_spans_match_report, compiling


@settings(max_examples=settings().max_examples // 2)
@given(span_programs.programs)
def test_live_spans_a_replay_and_the_report_agree(program):
    for recording, listener in span_programs.play(program):
        assert_spans_match_report(listener, recording.trace())


def test_a_span_has_its_row_its_times_and_its_place(clock, received):
    with kprof.register(Spans()) as spans, kprof.region("solve"):
        clock.advance(1)
        start_ns = clock.ns
        with kprof.kernel("dot", "reduce"):
            with compiling("dot"):
                clock.advance(900)
            clock.advance(20)
    place = received[0].pid, received[0].track_id
    assert spans == [
        Span("dot", "compile", "", 900 * MS, 0, start_ns, ("solve", "dot", "dot"), *place),
        Span("dot", "reduce", "Serial", 20 * MS, 900 * MS, start_ns, ("solve", "dot"), *place),
        Span("solve", "region", "", 21 * MS, 900 * MS, start_ns - MS, ("solve",), *place),
    ]


def test_recursive_and_continued_spans_are_marked():
    with kprof.register(Spans()) as spans:
        with kprof.region("a"), kprof.kernel("a"), kprof.region("a"):
            pass
        waiting = compiling("f")
        waiting.__enter__()
        waiting._exit_with_flags(fmt.END_CONTINUED)
    assert [(span.kind, span.recursive, span.continued) for span in spans] == [
        ("region", True, False),
        ("for", False, False),
        ("region", False, False),
        ("compile", False, True),
    ]


def test_a_listener_gets_only_the_spans_that_it_saw_begin_and_end():
    with kprof.region("before"):
        registration = kprof.register(spans := Spans())
        with kprof.region("inside"):
            pass
    with kprof.region("after"):
        registration.unregister()
    assert [span.path for span in spans] == [("inside",)]


def test_a_span_that_never_ends_is_not_delivered():
    with recorded() as result, kprof.register(Spans()) as spans:
        thread = threading.Thread(target=lambda: (kprof.push_region("open"), kprof.fence("done")))
        thread.start()
        thread.join()
    result.trace.replay(replayed := Spans())
    assert [span.path for span in spans] == [span.path for span in replayed] == [("open", "done")]


def solve(clock):
    with kprof.region("solve"):
        for name in ("axpy", "dot", "axpy"):
            with kprof.kernel(name), compiling(name):
                clock.advance(5)
    with kprof.kernel("axpy"), kprof.Section("halo"):
        clock.advance(1)


@pytest.mark.parametrize(
    ("wrap", "types", "expected"),
    [
        (lambda spans: spans, [ev.BeginEvent], ["axpy", "dot", "axpy", "axpy"]),
        (lambda spans: spans, [ev.PopRegionEvent, ev.StartProfileSectionEvent], ["solve", "halo"]),
        (lambda spans: filtered(spans, in_region("solve") & "axpy"), [ev.EndEvent], ["axpy"] * 2),
        (lambda spans: filtered(spans, "halo"), [], ["halo"]),
        (lambda spans: filtered(every_nth(spans, 2), ev.BeginEvent), [], ["axpy", "dot", "axpy"]),
    ],
)
def test_types_and_filters_choose_spans_and_leave_their_figures_alone(clock, wrap, types, expected):
    live, replayed, everything = Spans(), Spans(), Spans()
    with recorded() as result, kprof.register(wrap(live), *types), kprof.register(everything):
        solve(clock)
    result.trace.replay(wrap(replayed), *types)
    assert [span.name for span in live] == expected
    assert live == replayed
    assert set(live) < set(everything)


TOOL = """
    class Tool:
        def on_span(self, span):
            print("/".join(span.path), span.duration_ns // 10**6, span.compile_ns // 10**6)
"""


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--name", "dot", "--type", "BeginEvent"], ["solve/dot 0 5"]),
        (["--name", "s*"], ["solve 0 15"]),
        (["--name", "halo"], ["halo 1 0"]),
    ],
)
def test_the_events_command_filters_whole_spans(clock, run_main, script, flags, expected):
    with recorded("trace"):
        solve(clock)
    tool = script(TOOL, "span_tool.py")
    done = run_main("events", "trace", "--tool", f"{tool}:Tool", *flags)
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (0, expected, "")


def test_a_listener_may_take_events_too_and_gets_each_span_after_its_end():
    class Both(Spans):
        def pop_region(self, event):
            self.append(event)

    class Callable(Spans):
        def __call__(self, event):
            self.append(event)

    with kprof.register(Both()) as both, kprof.register(Callable()) as function, kprof.region("a"):
        pass
    assert kinds(both) == ["PopRegion", "Span"]
    assert kinds(function) == ["PushRegion", "PopRegion", "Span"]


def test_listeners_without_on_span_get_nothing_new():
    class CatchAll:
        def __init__(self):
            self.got = []

        def __call__(self, event):
            self.got.append(event)

        def __getattr__(self, name):
            if name.startswith("_") or name == "finalize":
                raise AttributeError(name)
            return self.got.append

    class NearMiss(list):
        def push_region(self, event):
            self.append(event)

        def on_spans(self, spans):
            raise AssertionError

    listeners = [CatchAll(), Recorder(), NearMiss(), filtered(CatchAll(), ev.Event)]
    with recorded() as result, contextlib.ExitStack() as stack:
        for listener in [Spans(), *listeners]:
            stack.enter_context(kprof.register(listener))
        with kprof.region("a"):
            pass
    for listener in listeners:
        result.trace.replay(listener)
    catch_all, recorder, near_miss, wrapper = listeners
    for events in (catch_all.got, recorder.events, wrapper.listener.got):
        assert kinds(events) == ["PushRegion", "PopRegion"] * 2
    assert kinds(near_miss) == ["PushRegion"] * 2


def test_a_helper_that_is_named_on_span_still_works(capfd):
    class OwnPairing(list):
        def pop_region(self, event):
            self.on_span("name", 1)

        def on_span(self, name, ns):
            self.append((name, ns))

    with kprof.register(OwnPairing()) as listener, kprof.region("a"):
        pass
    assert listener == [("name", 1)]
    assert "OwnPairing gets no spans, as on_span must take one argument" in capfd.readouterr().err


def test_a_listener_that_could_get_no_span_is_refused():
    class Misspelt:
        def onspan(self, span): ...

    class NoArgument:
        def on_span(self): ...

    class Asynchronous:
        async def on_span(self, span): ...

    for arguments, message in [
        ([Misspelt()], "did you mean 'on_span'"),
        ([NoArgument()], "on_span must take one argument, the span"),
        ([Asynchronous()], "on_span would never run"),
        ([Spans(), ev.ProfileEvent], "would get no span, since ProfileEvent neither"),
    ]:
        with pytest.raises(TypeError, match=message):
            kprof.register(*arguments)


def test_an_error_in_on_span_is_printed_once_and_later_spans_are_right(capfd):
    class Failing(Spans):
        def on_span(self, span):
            self.append(span)
            raise ValueError("no good")

    with kprof.register(Failing()) as spans, kprof.region("a"), kprof.region("b"):
        pass
    assert [span.path for span in spans] == [("a", "b"), ("a",)]
    assert capfd.readouterr().err.count("ValueError: no good") == 1


@pytest.mark.parametrize("interrupted_at", [ev.PushRegionEvent("b"), ev.PopRegionEvent()])
def test_an_interrupt_in_another_listener_leaves_the_paths_right(interrupted_at):
    interrupts = [KeyboardInterrupt]

    def interrupt(event):
        if event == interrupted_at and interrupts:
            raise interrupts.pop()

    with kprof.register(interrupt), kprof.register(Spans()) as spans, kprof.region("a"):
        with pytest.raises(KeyboardInterrupt), kprof.region("b"):
            pass
        kprof.fence("c")
    assert [span.path for span in spans] == [("a", "b"), ("a", "c"), ("a",)]


def test_an_end_that_is_not_delivered_does_not_stay_in_later_paths():
    with kprof.register(Spans()) as spans:
        with kprof.region("outer"):
            with kprof.kernel("ended inside a listener"):
                engine.set_muted(True)
            engine.set_muted(False)
        kprof.fence("later")
    assert [span.path for span in spans] == [("outer",), ("later",)]
