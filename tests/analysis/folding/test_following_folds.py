"""Reading a trace while its process folds it, and reuses the space of unread records."""

import pytest

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.live import status
from kprof.live.views.kernels import KernelsView
from kprof.report.canvas import Canvas
from kprof.tracefile.read import reader
from support.helpers import MS
from support.reading_helpers import read_snapshot, row_of

LAP = 9000  # this many calls overwrite the whole timeline, with either set of options
WAYS = pytest.mark.parametrize("options", [{"totals_only": True}, {"max_size": "128K"}])


def run_kernels(clock, calls, name="k", ns=1000):
    for _ in range(calls):
        with kprof.kernel(name):
            clock.advance(ns=ns)


@WAYS
def test_a_viewer_that_falls_behind_recovers_with_the_right_totals(clock, options):
    with kprof.record("t", auto=False, **options) as recording, kprof.region("solve"):
        analysis, total = LiveAnalysis("t"), 0
        for calls in (10, 300, 4500, 5, 0, LAP, 300):
            run_kernels(clock, calls)
            total += calls
            snapshot = read_snapshot(analysis)
            assert row_of(snapshot, "k")["calls"] == total
            assert row_of(snapshot, "solve")["total_ns"] == total * 1000
            ((span,),) = [activity.open_spans for activity in snapshot.activities]
            assert (span.label.name, span.age_ns) == ("solve", total * 1000)
        words = [text for text, _ in status.details(snapshot)]
        assert words[-1].startswith("totals only" if "totals_only" in options else "timeline from")
        assert snapshot.latest_events[-1].name == "k"
    snapshot = read_snapshot(analysis)
    assert analysis.done and snapshot.summary == recording.summary().to_dict()


def test_the_viewers_rates_follow_a_recording_of_totals_only(clock):
    with kprof.record("t", auto=False, totals_only=True), kprof.region("solve"):
        analysis = LiveAnalysis("t")
        for name, calls in (("first", 200), ("second", 4)):
            for _ in range(3):
                run_kernels(clock, calls, name, 500 * MS // calls)
                snapshot = read_snapshot(analysis)
            assert snapshot.rate(row_of(snapshot, name)) == pytest.approx((2 * calls, 1), rel=0.1)
        assert snapshot.rate(row_of(snapshot, "first")) == (0, 0)
        assert snapshot.rate(row_of(snapshot, "solve")).busy == pytest.approx(1)


@WAYS
def test_a_report_that_is_overtaken_is_right_for_the_time_that_it_covers(
    clock, monkeypatch, options
):
    def overtake_then_read(*arguments):
        monkeypatch.setattr(reader.Reader, "_read_chunk", read_chunk)
        run_kernels(clock, LAP)
        return read_chunk(*arguments)

    read_chunk = reader.Reader._read_chunk
    with kprof.record("t", auto=False, **options), kprof.region("solve"):
        run_kernels(clock, 1500)
        monkeypatch.setattr(reader.Reader, "_read_chunk", overtake_then_read)
        summary = kprof.load("t").summary(jobs=1).to_dict()
    rows = {row["name"]: row for row in summary["rows"]}
    assert [each["code"] for each in summary["findings"] if each["severity"] == "error"] == [
        "still-running"
    ]
    assert rows["k"]["calls"] * 1000 == rows["k"]["total_ns"] == rows["solve"]["total_ns"] > 0
    assert summary["wall_ns"] == rows["solve"]["total_ns"]


def test_the_viewer_charts_the_selected_rows_history(clock):
    with kprof.record("t", auto=False, totals_only=True):
        for ms in range(1, 9):
            run_kernels(clock, 80 // ms, ns=ms * MS)
    KernelsView().draw(read_snapshot(LiveAnalysis("t")), canvas := Canvas(100), 20)
    chart, note = canvas.plain().splitlines()[-1].removeprefix("mean over the run ").split("  ")
    assert chart[0] < chart[-1] == "█"
    assert note == "slowest: 8.00 ms at 553 ms"


def test_a_viewer_that_joins_late_shows_no_rate_until_it_knows_one(clock):
    with kprof.record("t", auto=False, totals_only=True):
        run_kernels(clock, 500, ns=10 * MS)
        analysis, shown = LiveAnalysis("t"), []
        for _ in range(2):
            details = status.details(read_snapshot(analysis))
            shown.append([text for text, _ in details if "events" in text])
            run_kernels(clock, 100, ns=10 * MS)
    assert shown == [[], ["200 events/s"]]
