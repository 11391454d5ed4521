"""The live viewer's Lines view, on made-up samples."""

import asyncio
import dataclasses
import re

import pytest
from rich.cells import cell_len

from kprof.live.app import Viewer
from kprof.live.plain import describe
from kprof.live.views import LinesView
from kprof.report.canvas import Canvas
from support.live_viewer import ManualFeed, recording_a_solver
from support.sampled_summary import PATH, with_samples


@pytest.fixture
def feed(clock):
    with recording_a_solver(clock):
        feed = ManualFeed()
    feed.snapshot = dataclasses.replace(feed.snapshot, summary=with_samples(feed.snapshot.summary))
    return feed


def line_numbers(text):
    return list(map(int, re.findall(r"model\.py:(\d+)", text)))


def test_enter_on_a_kernel_opens_its_lines_and_escape_shows_them_all(feed):
    async def screens(*key_groups):
        async with Viewer(feed).run_test(size=(80, 24)) as pilot:
            for keys in key_groups:
                await pilot.press(*keys)
                await pilot.pause()
                yield "\n".join(s.text for s in pilot.app.screen._compositor.render_strips())

    async def collect():
        return [text async for text in screens(["down", "enter"], ["escape"], ["s", "s"])]

    of_kernel, everything, by_waiting = asyncio.run(collect())
    assert line_numbers(of_kernel) == [15, 14] and 'filter "quick"' in of_kernel
    assert line_numbers(everything) == [6, 15, 14, 7] and "90% dgemm (OpenBLAS)" in everything
    assert "7 Output" in everything and "8 Lines" in everything
    assert line_numbers(by_waiting)[0] == 7 and "700 ms" in by_waiting


@pytest.mark.parametrize(("query", "numbers"), [("DGEMM", [6]), ("norm", [15, 14]), ("+=", [15])])
def test_the_filter_searches_source_functions_and_native_names(feed, query, numbers):
    view, canvas = LinesView(), Canvas()
    view.filter = query
    view.draw(feed.snapshot, canvas, 20)
    assert line_numbers(canvas.plain()) == numbers


@pytest.mark.parametrize(("width", "height"), [(40, 3), (80, 10), (200, 50)])
def test_it_fits_the_screen_and_scrolls_to_the_selection(feed, width, height):
    view, canvas = LinesView(), Canvas(width, "ascii")
    view.move(99)
    view.draw(feed.snapshot, canvas, height)
    lines = canvas.plain().splitlines()
    assert len(lines) <= height and max(map(cell_len, lines)) <= width
    assert line_numbers(canvas.plain())[-1] == 7


def test_a_line_in_a_compiled_loop_has_its_verdict_and_its_reason(feed):
    loop = {"file": PATH, "line": 14, "function": "norm", "lines": [14, 15], "callee": None}
    loop |= {"vector": False, "self_ns": 400, "vector_ns": 0, "reasons": ["sum"]}
    summary = feed.snapshot.summary | {"compiled_loops": [loop]}
    view, canvas = LinesView(), Canvas(80)
    view.move(1)
    view.draw(dataclasses.replace(feed.snapshot, summary=summary), canvas, 20)
    assert re.findall(r"scalar  \S*model\.py:(\d+)", canvas.plain()) == ["15", "14"]
    assert "scalar loop: its sum may not be reordered" in canvas.plain()


def test_a_plain_status_line_names_the_hottest_line(feed):
    assert describe(feed.snapshot, Canvas()).endswith(
        "; hottest line: model.py:6, 50.0% of the CPU time"
    )
