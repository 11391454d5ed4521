"""The summary of a job with several ranks, and how each format shows it."""

import csv
import io
import os
from pathlib import Path

import pytest

import kprof
from kprof.cli import main
from kprof.listeners import RegionTimer
from kprof.tracefile.directory import host
from support import rank_helpers
from support.helpers import MS, Result

set_rank = rank_helpers.set_rank  # a fixture


@pytest.fixture
def uneven(clock, set_rank):
    """Four ranks. Rank 2 works for 70 ms; the others work for 10 ms, and then wait for it."""
    start = clock.ns
    for rank in (3, 0, 2, 1):
        set_rank(rank, 4)
        clock.advance(ns=start - clock.ns)
        with kprof.record("t", auto=False), kprof.region("step"):
            with kprof.kernel("<work>"):
                clock.advance(70 if rank == 2 else 10)
            with kprof.region("wait"):
                clock.advance(0 if rank == 2 else 60)
    return Result("t")


def test_rows_have_min_mean_max_slowest_and_imbalance(uneven):
    keys = ("rank_min_ns", "rank_mean_ns", "rank_max_ns", "slowest_rank", "imbalance")
    assert [uneven.row("<work>")[key] for key in keys] == [10 * MS, 25 * MS, 70 * MS, 2, 1.8]
    assert uneven.row("wait")["per_rank_ns"] == [60 * MS, 60 * MS, 0, 60 * MS]
    assert uneven.row("step")["imbalance"] == 0
    assert [entry["rank"] for entry in uneven["ranks"]] == [0, 1, 2, 3]


def test_the_imbalance_finding_names_the_work_and_not_the_wait(uneven):
    (finding,) = uneven["findings"]
    assert (finding["code"], finding["name"]) == ("imbalance", "<work>")
    assert finding["data"] == {"rank": 2, "imbalance": 1.8, "saving_ns": 45 * MS}


def test_every_format_shows_the_metrics_over_ranks(uneven, capsys):
    lines = [" ".join(line.split()) for line in str(uneven.trace.summary()).splitlines()]
    assert "Over 4 ranks min mean max slowest rank imbalance" in lines
    assert "<work> 10.0 ms 25.0 ms 70.0 ms 2 180.0%" in lines
    html = uneven.trace.summary()._repr_html_().partition("Over 4 ranks")[2]
    assert ("&lt;work&gt;" in html, "180.0%" in html, "<work>" in html) == (True, True, False)
    main(["report", "t", "--format", "csv"])
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}
    assert (rows["<work>"]["slowest_rank"], rows["<work>"]["imbalance"]) == ("2", "1.8")


def test_without_ranks_the_rank_metrics_are_null():
    with kprof.record("t", auto=False):
        kprof.fence("f")
    result = Result("t")
    assert (result["ranks"], result.row("f")["imbalance"]) == ([], None)


def test_ranks_that_were_not_recorded_are_named(set_rank):
    for rank in (0, 4):
        set_rank(rank, 6)
        with kprof.record("t", auto=False):
            pass
    (finding,) = Result("t")["findings"]
    assert finding["code"] == "missing-ranks"
    assert "4 of the job's 6 ranks: 1-3, 5." in finding["message"]


def test_equal_pids_on_two_hosts_stay_apart_in_a_replay(clock, monkeypatch):
    # The regions overlap without nesting, so pairing them across hosts gives 3 and 1 ms.
    start = clock.ns
    for name, begin, length in (("a", 0, 2), ("b", 1, 2)):
        monkeypatch.setattr(host, "host_name", lambda name=name: name)
        clock.advance(begin, ns=start - clock.ns)
        with kprof.record(name, auto=False), kprof.region(name):
            clock.advance(length)
    (file,) = Path("b").glob("*.kpt")
    file.rename(Path("a", file.name))
    events = list(kprof.load("a").events())
    assert [event.pid - os.getpid() for event in events] == [0, 10**7, 0, 10**7]
    timer = RegionTimer(file=io.StringIO())
    kprof.load("a").replay(timer)
    assert [timer[name].total_ns for name in "ab"] == [2 * MS, 2 * MS]
