"""What goes into the HTML report. slow/test_browser.py checks what a browser makes of it."""

import asyncio
import itertools
import os
import pty
import random
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kprof
from kprof import events as ev
from kprof.analysis.timeline import downsample
from kprof.core import detailed_events
from kprof.report.html import page
from support.awkward import FOR_PAGES
from support.helpers import MS, assert_one_line_error, only_file
from support.pages import (
    MIB,
    every_piece,
    read_page,
    record_a_bit_of_everything,
    record_awkward,
)


def report(trace="t"):
    kprof.load(trace).write_html("r.html")
    return read_page("r.html")


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def test_a_small_trace_is_exact_with_a_track_of_each_kind(clock):
    record_a_bit_of_everything("t", clock)
    data = report()
    tracks = [
        (
            track["name"].split()[0],
            [[(p["name"], p["start"] / MS, p["length"] / MS) for p in x] for x in track["lanes"]],
        )
        for track in data["timeline"]["tracks"]
    ]
    inner = [("axpy", 10, 5), ("axpy", 15, 10), ("axpy", 25, 15), ("dot", 40, 20)]
    assert tracks == [
        ("thread", [[("converged", 70, 0)], [("solve", 10, 60), ("on the device", 80, 1)], inner]),
        ("thread", [[("write", 70, 6)]]),
        ("task", [[("fetch", 76, 4)]]),
        ("Cuda", [[("on the device", 85, 12)]]),
        ("section", [[("A", 0, 5)]]),
        ("section", [[("B", 3, 4)]]),
    ]
    assert (data["timeline"]["merged"], data["notes"]["timeline"]) == (False, "")


def test_the_rows_are_those_of_the_json(clock):
    record_a_bit_of_everything("t", clock)
    for ours, row in zip(
        report()["rows"], kprof.load("t").summary().to_dict()["rows"], strict=True
    ):
        figures = {key: value for key, value in row.items() if isinstance(value, int | float)}
        assert ours.items() >= (figures | {"name": row["name"]}).items()


def test_the_memory_plot_follows_the_levels_and_keeps_a_brief_peak(clock):
    with kprof.record("t", auto=False):
        for address, mib, held_ns, free_ms in ((1, 8, 30 * MS, 30), (2, 64, 1, 4000)):
            block = ev.AllocDescriptor("Host", "a", address, mib * MIB)
            token = detailed_events.allocated(block)
            clock.advance(ns=held_ns)
            detailed_events.deallocated(block, token)
            clock.advance(free_ms)
    (memory,) = report()["memory"]
    levels = [memory["levels"][ms * MS // memory["step_ns"]] / MIB for ms in (15, 45, 60, 70, 4000)]
    assert levels == [8, 0, 64, 0, 0]


def test_processes_have_a_group_each_and_their_memory_ends_with_them(cli, script):
    source = """
        import multiprocessing, time, kprof
        from kprof.core import detailed_events
        def hold(name, size):
            with kprof.region(name):
                detailed_events.allocated(kprof.events.AllocDescriptor("Host", name, size, size))
                time.sleep(0.02)
        hold("main", 1000)
        worker = multiprocessing.get_context("fork").Process(target=hold, args=("worker", 50))
        worker.start(); worker.join(); time.sleep(0.1)
    """
    cli("run", "--no-auto", "-o", "t", script(source))
    data = report()
    assert [track["group"].split()[0] for track in data["timeline"]["tracks"]] == [
        "process",
        "worker",
    ]
    levels = data["memory"][0]["levels"]
    assert (levels[0], max(levels), levels[-2]) == (0, 1050, 1000)


def test_in_a_large_trace_counts_are_true_and_long_spans_exact(clock, monkeypatch):
    monkeypatch.setattr(page, "MOST_PIECES", 400)
    origin, long = clock.ns, []
    with kprof.record("t", auto=False):
        for number in range(20_000):
            length = 3 * MS + number if number % 4000 == 7 else 100 + number % 50
            if length > MS:
                long.append(("slow", clock.ns - origin, length))
            with kprof.kernel("slow" if length > MS else "fast"):
                clock.advance(ns=length)
            clock.advance(ns=900)
    data = report()
    pieces = every_piece(data)
    assert 100 < len(pieces) <= 400
    assert [(p["name"], p["start"], p["length"]) for p in pieces if p["length"] > MS] == long
    assert sum(p["count"] for p in pieces) == 20_000
    busy_ns = sum(p["busy"] if p["count"] > 1 else p["length"] for p in pieces)
    assert busy_ns == sum(row["total_ns"] for row in data["rows"])
    assert "of the 20,000 spans and marks are merged" in data["notes"]["timeline"]


def pieces_of(spans):
    lane, gap, length, name = np.array(spans).T
    end, ones = (gap + length).cumsum(), np.ones_like(lane)
    return downsample.Pieces(lane, end - length, end, ones, length, length, name, 0 * ones)


SIZES = st.integers(0, 9) | st.integers(0, 5000)
SPANS = st.lists(st.tuples(st.integers(0, 2), SIZES, SIZES, st.integers(0, 2)), min_size=1)


@given(SPANS, st.integers(3, 12), st.integers(0, 14))
def test_merging_takes_the_finest_grain_that_fits_and_can_be_done_in_steps(spans, most, early):
    exact = downsample.in_order(pieces_of(spans))
    grain = downsample.finest_grain(exact, most)
    once = downsample.merged(exact, grain)
    assert len(once.lane) <= most
    assert grain == downsample.EXACT or len(downsample.merged(exact, grain - 1).lane) > most

    first = downsample.merged(pieces_of(spans), min(early, grain))
    twice = downsample.merged(downsample.in_order(first), grain)
    assert all(map(np.array_equal, once._replace(name=0), twice._replace(name=0)))

    place = 0
    for lane, start, end, count, busy, longest, name, flags in zip(*once, strict=True):
        inside = exact.take(slice(place, place := place + count))
        assert (set(inside.lane), start, end) == ({lane}, inside.start_ns[0], inside.end_ns[-1])
        assert (busy, longest) == (inside.busy_ns.sum(), inside.busy_ns.max())
        assert name in inside.name[inside.busy_ns == longest]
        assert bool(flags & downsample.MIXED) == (len(set(inside.name)) > 1)
        assert count == 1 or longest < 2**grain
    assert place == len(spans)


def test_too_many_tracks_are_pooled_and_the_busiest_are_kept(clock, monkeypatch):
    monkeypatch.setattr(page, "MOST_LANES", 10)

    async def request(number):
        with kprof.region("slow" if number == 123 else "request"):
            clock.advance(100 if number == 123 else 1)
            if number % 2 == 0:
                await asyncio.sleep(0)

    async def serve():
        for first in range(0, 300, 2):
            await asyncio.gather(request(first), request(first + 1))

    with kprof.record("t", auto=False):
        asyncio.run(serve())
        kprof.mark("on the thread")
    data = report()
    *kept, pool = data["timeline"]["tracks"]
    assert (len(kept), pool["name"]) == (10, "291 more tasks")
    assert {"slow", "on the thread"} < {track["lanes"][0][0]["name"] for track in kept}
    assert sum(piece["count"] for piece in every_piece(data)) == 301
    (lane,) = pool["lanes"]
    assert all(a["start"] + a["length"] <= b["start"] for a, b in itertools.pairwise(lane))
    assert "291 least busy tracks" in data["notes"]["timeline"]


def test_what_does_not_compress_is_cut_until_it_fits_and_the_page_says_so(clock, monkeypatch):
    monkeypatch.setattr(page, "SUMMARY_BYTES", 60_000)
    monkeypatch.setattr(page, "TIMELINE_BYTES", 10_000)
    monkeypatch.setattr(page, "MOST_ROWS", 800)
    chance = random.Random(1)
    with kprof.record("t", auto=False):
        for _ in range(2000):
            with kprof.region(chance.randbytes(200).hex()):
                clock.advance(ns=chance.randrange(10**9))
        with kprof.region("longest"):
            clock.advance(10**4)
    data = report()
    assert Path("r.html").stat().st_size < 70_000 + 100_000
    assert (data["rows"][0]["name"], every_piece(data)[-1]["name"]) == ("longest", "longest")
    assert len(data["rows"]) + data["left_out"]["rows"] == 2001 > len(data["rows"])
    assert sum(line["total_ns"] for line in data["tree"]) == data["summary"]["wall_ns"]
    assert sum(piece["count"] for piece in every_piece(data)) == 2001
    assert "names that took least time are left out" in data["notes"]["timeline"]


def test_a_tree_deeper_than_pythons_stack_is_written(clock):
    with kprof.record("t", auto=False):
        for depth in range(1500):
            kprof.push_region(f"level {depth}")
        for _ in range(1500):
            clock.advance(1)
            kprof.pop_region()
    assert len(report()["timeline"]["tracks"][0]["lanes"]) == 1500


def test_names_stay_text_in_the_page_and_in_a_notebook(clock):
    record_awkward("t", clock)
    try:
        data = report()
    finally:
        kprof.pop_region()
    for names in (data["rows"], data["tree"], every_piece(data), data["memory"][0]["at_peak"]):
        assert {one["name"] for one in names} >= set(FOR_PAGES.values())
    whole = Parsed(Path("r.html").read_text())
    assert (whole.tags.count("script"), "img" in whole.tags) == (3, False)

    html = kprof.load("t").summary()._repr_html_()
    fragment = Parsed(html.encode().decode())
    assert set(fragment.tags) <= {"div", "table", "tr", "th", "td", "b", "span"}
    assert fragment.attributes == {"style", "class"}
    assert [name for name in FOR_PAGES.values() if name not in fragment.text] == []
    assert "\x1b" not in html


def test_loss_is_shown_in_both(cli):
    with kprof.record("t", auto=False, max_size="256KiB") as recording, kprof.region("outer"):
        for _ in range(30_000):
            kprof.mark("m")
    dropped = recording.summary().to_dict()["dropped_events"]
    done = cli("report", "t", "-o", "r.html")
    data = read_page("r.html")
    assert (done.returncode, "dropped" in done.stderr) == (0, True)
    assert ["Events dropped", f"{dropped:,}", True] in data["facts"]
    assert (data["summary"]["complete"], data["findings"][0]["severity"]) == (False, "error")
    assert [p["flags"] for p in every_piece(data) if p["name"] == "outer"] == [
        downsample.UNFINISHED
    ]
    assert "This trace is incomplete" in recording.summary()._repr_html_()


def test_a_part_says_what_it_is_and_goes_to_stdout_too(clock, cli):
    record_a_bit_of_everything("t", clock)
    Path("r.html").write_text(cli("report", "t", "--format", "html", "--within", "solve").stdout)
    data = read_page("r.html")
    assert [line["name"] for line in data["tree"]] == ["solve", "axpy", "dot"]
    assert all(word in data["notes"]["heading"] for word in ('Within "solve"', "whole run"))


def test_repeats_show_their_spread(cli, script):
    cli("run", "--no-auto", "--repeat", 2, "-o", "t", script("import kprof\nkprof.fence('f')"))
    data = report()
    assert [name for name, _ in data["repeats"]] == ["(wall)", "f"]
    assert "of 2" in data["notes"]["heading"]
    assert "Over the repeats" in kprof.load("t").summary()._repr_html_()


def test_an_empty_trace_says_what_to_do():
    with kprof.record("t", auto=False):
        pass
    data = report()
    assert (data["timeline"]["tracks"], "No events" in data["notes"]["tree"]) == ([], True)


def test_the_page_goes_to_no_terminal_and_over_no_trace(cli):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    ours, its = pty.openpty()
    streams = {"capture_output": False, "stdout": its, "stderr": subprocess.PIPE}
    assert_one_line_error(cli("report", "t", "--format", "html", **streams), "-o report.html")
    os.close(ours), os.close(its)
    assert_one_line_error(cli("report", "t", "-o", "no/r.html"), "does not exist")
    with pytest.raises(kprof.TraceError, match="part of a trace"):
        kprof.load("t").write_html(only_file("t"))
    assert kprof.load("t").summary().to_dict()["marks"] == [{"name": "m", "count": 1}]
