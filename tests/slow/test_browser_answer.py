"""The page's findings, lines, flame graph, source and histories, in headless Chromium."""

import pytest

import kprof
from kprof.tracefile import layout as fmt
from support import forged
from support.awkward import FOR_PAGES
from support.forged_samples import SampledFile, own, typical, with_a_finding
from support.helpers import MS

pytestmark = pytest.mark.slow


def write_awkward(folder):
    """Write awkward names and source, a recursion, 400 narrow frames, and a kernel that slows."""
    file = SampledFile(folder)
    names = [name for name in FOR_PAGES if "\ud800" not in name]
    code = ["pass"] * 400 + [name.replace("\n", "") for name in names]
    file.source("</script>.py", "\n".join(code))
    for line, name in enumerate(names, 401):
        file.sample([own(name, line, "</script>.py")], count=50)
    file.sample([own("fib", 7 + depth % 2, "fib.py") for depth in range(256)], count=50)
    for number in range(400):
        file.sample([own("many", 1, "fib.py"), own(f"narrow{number}", 2, "fib.py")])
    for call in range(100):
        step = forged.label("step", fmt.FOR, file="</script>.py", line=200)
        file.span(step, 20 * MS if call < 50 else 60 * MS)
    file.end()


@pytest.fixture(scope="module")
def pages(chromium, tmp_path_factory):
    """A browser, and a folder with a page for each of the traces."""
    folder = tmp_path_factory.mktemp("pages")
    for write in (typical, with_a_finding, write_awkward):
        write(folder / write.__name__)
        kprof.load(folder / write.__name__).write_html(
            folder / f"{write.__name__}.html", source=True
        )
    kprof.load(folder / "with_a_finding").write_html(folder / "plain.html")
    return chromium, folder


@pytest.fixture
def show(pages):
    """A function that opens one of the pages. It must cause no error, and request nothing else."""
    browser, folder = pages

    def show(name, **options):
        browser.open(folder / f"{name}.html", **options)
        return browser

    yield show
    assert browser.errors == [] and len(browser.requests) == 1


def texts(page, selector):
    return page(f"[...document.querySelectorAll({selector!r})].map((each) => each.textContent)")


def frame_widths(page):
    """Return the width of each frame that is drawn, in percent, by its function's name."""
    widths = "(box) => [box.frame.func.name, Math.round(parseFloat(box.style.width))]"
    return dict(page(f"[...document.querySelectorAll('.frame')].map({widths})"))


def point_at_frame(page, name):
    """Scroll to a frame, and return a point in it."""
    point = page(f"""(() => {{
        const boxes = [...document.querySelectorAll(".frame:not(.selected)")];
        const box = boxes.find((each) => each.frame.func.name.includes({name!r}));
        box.scrollIntoView({{block: "center"}});
        const {{left, top, width}} = box.getBoundingClientRect();
        return [left + width / 2, top + 10];
    }})()""")
    page.settle()  # so that the scrolling is over before the pointer arrives
    return point


def choose(page, name, value):
    page(f"byId('{name}').value = {value!r}; byId('{name}').dispatchEvent(new Event('input'))")


def is_in_view(page, selector):
    """Whether the top left corner of an element is on the screen, and nothing covers it."""
    return page(f"""(() => {{
        const element = document.querySelector({selector!r});
        const {{left, top}} = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(left + 12, top + 8));
    }})()""")


def test_the_first_screen_has_the_answer_and_a_finding_leads_to_its_source(show):
    for width, height in ((390, 844), (1280, 720)):
        page = show("with_a_finding", width=width, height=height)
        assert is_in_view(page, ".findings li") and is_in_view(page, "#lines tbody")
        assert page("document.documentElement.scrollWidth <= innerWidth")
    assert texts(page, ".saving")[0].startswith("could save up to 700 ms")
    page("document.querySelector('.findings a').click()")
    assert page("document.activeElement.id") == "line-3" and is_in_view(page, "#source .marked")
    assert "slow-math: could save up to 700 ms" in texts(page, "#line-3")[0]
    page.go(-1)
    assert page("scrollY") == 0 and not texts(page, "#source .marked")

    page = show("plain")
    assert page("byId('source').hidden") and not texts(page, "a.place")
    assert "marker" not in page("document.body.textContent")


def test_the_flame_graph_zooms_searches_and_shows_waiting(show):
    page = show("typical")
    assert "app.py:8<module>waited 200 ms" in texts(page, "#lines tr")
    widths = frame_widths(page)
    assert (widths["solve"], widths["dgemm"], widths["cached"]) == (80, 40, 12)
    colours = "(each) => getComputedStyle(each).backgroundColor"
    legend = page(f"[...document.querySelectorAll('#flame-legend i')].map({colours})")
    frames = page(f"[...document.querySelectorAll('.frame')].map({colours})")
    assert len(set(legend)) == 5 and set(frames) == set(legend)

    page.mouse("Moved", *point_at_frame(page, "dgemm"))
    assert texts(page, "#tip > *")[:3] == [
        "dgemm",
        "Native, OpenBLAS",
        "Total 200 ms, 40.0% of the CPU time",
    ]
    page.click_at(*point_at_frame(page, "solve"))
    assert frame_widths(page)["dgemm"] == 50 and "KMeans.fit" not in frame_widths(page)
    page("byId('flame-reset').click()")
    assert frame_widths(page) == widths

    # The module is in app.py too, so the time of its matching callees must not count again.
    for query, matched in (
        ("APP.py", "2 frames: 500 ms, 100.0%"),
        ("blas", "1 frame: 200 ms, 40.0%"),
    ):
        choose(page, "flame-find", query)
        assert texts(page, "#flame-matched") == [f"{matched} of the CPU time"]
    assert [text[:5] for text in texts(page, ".frame.match")] == ["dgemm"]
    page.press("Escape")
    assert texts(page, "#flame-matched") == [""]

    choose(page, "flame-metric", "waiting_ns")
    choose(page, "flame-by", "line")
    assert texts(page, ".frame") == ["(all)200 ms of waiting time", "<module>100.0%app.py:8"]


def test_the_keyboard_reaches_each_frame_and_its_source_and_a_link_keeps_the_zoom(show):
    page = show("typical")
    page("byId('flame-plot').focus()")
    page.press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight")
    assert texts(page, "#flame-selected b") == ["cached"]
    page.press("ArrowUp", "Enter")
    assert frame_widths(page)["solve"] == 100
    page.press("s")
    assert page("document.activeElement.id") == "line-3"  # the hottest line of that frame
    page.reload()
    assert frame_widths(page)["dgemm"] == 50 and is_in_view(page, "#line-3.marked")
    page("byId('flame-plot').focus()")
    page.press("0")
    assert frame_widths(page)["solve"] == 80


def test_names_and_source_stay_text_and_no_frame_or_line_is_out_of_reach(show):
    page = show("write_awkward", width=390, fragment="#flame?flame=x&source=9:9&flame-time=length")
    shown = {text for name, text in FOR_PAGES.items() if "\ud800" not in name}
    assert frame_widths(page).keys() >= shown
    assert set(texts(page, "#source code")) >= shown - {"two\\nlines"}
    assert page("[window.ran, document.images.length]") == [None, 0]
    assert page("document.documentElement.scrollWidth <= innerWidth")

    assert page("document.querySelectorAll('.frame').length") < 30  # fib has one frame
    assert "over 256 frames deep" in texts(page, "#flame-note")[0]
    for _ in range(3):  # the group of 400, then one of 200, and then one of 100
        page.click_at(*point_at_frame(page, "00 narrow frames"))
    assert sum(name.startswith("narrow") for name in frame_widths(page)) == 100

    assert not texts(page, "#line-100")
    page("document.querySelector('#source .gap button').click()")
    assert texts(page, "#line-100 code") == ["pass"]


def test_a_row_leads_to_its_source_and_to_its_history(show):
    page = show("write_awkward")
    assert texts(page, "#table-rows a.place") == ["source", "history"]
    page("document.querySelectorAll('#table-rows a.place')[0].click()")
    assert is_in_view(page, "#line-200.marked")
    page("document.querySelectorAll('#table-rows a.place')[1].click()")
    assert is_in_view(page, "#history .marked")
    assert texts(page, "#history .marked td")[2:] == ["20.0 ms", "60.0 ms"]
    page.settle()
    box = page("document.querySelector('.chart').getBoundingClientRect().toJSON()")
    page.mouse("Moved", box["right"] - 20, box["top"] + 10)
    assert texts(page, "#tip > *")[2].endswith("mean 60.0 ms")
