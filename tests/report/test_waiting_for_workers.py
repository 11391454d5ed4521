"""The line that does the work ranks above the line that waits for it, even on busy cores."""

import pytest

from kprof.report import hot_lines
from kprof.report.text.source import listings_of
from support.forged import MS
from support.forged_samples import SampledFile, library, own
from support.forged_usage import end_with_usage
from support.helpers import Result

WAITS, WORKS = own("main", 9, first_line=8), own("work", 4)
RESULT = library("Future.result", "concurrent/futures/_base.py")


def ranked(called, cpu_ms=400, core_wait_ms=0, worker_wait_ms=0):
    """Return the summary of 2 s in which line 9 is blocked in `called`, and its ranked lines."""
    file = SampledFile("t")
    file.wait([WAITS, called], 2000 * MS)
    file.thread, file.ns = 2, 0
    file.sample([WORKS], count=cpu_ms // 4)
    if worker_wait_ms:
        file.wait([WORKS], worker_wait_ms * MS)
    file.ns = 2000 * MS
    end_with_usage(file, cpu_ms, core_wait_ms)
    summary = Result("t").data
    spots = hot_lines.hottest(summary, hot_lines.hot_spots(summary), None)
    assert listings_of(summary)[0].name == spots[0].function  # `kprof lines` agrees
    return summary, [spot.location for spot in spots]


@pytest.mark.parametrize(
    "called",
    [
        RESULT,
        library("Pool.map", "multiprocessing/pool.py"),
        library("Thread.join", "threading.py"),
        library("Queue.join", "queue.py"),
    ],
)
def test_a_wait_for_a_pool_is_listed_after_the_workers_line(called):
    summary, locations = ranked(called)
    assert locations == ["app.py:4", "app.py:9"]
    assert [line["waiting_for_workers_ns"] for line in summary["lines"]] == [0, 2000 * MS]
    assert summary["sampling"]["waiting_for_workers_ns"] == 2000 * MS


def test_a_worker_that_waits_for_input_leads_too():
    assert ranked(RESULT, cpu_ms=4, worker_wait_ms=1900)[1] == ["app.py:4", "app.py:9"]


@pytest.mark.parametrize(("core_wait_ms", "first"), [(1900, "app.py:4"), (0, "app.py:9")])
@pytest.mark.parametrize("called", [RESULT, library("Event.wait", "threading.py")])
def test_any_wait_leads_only_if_no_thread_was_ready_to_run(called, core_wait_ms, first):
    assert ranked(called, 100, core_wait_ms)[1][0] == first
