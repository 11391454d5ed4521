"""`Timer` and its subclasses."""

import threading

import pytest
from hypothesis import given, settings

import kprof
from kprof import events as ev
from kprof import listeners as kl
from kprof.core import detailed_events
from kprof.core.backend import engine
from kprof.tracefile import layout
from support.helpers import MS, recorded
from support.programs import play, programs

GPU = ev.device_id("Cuda")


def run_span(clock, annotation, ms):
    """Run a span that lasts `ms` milliseconds on the test's clock."""
    with annotation:
        clock.advance(ms)


def test_timers_leave_out_compilation_and_count_recursion_once(clock, capsys):
    with (
        kprof.register(kl.KernelTimer()) as kernels,
        kprof.register(kl.RegionTimer("r")) as regions,
    ):
        with kprof.region("r"), kprof.region("other"), kprof.region("r"):
            with kprof.kernel("k"):
                run_span(clock, kprof.Annotation(layout.COMPILE, "k"), 500)
                clock.advance(1)
            run_span(clock, kprof.kernel("k"), 3)
            run_span(clock, kprof.kernel("dot", "reduce"), 6)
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
        run_span(clock, kprof.kernel("k"), 2)
    assert (kernels["k"].calls, kernels["k"].mean_ns, capsys.readouterr()) == (1, 2 * MS, ("", ""))
    assert ("k" in kernels, "dot" in kernels) == (True, False)
    with pytest.raises(KeyError, match=r"'dot' was timed.*\['k'\]"):
        kernels["dot"]


def test_launch_time_and_device_time_are_separate_live_and_in_a_replay(clock):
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
        first.device_time(0, 30 * MS)
        copy.device_time(0, 7 * MS)
    for timer in replayed:
        result.trace.replay(timer)
    for kernels, everything in (live, replayed):
        assert kernels.timings == [kl.Timing("k", "for", "Cuda", 2, 2 * MS, MS, MS, 0, 30 * MS, 1)]
        assert (everything["h -> d"].total_ns, everything["h -> d"].device_ns) == (2 * MS, 7 * MS)


@settings(max_examples=settings().max_examples // 2)
@given(programs)
def test_a_timer_agrees_with_the_report(program):
    recording, received = play(program)
    live, replayed = kl.Timer(), kl.Timer()
    for event in received:
        live(event)
    recording.trace().replay(replayed)
    assert live.timings == replayed.timings
    timed = {(row.name, row.kind): (row.calls, row.total_ns) for row in live.timings}
    # The totals can differ for spans inside a compilation: the report keeps their time.
    inside_compilation = "'compile'" in repr(program)
    for row in recording.summary().to_dict()["rows"]:
        calls, total_ns = timed.get((row["name"], row["kind"]), (0, 0))
        assert calls == row["calls"]
        assert total_ns == row["total_ns"] or row["unfinished"] or inside_compilation


def test_a_sequence_is_timed_only_in_its_order(clock):
    def regions(*pairs):
        for name, ms in pairs:
            run_span(clock, kprof.region(name), ms)

    with kprof.register(kl.SequenceTimer("a", kl.name_matches("^b"), "a")) as timer:
        regions(("b", 100))
        with kprof.region("a"):
            regions(("a", 1), ("b", 1))
        regions(("a", 100), ("b1", 4))
        thread = threading.Thread(target=regions, args=[("b", 100)])
        thread.start()
        thread.join()
        assert (timer.rounds, timer.complete) == (0, False)
        regions(("a", 8))
        assert (timer.rounds, timer.complete) == (1, True)
        regions(("a", 16))
    assert (timer.rounds, timer.complete) == (1, False)
    assert [(row.calls, row.total_ns // MS) for row in timer.timings] == [(2, 18), (1, 4), (1, 8)]
    timer.reset()
    assert [row.calls for row in timer.timings] == [0, 0, 0]


def test_counts_are_exact_with_many_threads():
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
