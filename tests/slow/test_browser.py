"""The HTML report in headless Chromium, with the network off."""

import random
from pathlib import Path

import pytest

import kprof
from kprof.common import units
from support import forged
from support.awkward import FOR_PAGES
from support.browser_helpers import cells, column, pixel, point, press_button, text, window_ms
from support.export_helpers import allocate
from support.forged_samples import typical
from support.helpers import MS
from support.new_columns import new_columns, record_for_new_columns
from support.pages import record_awkward_names, record_every_kind_of_track

pytestmark = pytest.mark.slow


@pytest.fixture
def show(chromium):
    """A function that opens the report of trace "t". It must cause no error and no request."""

    def show(**options):
        kprof.load("t").write_html("r.html")
        chromium.open("r.html", **options)
        return chromium

    yield show
    assert (chromium.errors, chromium.requests) == ([], [Path("r.html").resolve().as_uri()])


@pytest.fixture
def page(show, clock):
    record_every_kind_of_track("t", clock)
    return show(height=1400)


def test_the_table_and_the_tree_have_the_numbers_of_the_json(page):
    rows = kprof.load("t").summary().to_dict()["rows"]
    for title, key, formatter in [
        ("Name", "name", str),
        ("Calls", "calls", str),
        ("Total", "total_ns", units.duration),
        ("Self", "self_ns", units.duration),
        ("Median", "p50_ns", units.duration),
        ("Device", "device_ns", units.duration),
        ("Of wall", "share", units.percent),
    ]:
        assert column(page, title) == [formatter(row[key]) for row in rows]
    assert column(page, "GB/s")[column(page, "Name").index("axpy")] == "1.00"
    assert cells(page, "#tree-rows")[:2] == [
        ["solve", "1", "60.0 ms", "10.0 ms", "60.0%"],
        ["axpy", "3", "30.0 ms", "30.0 ms", "30.0%"],
    ]
    assert ["grid", "solve", "8.39 MB", "100.0%"] in cells(page, "#memory")


def test_numbers_are_written_as_in_the_text_report(page):
    generator = random.Random(1)
    numbers = [0, 999, 1125, 1375, 9995, 12250, 100500, 999499, 999500, 10**12, 10**13]
    numbers += [int(10 ** generator.uniform(0, 14)) for _ in range(2000)]
    shares = [number / 16000 for number in range(0, 200_000, 37)]
    assert page(f"{numbers}.map(duration)") == list(map(units.duration, numbers))
    assert page(f"{numbers}.map(size)") == list(map(units.size, numbers))
    assert page(f"{shares}.map(percent)") == list(map(units.percent, shares))
    assert page(f"{shares}.map(rate)") == [units.rate(share, "").strip() for share in shares]


def test_the_table_sorts_and_filters_and_the_tree_collapses(page):
    press_button(page, "Calls")
    assert column(page, "Name")[0] == "axpy"
    press_button(page, "Name")
    ascending = column(page, "Name")
    assert ascending == sorted(ascending, key=str.lower)
    page.press("Enter")
    assert column(page, "Name") == ascending[::-1]
    page("byId('table-filter').focus()")
    page.press(*"XP")
    assert (column(page, "Name"), text(page, "table-count")) == (["axpy"], "1 of 8 rows")

    page("byId('node-0').focus()")
    page.press("Enter")
    assert cells(page, "#tree-rows")[1][0] == "write"
    page.press("Enter")
    assert cells(page, "#tree-rows")[1][0] == "axpy"


def test_spans_are_painted_where_they_lie_and_a_tooltip_names_them(page):
    colours = page("['axpy', 'dot'].map((name) => [...colourOf({name, kind: 'for'}), 255])")
    assert [pixel(page, ms, 2) for ms in (33, 53, 65)] == [*colours, [0, 0, 0, 0]]
    page.mouse("Moved", *point(page, 33, 2))
    assert text(page, "tip").splitlines()[:3] == ["axpy", "15 ms", "from 25 ms to 40 ms"]
    page.mouse("Moved", *point(page, 65, 2))
    assert page("byId('tip').hidden")
    x, _ = point(page, 33, 0)
    page.mouse("Moved", x, page("byId('levels').getBoundingClientRect().top + 20"))
    assert "8.39 MB" in text(page, "tip")


def test_ctrl_and_the_wheel_zoom_about_the_pointer_and_a_drag_pans(page):
    x, y = map(round, point(page, 50, 1))
    page.mouse("Wheel", x, y, deltaX=0, deltaY=-300, modifiers=2)  # with Ctrl
    start, end = window_ms(page)
    assert end - start < 70
    assert point(page, 50, 1)[0] == pytest.approx(x, abs=4)

    page.mouse("Pressed", x, y, button="left", clickCount=1)
    page.mouse("Moved", x - 200, y, button="left", buttons=1)
    page.mouse("Released", x - 200, y, button="left", clickCount=1)
    assert point(page, 50, 1)[0] == pytest.approx(x - 200, abs=4)
    assert text(page, "selected") == ""

    for count in (1, 2):
        page.click_at(*point(page, 50, 2), count)
    assert window_ms(page) == [38, 62]


def test_the_keyboard_reaches_the_timeline_and_every_span(page):
    for _ in range(20):
        if page("document.activeElement.id") != "plot":
            page.press("Tab")
    page.press("+")
    assert window_ms(page) == [25, 75]
    page.press("ArrowRight")
    assert window_ms(page) == [35, 85]
    page.press("0", "ArrowDown", "ArrowDown", "p", "ArrowDown", "n", "Enter")
    assert text(page, "selected").startswith("axpy · 10 ms · from 15 ms")
    assert window_ms(page) == [14, 26]
    page.press(*"+" * 40)
    assert page("view.to - view.from") == 20


def test_clicking_a_name_selects_its_longest_span(page):
    press_button(page, "axpy")
    assert text(page, "selected").startswith("axpy · 15 ms")
    assert pixel(page, 18, 2)[3] == 255 > 64 > pixel(page, 53, 2)[3]
    page("byId('find').select()")
    page.press(*"DO", "Enter")
    assert window_ms(page) == [38, 62]


def test_light_and_dark_follow_the_system_and_the_button(page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page(background)
    page.open("r.html", scheme="dark")
    assert page(background) != light
    page("byId('theme').click()")
    assert page(background) == light


def test_the_content_security_policy_blocks_other_scripts(page):
    page("document.body.append(el('script', null, 'window.ran = 1'))")
    assert page("window.ran") is None
    assert "Content Security Policy" in page.errors[0]["text"]
    page.open("r.html")


def test_names_are_escaped_and_fit_a_narrow_window(show, clock):
    record_awkward_names("t", clock)
    page = show(width=360)
    kprof.pop_region()
    assert set(column(page, "Name")) >= set(FOR_PAGES.values())
    assert "<b>never popped</b>\\x1b" in text(page, "findings")
    titles = page("view.lanes.lanes.map((lane) => view.describe({lane, bar: lane.first})[0])")
    assert set(titles) >= set(FOR_PAGES.values())
    assert page("[window.ran, document.images.length]") == [None, 0]
    assert page("document.documentElement.scrollWidth") <= 360


def test_without_scripts_the_summary_is_still_there(page):
    page.open("r.html", scripts=False)
    assert "solve\t1\t60.0 ms" in page("document.body.innerText")


def test_dropped_events_are_shown_in_the_heading(show):
    with kprof.record("t", auto=False, max_size="48KiB"):
        for _ in range(5000):
            kprof.mark("m")
    heading = show()("document.querySelector('header').innerText")
    assert "This trace is incomplete" in heading and "Events dropped" in heading


def test_sampled_functions_are_listed_under_their_region(show, cli, script):
    source = "import kprof, time\ndef dawdle(): time.sleep(0.2)\nwith kprof.region('r'): dawdle()"
    cli("run", "--sample", "-o", "t", script(source))
    page = show()
    groups = kprof.load("t").summary().to_dict()["samples"]
    (group,) = [group for group in groups if group["region"]]
    (function,) = [entry for entry in group["functions"] if entry["name"] == "dawdle"]
    (row,) = [row for row in cells(page, "#samples") if row[0].startswith("dawdlescript.py:2")]
    assert row[1:3] == [units.duration(function[key]) for key in ("total_ns", "self_ns")]


def test_tiny_blocks_are_hidden_until_a_button_is_pressed(show):
    with kprof.record("t", auto=False):
        for index, size in enumerate((10**7, 100, 200)):
            allocate(size, 64 * (index + 1), name=f"block {index}")
    page = show()

    def sizes():
        return [row[2] for row in cells(page, "#memory .panel:has(canvas) tbody") if len(row) > 1]

    assert sizes() == ["10.0 MB"]
    press_button(page, "Show 2 more, each under 0.1%")
    assert sizes() == ["10.0 MB", "200 B", "100 B"]


def test_ranks_get_a_table_of_their_own(show, clock, monkeypatch):
    for rank, ms in enumerate((10, 30)):
        monkeypatch.setenv("RANK", str(rank))
        with kprof.record("t", auto=False), kprof.kernel("<k>"):
            clock.advance(ms)
    assert cells(show(), "#ranks tbody") == [["<k>", "10.0 ms", "20.0 ms", "30.0 ms", "1", "50.0%"]]


def test_new_columns_are_formatted_by_their_units_and_sort(show, clock):
    record_for_new_columns("t", clock)
    with new_columns():
        page = show()
    assert column(page, "Name") == ["solve", "slow", "quick", "plain"]
    assert column(page, "CPU") == ["9.00 ms", "1.00 ms", "2.00 ms", "-"]
    assert column(page, "Cycles") == ["-", "3,000", "45,000,000", "-"]
    assert column(page, "Disk reads") == ["5.00 MB", "-", "-", "-"]
    assert "Never recorded" not in cells(page, "#table thead")[0]
    press_button(page, "CPU")
    assert column(page, "Name") == ["solve", "quick", "slow", "plain"]


def test_an_empty_trace_opens(show):
    with kprof.record("t", auto=False):
        pass
    assert "No events were recorded" in show()("document.body.innerText")


def test_ten_million_spans_fit_in_ten_megabytes_with_exact_counts(show):
    tiny = kprof.kernel("tiny")(lambda: None)
    with kprof.record("t", auto=False) as recording, kprof.region("all"):
        for _ in range(10**7 - 1):
            tiny()
    page = show()
    assert Path("r.html").stat().st_size < 10**7
    assert page("view.lanes.count.reduce((a, b) => a + b)") == 10**7
    assert page("view.lanes.length[0]") == recording.summary().to_dict()["rows"][0]["total_ns"]
    page("view.select({lane: view.lanes.lanes[1], bar: view.lanes.count.findIndex((n) => n > 1)})")
    assert " × tiny · merged" in text(page, "selected")  # noqa: RUF001
    assert "merged into striped blocks" in text(page, "timeline-note")


def test_very_many_names_and_tracks_fit_too(show, clock):
    generator = random.Random(1)
    with kprof.record("t", auto=False):
        for _ in range(30_000):
            name = generator.randbytes(100).hex()
            with kprof.Section(name), kprof.region(name):
                clock.advance(ns=generator.randrange(10**9))
    page = show()
    assert Path("r.html").stat().st_size < 10**7
    assert page("view.lanes.count.reduce((a, b) => a + b)") == 60_000
    assert page("document.querySelectorAll('tr').length") < 500
    assert "would not fit" in text(page, "table")
    page("view.scroller.scrollTop = 1e9")
    page.settle()
    assert "more sections" in page(
        "view.hitTest(600, view.canvas.clientHeight - 15).lane.track.name"
    )


@pytest.mark.parametrize("source", [False, True])
def test_the_hottest_lines_have_their_source_only_if_asked(chromium, source):
    typical("t")
    kprof.load("t").write_html("r.html", source=source)
    chromium.open("r.html")
    hottest, [details], *_ = cells(chromium, "#lines tbody")
    assert hottest == ["app.py:3solve", "200 ms", "200 ms", "40.0%"]
    assert details == "b = a @ a" * source + "100% dgemm (OpenBLAS)"
    assert ("--source" in text(chromium, "lines-note")) != source
    assert chromium.errors == []


def test_a_narrow_window_hides_no_part_of_a_number(show, clock):
    with kprof.record("t", auto=False), kprof.kernel("assemble the matrix " * 4 + "123456 4.19 MB"):
        allocate(4_190_000, 1, name="deep/" * 30 + "construct.py:1389")
        clock.advance(5)
    page = show(width=420)
    # An ellipsis hides an inline block whole. A name that wraps is all inside its cell.
    numbers = """[...document.querySelectorAll("#table .number, #memory .number")].map((box) => [
        box.textContent,
        getComputedStyle(box).display,
        box.getBoundingClientRect().right <= box.closest('td').getBoundingClientRect().right,
    ])"""
    boxes = {text: tuple(rest) for text, *rest in page(numbers)}
    assert boxes[":1389"] == ("inline-block", True)
    assert boxes["123456"][0] == boxes["4.19 MB"][0] == "inline-block"
    drawn = page("""(() => {
        const texts = new Set();
        const context = {
            font: "test",
            measureText: (text) => ({ width: 7 * text.length }),
            fillText: (text) => texts.add(text),
        };
        for (let px = 0; px < 200; px++) drawTruncated(context, "step 1234 4.19 MB", 0, 0, px);
        return [...texts];
    })()""")
    numbers_drawn = {text.removeprefix("step").strip(" …") for text in drawn if "step" in text}
    assert numbers_drawn == {"", "1234", "1234 4.19 MB"}


def test_a_folded_run_opens_at_what_is_left_of_its_timeline_and_has_histories(show):
    file = forged.File("t", 100, max_size=128 << 10)
    for call in range(4000):
        file.span(forged.label("step"), MS if call < 3000 else 3 * MS)
    file.end()
    from_ms = kprof.load("t").summary().to_dict()["folding"]["timeline_from_ns"] / MS
    page = show()
    assert window_ms(page) == [from_ms, 6000] and from_ms > 1000
    assert "The timeline is whole only after" in text(page, "timeline-note")
    [[name, _, first, last]] = cells(page, "#history tbody")
    assert "slowest: 3.00 ms at 3.00 s" in name
    heights = page("[...document.querySelectorAll('.chart i')].map((bar) => bar.style.height)")
    assert (heights[0][:4], heights[-1], first, last) == ("33.3", "100%", "1.00 ms", "3.00 ms")
    press_button(page, "Whole run")
    assert pixel(page, 900, 0)[3] == 255  # shaded, where it would be transparent
