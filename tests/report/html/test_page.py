"""The data in the HTML report. slow/test_browser.py checks how a browser displays it."""

import asyncio
import itertools
import random
from html.parser import HTMLParser
from pathlib import Path

import pytest

import kprof
from kprof import events as ev
from kprof.analysis.timeline import downsample
from kprof.core import detailed_events
from kprof.report.html import page
from support.awkward import FOR_PAGES
from support.helpers import MS, assert_one_line_error, only_file
from support.pages import (
    MIB,
    all_bars,
    page_data,
    read_page,
    record_awkward_names,
    record_every_kind_of_track,
)


class ParsedHtml(HTMLParser):
    """The tags, attribute names and text of some HTML."""

    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.attributes = set()
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def test_a_small_trace_is_exact_with_a_track_of_each_kind(clock):
    record_every_kind_of_track("t", clock)
    data = page_data()

    def in_ms(bar):
        return bar["name"], bar["start"] / MS, bar["length"] / MS

    tracks = [
        (
            track["name"].split()[0],
            [list(map(in_ms, lane)) for lane in track["lanes"]],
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
    record_every_kind_of_track("t", clock)
    for page_row, row in zip(
        page_data()["rows"], kprof.load("t").summary().to_dict()["rows"], strict=True
    ):
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        assert page_row.items() >= (numbers | {"name": row["name"]}).items()


def test_the_memory_plot_follows_the_live_bytes_and_keeps_a_brief_peak(clock):
    with kprof.record("t", auto=False):
        for address, mib, held_ns, free_ms in ((1, 8, 30 * MS, 30), (2, 64, 1, 4000)):
            block = ev.AllocDescriptor("Host", "a", address, mib * MIB)
            token = detailed_events.emit_allocation(block)
            clock.advance(ns=held_ns)
            detailed_events.emit_deallocation(block, token)
            clock.advance(free_ms)
    (memory,) = page_data()["memory"]
    levels = [memory["levels"][ms * MS // memory["step_ns"]] / MIB for ms in (15, 45, 60, 70, 4000)]
    assert levels == [8, 0, 64, 0, 0]


def test_in_a_large_trace_counts_are_right_and_long_spans_exact(clock, monkeypatch):
    monkeypatch.setattr(page, "MAX_BARS", 400)
    origin = clock.ns
    long_spans = []
    with kprof.record("t", auto=False):
        for number in range(20_000):
            length = 3 * MS + number if number % 4000 == 7 else 100 + number % 50
            if length > MS:
                long_spans.append(("slow", clock.ns - origin, length))
            with kprof.kernel("slow" if length > MS else "fast"):
                clock.advance(ns=length)
            clock.advance(ns=900)
    data = page_data()
    bars = all_bars(data)
    assert 100 < len(bars) <= 400
    assert [
        (bar["name"], bar["start"], bar["length"]) for bar in bars if bar["length"] > MS
    ] == long_spans
    assert sum(bar["count"] for bar in bars) == 20_000
    busy_ns = sum(bar["busy"] if bar["count"] > 1 else bar["length"] for bar in bars)
    assert busy_ns == sum(row["total_ns"] for row in data["rows"])
    assert "of the 20,000 spans and marks are merged" in data["notes"]["timeline"]


def test_too_many_tracks_are_pooled_and_the_busiest_are_kept(clock, monkeypatch):
    monkeypatch.setattr(page, "MAX_LANES", 10)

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
    data = page_data()
    *kept, pool = data["timeline"]["tracks"]
    assert (len(kept), pool["name"]) == (10, "291 more tasks")
    assert {"slow", "on the thread"} < {track["lanes"][0][0]["name"] for track in kept}
    assert sum(bar["count"] for bar in all_bars(data)) == 301
    (lane,) = pool["lanes"]
    assert all(a["start"] + a["length"] <= b["start"] for a, b in itertools.pairwise(lane))
    assert "291 least busy tracks" in data["notes"]["timeline"]


def test_incompressible_data_is_cut_until_it_fits_and_the_page_says_so(clock, monkeypatch):
    monkeypatch.setattr(page, "MAX_SUMMARY_BYTES", 60_000)
    monkeypatch.setattr(page, "MAX_TIMELINE_BYTES", 10_000)
    monkeypatch.setattr(page, "MAX_ROWS", 800)
    generator = random.Random(1)
    with kprof.record("t", auto=False):
        for _ in range(2000):
            with kprof.region(generator.randbytes(200).hex()):
                clock.advance(ns=generator.randrange(10**9))
        with kprof.region("longest"):
            clock.advance(10**4)
    data = page_data()
    assert Path("r.html").stat().st_size < 70_000 + 200_000
    assert (data["rows"][0]["name"], all_bars(data)[-1]["name"]) == ("longest", "longest")
    assert len(data["rows"]) + data["left_out"]["rows"] == 2001 > len(data["rows"])
    assert sum(line["total_ns"] for line in data["tree"]) == data["summary"]["wall_ns"]
    assert sum(bar["count"] for bar in all_bars(data)) == 2001
    assert "names that took least time are left out" in data["notes"]["timeline"]


def test_a_tree_deeper_than_pythons_stack_is_written(clock):
    with kprof.record("t", auto=False):
        for depth in range(1500):
            kprof.push_region(f"level {depth}")
        for _ in range(1500):
            clock.advance(1)
            kprof.pop_region()
    assert len(page_data()["timeline"]["tracks"][0]["lanes"]) == 1500


def test_names_are_escaped_in_the_page_and_in_a_notebook(clock):
    record_awkward_names("t", clock)
    try:
        data = page_data()
    finally:
        kprof.pop_region()
    for entries in (data["rows"], data["tree"], all_bars(data), data["memory"][0]["at_peak"]):
        assert {entry["name"] for entry in entries} >= set(FOR_PAGES.values())
    document = ParsedHtml(Path("r.html").read_text())
    assert (document.tags.count("script"), "img" in document.tags) == (5, False)

    html = kprof.load("t").summary()._repr_html_()
    fragment = ParsedHtml(html.encode().decode())
    own_tags = {"div", "table", "tr", "th", "td", "b", "span", "details", "summary"}
    assert set(fragment.tags) <= own_tags
    assert fragment.attributes == {"style", "class"}
    assert [name for name in FOR_PAGES.values() if name not in fragment.text] == []
    assert "\x1b" not in html


def test_dropped_events_are_shown_in_the_page_and_in_a_notebook(run_main):
    with kprof.record("t", auto=False, max_size="48KiB") as recording, kprof.region("outer"):
        for _ in range(5000):
            kprof.mark("m")
    dropped = recording.summary().to_dict()["dropped_events"]
    done = run_main("report", "t", "-o", "r.html")
    data = read_page("r.html")
    assert (done.returncode, "dropped" in done.stderr) == (0, True)
    assert ["Events dropped", f"{dropped:,}", True] in data["headlines"]
    assert (data["summary"]["complete"], data["findings"][0]["severity"]) == (False, "error")
    assert [bar["flags"] for bar in all_bars(data) if bar["name"] == "outer"] == [
        downsample.UNFINISHED
    ]
    assert "This trace is incomplete" in recording.summary()._repr_html_()


def test_a_filtered_page_describes_its_filter_and_can_go_to_stdout(clock, run_main):
    record_every_kind_of_track("t", clock)
    Path("r.html").write_text(
        run_main("report", "t", "--format", "html", "--within", "solve").stdout
    )
    data = read_page("r.html")
    assert [line["name"] for line in data["tree"]] == ["solve", "axpy", "dot"]
    assert all(word in data["notes"]["heading"] for word in ('Within "solve"', "whole run"))


def test_an_empty_trace_says_what_to_do():
    with kprof.record("t", auto=False):
        pass
    data = page_data()
    assert (data["timeline"]["tracks"], "No events" in data["notes"]["tree"]) == ([], True)


def test_the_page_is_not_written_to_a_missing_folder_or_over_a_trace(run_main):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    assert_one_line_error(run_main("report", "t", "-o", "no/r.html"), "does not exist")
    with pytest.raises(kprof.TraceError, match="part of a trace"):
        kprof.load("t").write_html(only_file("t"))
    assert kprof.load("t").summary().to_dict()["marks"] == [{"name": "m", "count": 1}]
