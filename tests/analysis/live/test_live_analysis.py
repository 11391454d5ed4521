"""Analysing a trace while this process is still recording it."""

import asyncio
import os
import threading

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kprof
from kprof.analysis.live import threads
from kprof.analysis.live.follow import LiveAnalysis
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.live import status
from kprof.tracefile.read import liveness
from support.helpers import MS, assert_one_line_error, only_file
from support.reading_helpers import read_snapshot, row_of


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 150)), max_size=25))
def test_reading_at_random_moments_ends_with_the_reports_summary_and_events(
    clock, monkeypatch, steps
):
    monkeypatch.setattr(threads, "MAX_LATEST_EVENTS", 50)

    def kernels(count):
        for number in range(count):
            with kprof.kernel(f"k{number % 3}", bytes=number):
                clock.advance(ns=number)

    section, depth = kprof.Section("s"), 0
    with kprof.record(auto=False) as recording:
        analysis = LiveAnalysis(str(recording.path))
        for action, amount in steps:
            clock.advance(ns=amount + 1)
            if action == 0:
                kprof.push_region(f"r{amount % 2}")
                depth += 1
            elif action == 1 and depth:
                kprof.pop_region()
                depth -= 1
            elif action == 2:
                kernels(amount)
            elif action == 3:
                thread = threading.Thread(target=kernels, args=[amount])
                thread.start()
                thread.join()
            elif action == 4:
                (section.start if amount % 2 else section.stop)()
            elif action == 5:
                detailed_events.emit_allocation(AllocDescriptor("Host", "x", amount % 4, amount))
            else:
                assert_running_and_sound(read_snapshot(analysis).summary)
    for _ in range(depth):
        kprof.pop_region()
    snapshot, events = read_snapshot(analysis), list(recording.trace().events())
    assert snapshot.summary == recording.summary().to_dict()
    assert (snapshot.ended, analysis.done, snapshot.events) == (True, True, len(events))
    # Events of two threads at the same instant have no defined order.
    latest = [attrs.astuple(entry.event) for entry in snapshot.latest_events]
    assert len(latest) == min(len(events), 50)
    assert [event[0] for event in latest] == [event.time_ns for event in events[-50:]]
    assert set(latest) <= set(map(attrs.astuple, events))


def assert_running_and_sound(summary):
    errors = [finding for finding in summary["findings"] if finding["severity"] == "error"]
    assert (summary["running"], errors) == (True, [])


def test_rates_for_the_last_second_use_event_times_and_include_open_spans(clock):
    with kprof.record("t", auto=False), kprof.region("all"):
        for name, count, busy_ms, idle_ms in (("early", 50, 100, 0), ("late", 200, 2, 8)):
            for _ in range(count):
                with kprof.kernel(name):
                    clock.advance(busy_ms)
                clock.advance(idle_ms)
        kprof.mark("now")
        snapshot = read_snapshot(LiveAnalysis("t"))  # it starts late, and reads all at once
    early, late, whole = (row_of(snapshot, name) for name in ("early", "late", "all"))
    assert (early["calls"], snapshot.rate(early)) == (50, (0, 0))
    assert snapshot.rate(late) == pytest.approx((100, 0.2))
    assert snapshot.rate(whole) == pytest.approx((0, 1))
    assert snapshot.events_per_second == pytest.approx(201, abs=1)
    assert snapshot.busy_series(early, 4, 20) == pytest.approx([0.55, 1, 0.95, 0])
    assert (whole["unfinished"], snapshot.summary["findings"], snapshot.ended) == (1, [], False)


def test_old_activity_leaves_the_rolling_window_but_stays_in_the_totals(clock):
    with kprof.record("t", auto=False):
        analysis = LiveAnalysis("t")
        for _ in range(10):
            for _ in range(600):
                with kprof.kernel("k"):
                    clock.advance(100)
            snapshot = read_snapshot(analysis)
    assert len(snapshot.recent.window("calls", snapshot.now_ns).row) <= 601
    assert row_of(snapshot, "k")["total_ns"] == 6000 * 100 * MS


def test_each_thread_and_task_shows_its_open_spans_and_their_ages(clock):
    entered, release = threading.Event(), threading.Event()

    def stuck():
        with kprof.region("load"), kprof.region("lock"):
            entered.set()
            release.wait()

    async def task():
        with kprof.region("request"):
            clock.advance(5)
            kprof.mark("now")
            return read_snapshot(LiveAnalysis("t"))

    with kprof.record("t", auto=False):
        thread = threading.Thread(target=stuck)
        thread.start()
        entered.wait()
        clock.advance(3000)
        snapshot = asyncio.run(task())
        release.set()
        thread.join()
    open_spans = {
        (activity.task is not None, activity.since_last_event_ns): [
            (span.label.name, span.age_ns) for span in activity.open_spans
        ]
        for activity in snapshot.activities
    }
    assert open_spans == {
        (False, 3005 * MS): [("load", 3005 * MS), ("lock", 3005 * MS)],
        (True, 0): [("request", 5 * MS)],
    }


def test_a_finished_trace_that_is_still_being_read_is_not_shown_as_running():
    with kprof.record("t", auto=False):
        kprof.mark("only")
    analysis = LiveAnalysis("t")
    before_reading = analysis.snapshot()
    assert not analysis.read(-1)  # with no time allowed, it stops after one batch
    for snapshot in (before_reading, analysis.snapshot()):
        assert not (analysis.running or snapshot.running or snapshot.ended)
        assert status.state(snapshot)[0].startswith("reading")
    assert status.state(read_snapshot(analysis))[0] == "finished"


def test_a_reused_pid_is_not_mistaken_for_the_program():
    assert liveness.is_running(os.getpid(), kprof.core.backend.engine.now())
    assert not liveness.is_running(os.getpid(), -(10**10))


def test_damage_in_the_chunk_being_written_is_reported_at_the_end():
    with kprof.record("t", auto=False):
        analysis = LiveAnalysis("t")
        kprof.mark("whole")
        read_snapshot(analysis)
        kprof.mark("broken")
        data = only_file("t").read_bytes()
        with only_file("t").open("r+b") as file:
            file.seek(data.rindex(b"broken"))
            file.write(b"B")
        assert_running_and_sound(read_snapshot(analysis).summary)
    summary = read_snapshot(analysis).summary
    assert [finding["code"] for finding in summary["findings"]] == ["damaged"]
    assert summary["marks"] == [{"name": "whole", "count": 1}]


@pytest.mark.parametrize(
    ("args", "word"),
    [(["missing"], "does not exist"), (["t", "--interval", "0"], "seconds above 0")],
)
def test_bad_input_to_view_gives_a_one_line_error(run_main, args, word):
    assert_one_line_error(run_main("view", *args), word)
