"""The viewer's screen and keys, through Textual's pilot."""

import asyncio
import functools
import re
from pathlib import Path

import pytest
from rich.cells import cell_len

import kprof
from kprof.analysis.live.follow import LiveAnalysis
from kprof.core import detailed_events
from kprof.events import AllocDescriptor
from kprof.live.app import Viewer
from kprof.live.views import VIEWS
from kprof.live.views.output import OutputView
from kprof.live.views.view import FAR
from kprof.report.canvas import Canvas

ODD = 'a[i] [/x] [b]"q"\n\x1b[31m 求解 🚀 \ud800'


class Source:
    """A feed that reads only when it is told to."""

    error = None

    def __init__(self):
        self.watch = LiveAnalysis("t")
        self.step()

    def step(self):
        self.watch.read()
        self.picture = self.watch.picture()


def piloted(test):
    """Run an async test. It is the task's track that its events are on."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def press(pilot, *keys):
    pilot.app.poll()
    await pilot.press(*keys)
    await pilot.pause()
    return screen(pilot.app)


def names(text):
    return re.findall(r"^(slow|quick|solve)(?:  | \(region)", text, re.MULTILINE)[:3]


@pytest.fixture
def work(clock):
    def work(name, calls, ms):
        for _ in range(calls):
            with kprof.kernel(name):
                clock.advance(ms)

    with kprof.record("t", auto=False):
        with kprof.region("solve"):
            work("slow", 4, 500)
            detailed_events.allocated(AllocDescriptor("Cuda", "u", 64, 8_000_000))
            work("quick", 200, 5)
        yield work


@piloted
async def test_every_view_shows_its_part_at_80_by_24(work, clock):
    kprof.pop_region()  # a stray one, for a finding
    with kprof.region("waiting"):
        clock.advance(50)
        kprof.mark("tick")
        source = Source()
    async with Viewer(source).run_test(size=(80, 24)) as pilot:
        pages = [await press(pilot, key) for key in "1234567"]
    assert all("running  3.05 s  " in page and " events/s" in page for page in pages)
    assert all(re.search("s Sort .*Filter .*p Pause .*Help .*q Quit", page) for page in pages)
    kernels, tree, threads, stream, memory, findings, output = pages
    assert re.search(r"slow +4 +2.00 s +500 ms +[▁-█]+ ", kernels)
    assert re.search(r"quick +200 +1.00 s +5.00 ms +191 +95% +[▁-█]+", kernels)
    assert "min 500 ms" in kernels and "█" * 80 in kernels
    assert re.search(r"solve +1 +3.00 s.*\n├ slow +4 +2.00 s.*\n└ quick +200", tree)
    assert re.search(
        r"thread \d+, task \d+.*\n  waiting +50.0 ms  region, test_viewer.py:", threads
    )
    assert re.search(r'PushRegion name = "waiting" *\n +3.050000 t\d+ +Profile name', stream)
    assert "Cuda: peak 8.00 MB, 8.00 MB alive now" in memory and "u, from solve" in memory
    assert re.search(r"8.00 MB {47}█{25}\n", memory)
    assert "Findings (1)" in findings and "unbalanced: pop_region()" in findings
    assert "only when" in output


@piloted
async def test_the_stream_is_coloured_by_kind_and_indented_by_nesting(work):
    with kprof.region("outer"), kprof.kernel("k"):
        kprof.fence()
    canvas, view = Canvas(), VIEWS[3]()
    view.draw(Source().picture, canvas, 6)
    shown = [(len(line[1][0]), *line[2]) for line in canvas.lines]
    assert [(indent - shown[0][0], kind, colour) for indent, kind, colour in shown] == [
        (0, "PushRegion", "cyan"),
        (2, "BeginParallelFor", "green"),
        (4, "BeginFence", "red"),
        (4, "EndFence", "red"),
        (2, "EndParallelFor", "green"),
        (0, "PopRegion", "cyan"),
    ]


@piloted
async def test_sorting_filtering_and_selecting(work):
    async with Viewer(Source()).run_test(size=(80, 24)) as pilot:
        assert names(await press(pilot)) == ["slow", "quick", "slow"]  # the last is the histogram's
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


@piloted
async def test_pause_holds_the_display_and_loses_nothing(work):
    source = Source()
    async with Viewer(source).run_test(size=(80, 24)) as pilot:
        await press(pilot, "p")
        work("slow", 3, 500)
        source.step()
        page = await press(pilot)
        assert "display paused" in page and re.search(r"slow +4 ", page)
        await press(pilot, "p")
        assert re.search(r"slow +7 ", await press(pilot))


@piloted
async def test_the_last_picture_stays_when_the_program_ends(clock):
    with kprof.record("t", auto=False, max_size="16K"):
        source = Source()
        for _ in range(1000):
            kprof.fence()
    async with Viewer(source, owns_program=True).run_test(size=(80, 24)) as pilot:
        assert "No numba function" in await press(pilot)
        assert "The program is still running" in await press(pilot, "q")
        source.step()
        page = await press(pilot)
        assert re.search(r"finished .* [\d,]+ events dropped", page) and "still running" not in page
        await pilot.press("q")
    assert pilot.app.return_value == "leave"


@pytest.mark.parametrize(("key", "choice"), [("q", "leave"), ("i", "interrupt")])
@piloted
async def test_quitting_asks_what_is_to_happen_to_the_program(work, key, choice):
    async with Viewer(Source(), owns_program=True).run_test(size=(80, 24)) as pilot:
        assert "The program runs on" in await press(pilot, "ctrl+c")
        assert "The program runs on" not in await press(pilot, "escape")
        await pilot.press("q", key)
    assert pilot.app.return_value == choice


@piloted
async def test_a_resize_keeps_the_selection_in_sight(work):
    for number in range(60):
        work(f"kernel {number:02}", 1, 60 - number)
    async with Viewer(Source()).run_test(size=(120, 50)) as pilot:
        await press(pilot, "end")
        for size in ((10, 3), (60, 12), (80, 24)):
            await pilot.resize_terminal(*size)
            page = await press(pilot)
            assert len(page.splitlines()) == size[1]
        assert "kernel 59  " in page and "kernel 00" not in page and "51-62 of 62" in page


@piloted
async def test_users_text_stays_text(work):
    with kprof.region(ODD), kprof.kernel(ODD):
        detailed_events.allocated(AllocDescriptor(ODD, ODD, 1, 10**9))
        source = Source()
    async with Viewer(source).run_test(size=(200, 40)) as pilot:
        for key in "12345":
            page = await press(pilot, key)
            assert "a[i] [/x] [b]" in page and "\\n\\x1b[31m 求解 🚀 \\ud800" in page
            assert "\x1b" not in page
            assert {cell_len(line) for line in page.splitlines()} == {200}


@piloted
async def test_no_color_leaves_the_terminals_own_colours(work, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with Viewer(Source()).run_test(size=(80, 24)) as pilot:
        await press(pilot)
        styles = [s.style for line in pilot.app.screen._compositor.render_strips() for s in line]
    colours = {colour for style in filter(None, styles) for colour in (style.color, style.bgcolor)}
    assert all(colour.is_default for colour in filter(None, colours))


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_fits_any_size_and_encoding(work, view):
    with kprof.region(ODD), kprof.kernel(ODD):
        picture = Source().picture
    for width, height in ((20, 1), (33, 4), (80, 20), (250, 70)):
        for lines in (0, FAR, -3, -FAR):
            canvas, page = Canvas(width, "ascii"), view()
            page.draw(picture, Canvas(width), height)
            page.move(lines)
            page.draw(picture, canvas, height)
            assert canvas.plain().isascii() and canvas.lines
            assert len(canvas.lines) <= max(height, 10)


def test_all_of_the_output_can_be_paged_through(work):
    lines = [f"line {number}" for number in range(5000)]
    ending = "\x1b[1mbold\x1b[0m\ttab \x07\n10%\r50%\r" + "x" * 45 + "\nprompt: "
    Path("log").write_bytes(("\n".join(lines) + "\n" + ending).encode() + b"\xff")
    picture = Source().picture
    picture = type(picture)(**vars(picture) | {"output": ("log", Path("log").stat().st_size)})
    view = OutputView()

    def page(move=0):
        view.move(move)
        view.draw(picture, canvas := Canvas(40), 5)
        return canvas.plain().splitlines()

    last = ["line 4999", "bold    tab \\x07", "x" * 40, "x" * 5, "prompt: \\xff"]
    assert page() == last
    assert page(-1000) == lines[3999:4004]
    assert page(2) == lines[4001:4006]
    assert page(-FAR) == lines[:5]
    assert (page(9999), view.position) == (last, "")
    view.filter = "e 123"
    assert page() == lines[1235:1240]
