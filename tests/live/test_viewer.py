"""The live viewer's screen and keys, driven by Textual's test pilot."""

import asyncio
import functools
import re

import pytest
from rich.cells import cell_len

import kprof
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.live.app import Viewer
from support.live_viewer import AWKWARD_NAME, ManualFeed, recording_a_solver


@pytest.fixture
def run_kernel(clock):
    with recording_a_solver(clock) as run_kernel:
        yield run_kernel


def async_test(test):
    """Run an async test in an event loop. The events that it emits are on its task's track."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def screen(app):
    """Return the text on the screen."""
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def press(pilot, *keys):
    """Show the latest snapshot, press some keys, and return the text on the screen."""
    pilot.app.poll()
    await pilot.press(*keys)
    await pilot.pause()
    return screen(pilot.app)


def names(text):
    """Return the first three row names on a screen, from the top."""
    return re.findall(r"^(slow|quick|solve)(?:  | \(region)", text, re.MULTILINE)[:3]


@async_test
async def test_every_view_shows_its_content_at_80_by_24(run_kernel, clock):
    kprof.pop_region()  # a pop without a push, which causes a finding
    with kprof.region("waiting"):
        clock.advance(50)
        kprof.mark("tick")
        feed = ManualFeed()
    async with Viewer(feed).run_test(size=(80, 24)) as pilot:
        pages = [await press(pilot, key) for key in "1234567"]
    assert all("running  3.05 s  " in page and " events/s" in page for page in pages)
    assert all(re.search("s Sort .*Filter .*p Pause .*Help .*q Quit", page) for page in pages)
    kernels, tree, threads, stream, memory, findings, output = pages
    assert re.search(r"slow +4 +2.00 s +500 ms +[▁-█]+ ", kernels)
    assert re.search(r"quick +200 +1.00 s +5.00 ms +191 +95% +[▁-█]+", kernels)
    assert "fastest call 500 ms" in kernels and "█" * 80 in kernels
    assert re.search(r"solve +1 +3.00 s.*\n├ slow +4 +2.00 s.*\n└ quick +200", tree)
    assert re.search(
        r"thread \d+, task \d+.*\n  waiting +50.0 ms  region, test_viewer.py:", threads
    )
    assert re.search(r'PushRegion name = "waiting" *\n +3.050000 t\d+ +Profile name', stream)
    assert "Cuda: peak 8.00 MB, 8.00 MB alive now" in memory and "u, from solve" in memory
    assert re.search(r"8.00 MB {47}█{25}\n", memory)
    assert "Findings (1)" in findings and "unbalanced: pop_region()" in findings
    assert "only when" in output


@async_test
async def test_sorting_filtering_and_selecting(run_kernel):
    async with Viewer(ManualFeed()).run_test(size=(80, 24)) as pilot:
        assert names(await press(pilot)) == [
            "slow",
            "quick",
            "slow",
        ]  # the last is the selected row
        assert names(await press(pilot, "down")) == ["slow", "quick", "quick"]
        page = await press(pilot, "s")
        assert names(page) == ["quick", "slow", "quick"] and "by last second" in page
        page = await press(pilot, "slash", *"SLO", "enter")
        assert names(page) == ["slow", "slow"] and 'filter "SLO"' in page
        assert "Nothing matches" in await press(pilot, "slash", "q", "p", "2")
        assert names(await press(pilot, "escape", "r")) == ["solve", "quick", "slow"]
        page = await press(pilot, "tab", "slash", *"qui", "enter")
        assert "└ quick" in page and "solve" in page and "slow" not in page
        assert "choose a view" in await press(pilot, "question_mark")
        assert "choose a view" not in await press(pilot, "q")
        assert pilot.app.is_running


@async_test
async def test_pause_holds_the_display_and_loses_nothing(run_kernel):
    feed = ManualFeed()
    async with Viewer(feed).run_test(size=(80, 24)) as pilot:
        await press(pilot, "p")
        run_kernel("slow", 3, 500)
        feed.read()
        page = await press(pilot)
        assert "display paused" in page and re.search(r"slow +4 ", page)
        await press(pilot, "p")
        assert re.search(r"slow +7 ", await press(pilot))


@async_test
async def test_the_last_snapshot_stays_when_the_program_ends(clock):
    with kprof.record("t", auto=False, max_size="16K"):
        feed = ManualFeed()
        for _ in range(1000):
            kprof.fence()
    async with Viewer(feed, owns_program=True).run_test(size=(80, 24)) as pilot:
        assert "No numba function" in await press(pilot)
        assert "The program is still running" in await press(pilot, "q")
        feed.read()
        page = await press(pilot)
        assert re.search(r"finished .* [\d,]+ events dropped", page) and "still running" not in page
        await pilot.press("q")
    assert pilot.app.return_value == "leave"


@pytest.mark.parametrize(("key", "choice"), [("q", "leave"), ("i", "interrupt")])
@async_test
async def test_quitting_asks_what_to_do_with_the_program(run_kernel, key, choice):
    async with Viewer(ManualFeed(), owns_program=True).run_test(size=(80, 24)) as pilot:
        assert "The program runs on" in await press(pilot, "ctrl+c")
        assert "The program runs on" not in await press(pilot, "escape")
        await pilot.press("q", key)
    assert pilot.app.return_value == choice


@async_test
async def test_a_resize_keeps_the_selection_in_sight(run_kernel):
    for number in range(60):
        run_kernel(f"kernel {number:02}", 1, 60 - number)
    async with Viewer(ManualFeed()).run_test(size=(120, 50)) as pilot:
        await press(pilot, "end")
        for size in ((10, 3), (60, 12), (80, 24)):
            await pilot.resize_terminal(*size)
            page = await press(pilot)
            assert len(page.splitlines()) == size[1]
        assert "kernel 59  " in page and "kernel 00" not in page and "51-62 of 62" in page


@async_test
async def test_names_are_escaped_in_every_view(run_kernel):
    with kprof.region(AWKWARD_NAME), kprof.kernel(AWKWARD_NAME):
        detailed_events.emit_allocation(AllocDescriptor(AWKWARD_NAME, AWKWARD_NAME, 1, 10**9))
        feed = ManualFeed()
    async with Viewer(feed).run_test(size=(200, 40)) as pilot:
        for key in "12345":
            page = await press(pilot, key)
            assert "a[i] [/x] [b]" in page and "\\n\\x1b[31m 求解 🚀 \\ud800" in page
            assert "\x1b" not in page
            assert {cell_len(line) for line in page.splitlines()} == {200}


@async_test
async def test_no_color_leaves_the_terminals_own_colours(run_kernel, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with Viewer(ManualFeed()).run_test(size=(80, 24)) as pilot:
        await press(pilot)
        styles = [s.style for line in pilot.app.screen._compositor.render_strips() for s in line]
    colours = {colour for style in filter(None, styles) for colour in (style.color, style.bgcolor)}
    assert all(colour.is_default for colour in filter(None, colours))
