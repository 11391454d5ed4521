"""Finding things in the HTML report, and keeping the place, in headless Chromium."""

import json
import threading
from pathlib import Path

import pytest

import kprof
from kprof.report.html import page as html_page
from kprof.report.text.row_notes import row_notes
from kprof.tracefile import layout as fmt
from support import forged
from support.browser_helpers import cells, column, pixel, point, press_button, text
from support.forged_samples import typical
from support.helpers import MS

pytestmark = pytest.mark.slow

LONG_NAMES = [f"starved by a lack of work in the {part} half" for part in ("first", "second")]


def write_trace(folder):
    """Write a run in which "dot" compiles once, and is then called under two regions."""
    file = forged.File(folder, 100)
    dot = forged.label("dot", fmt.FOR, file="/src/triangle.py", line=345)

    def region(name, *calls_ns):
        file.put(fmt.BEGIN, forged.label(name))
        for ns in calls_ns:
            file.span(dot, ns)
        file.put(fmt.END, forged.label(name))

    file.put(fmt.BEGIN, dot)
    file.span(dot._replace(category=fmt.COMPILE), 200 * MS)
    file.ns += MS
    file.put(fmt.END, dot)
    region("solve", 9 * MS)  # from 201 ms
    region("check", 83_612, 83_645, 83_601)
    region("solve", 2 * MS, 4 * MS)
    file.ns = 300 * MS
    for _ in range(1000):  # 3% of the time from 300 to 400 ms
        file.span(forged.label("axpy", fmt.REDUCE, line=20), 3000)
        file.span(forged.label("rest", line=21), 97_000)
    file.loop(forged.label("stencil", fmt.FOR), forged.label("body"), [20 * MS, 30 * MS])
    loop = forged.label("stencil: loop at line 9", fmt.LOOP)
    file.put(fmt.LOOP_END, loop, 0, {fmt.FIELD_STARTED: 400 * MS, fmt.FIELD_IDLE: 10 * MS})
    for thread, ms in ((10, 20), (11, 30)):
        file.put(fmt.LOOP_WORKER, loop, 0, {fmt.FIELD_THREAD: thread, fmt.FIELD_BUSY: ms * MS})
    for file.thread, name in enumerate(LONG_NAMES, 2):
        file.writer.write_meta(f"{fmt.THREAD_NAME_KEY_PREFIX}{file.thread}", f"{name} <b>")
        file.span(forged.label(name), MS)
    file.thread = 1
    for number in range(110):  # more rows than the table starts with
        file.span(forged.label(f"step {number}"), 1000 + number)
    block = forged.label("grid", fmt.MEMORY, file="Host")
    file.put(fmt.ALLOCATE, block, 0, {fmt.FIELD_ADDRESS: 1, fmt.FIELD_BYTES: 8 * 10**6})
    for address in (2, 3):
        small = forged.label(f"small {address}", fmt.MEMORY, file="Host")
        file.put(fmt.ALLOCATE, small, 0, {fmt.FIELD_ADDRESS: address, fmt.FIELD_BYTES: 8})
    file.end()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with the trace "t", and its report "r.html"."""
    folder = tmp_path_factory.mktemp("navigation")
    write_trace(folder / "t")
    kprof.load(folder / "t").write_html(folder / "r.html")
    return folder


@pytest.fixture
def show(chromium, folder):
    """A function that opens a report, by default the shared one. It must cause no error."""

    def show(path=folder / "r.html", **options):
        chromium.open(path, **options)
        return chromium

    yield show
    assert chromium.errors == []


def click_name(page, section, name, index=0):
    buttons = f"[...document.querySelectorAll('#{section} button.title')]"
    button = f"{buttons}.filter((each) => each.textContent === {json.dumps(name)})[{index}]"
    page(f"{button}.focus()")
    page.press("Enter")
    return selection(page)


def selection(page):
    return text(page, "selected").split(" · ")


def search(page, box, query):
    page(f"byId('{box}').select()")
    page.call("Input.insertText", text=query)


def selection_is_in_view(page):
    """Whether all of the selected span is on the screen, and wide enough to see."""
    return page("""(() => {
        const {start, length} = view.selectedInterval;
        const y = view.canvas.getBoundingClientRect().top + view.selected.lane.y
            - view.scroller.scrollTop;
        const width = length * view.scale.pixelsPerNs;
        return view.from <= start && start + length <= view.to && width >= 20
            && y > 0 && y < innerHeight;
    })()""")


def test_a_span_is_described_to_the_nanosecond_with_its_place(show):
    page = show(fragment="#timeline?ns=210000000-210300000")
    page.settle()
    page.mouse("Moved", *point(page, 210.1, 1))
    described = ["dot", "83.645 us", "from 210.083612 ms to 210.167257 ms"]
    described += ["kernel (for) on Serial", "triangle.py:345", "thread 1, process 100"]
    assert text(page, "tip").splitlines() == described
    page.click_at(*point(page, 210.1, 1))
    assert selection(page) == described
    exact = page("[0, 7, 1000, 1500, 100e6, 3600e9 + 1].map(exactDuration)")
    assert exact == ["0", "7 ns", "1 us", "1.5 us", "100 ms", "3600.000000001 s"]


def test_a_name_leads_to_the_slowest_call_of_that_row_or_node(show):
    page = show()
    assert click_name(page, "table", "dot")[:3] == ["dot", "9 ms", "from 201 ms to 210 ms"]
    assert selection_is_in_view(page)
    assert click_name(page, "table", "compiling dot")[1] == "200 ms"
    assert selection_is_in_view(page)
    press_button(page, "Expand all")
    # In the tree's order, these are under "solve", at the top level, and under "check".
    assert click_name(page, "tree", "dot", 2)[1] == "83.645 us"
    assert selection_is_in_view(page)
    compiling = click_name(page, "tree", "dot", 1)
    assert compiling[1] == "201 ms" and compiling[-1].startswith("1 ms without compilation")
    assert click_name(page, "tree", "body")[1] == "30 ms"
    search(page, "find", "dot")
    page.press("Enter")
    assert selection(page)[0] == "compiling dot"


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        (["--within", "check"], "83.645 us"),
        (["--within", "solve", "--skip-first", "1"], "4 ms"),
        (["--skip-first", "1", "--from", "208ms"], "4 ms"),
        (["--from", "209ms", "--to", "210.2ms"], "9 ms"),  # of which 1 ms is in the report
    ],
)
def test_a_name_in_a_filtered_report_leads_to_a_call_that_was_kept(
    show, folder, run_main, flags, length
):
    run_main("report", str(folder / "t"), *flags, "-o", "r.html")
    page = show("r.html")
    assert click_name(page, "table", "dot")[1] == click_name(page, "tree", "dot")[1] == length


def test_a_slowest_call_is_found_inside_a_merged_block(show, folder, monkeypatch):
    monkeypatch.setattr(html_page, "MAX_BARS", 40)
    kprof.load(folder / "t").write_html("r.html")
    page = show("r.html")
    found = click_name(page, "table", "axpy")
    assert found[:3] == ["axpy", "3 us", "from 300 ms to 300.003 ms"]
    assert "merged block" in found[-1] and selection_is_in_view(page)


def test_names_and_places_can_be_read_at_any_width(show):
    hidden = """[...document.querySelectorAll('.name .title, .name .place')].filter((each) => {
        const [box, cell] = [each, each.closest('td')].map((it) => it.getBoundingClientRect());
        return box.right > Math.min(cell.right, innerWidth) || each.scrollWidth > box.width + 1;
    }).map((each) => each.textContent)"""
    track_names = """(() => {
        const texts = [];
        const context = Object.assign(document.createElement('canvas').getContext('2d'), {
            fillText: (text) => texts.push(text),
        });
        drawTrackNames(context, view.lanes, view.scale, 0, view.lanes.height);
        return texts;
    })()"""
    page = show()
    for width in (1280, 760, 640, 390):
        page.resize(width, 900)
        assert page(hidden) == []
        assert page("document.documentElement.scrollWidth") <= width
        names = page(track_names)
        assert len(set(names)) == len(names) == 1 + page("view.lanes.tracks.length")
    assert any(row[0].startswith("dottriangle.py:345") for row in cells(page, "#table-rows"))
    page("byId('timeline').scrollIntoView()")
    page.settle()
    y = page("view.canvas.getBoundingClientRect().top + view.lanes.tracks[1].y - 8")
    page.click_at(60, y)
    assert text(page, "selected") == f"{LONG_NAMES[0]} <b> (thread 2), process 100"


def test_the_table_sorts_by_file_and_line_with_unknown_places_last(show):
    file = forged.File("t", 100)
    for ms, (path, line) in enumerate([("a.py", 9), ("b.py", 1), ("a.py", 10), ("", 0)], 1):
        file.span(forged.label(f"k{ms}", fmt.FOR, file=path, line=line), ms * MS)
    file.end()
    kprof.load("t").write_html("r.html")
    page = show("r.html")
    press_button(page, "Where")
    assert column(page, "Name") == ["k1", "k3", "k2", "k4"]
    page.press("Enter")
    assert column(page, "Name") == ["k2", "k3", "k1", "k4"]


def test_the_shade_of_highlighted_spans_shows_their_share_of_the_time(show):
    page = show()
    faintest = page("MIN_ALPHA")
    for name, share in (("axpy", 0.03), ("rest", 0.97)):
        search(page, "find", name)
        page.settle()
        alpha = pixel(page, 350, 0)[3]
        assert (alpha - faintest) / (255 - faintest) == pytest.approx(share, abs=0.02)
        assert text(page, "matches") == "1,000 matches"


def test_a_loop_has_the_notes_of_the_text_report_and_long_children_are_explained(show, folder):
    page = show()
    (loop,) = [row for row in kprof.load(folder / "t").summary()._data["rows"] if row["idle_ns"]]
    (cell,) = [row[0] for row in cells(page, "#table-rows") if row[0].startswith(loop["name"])]
    assert "20.0 ms, 30.0 ms" in cell and all(note in cell for note in row_notes(loop, []))
    explained = [row[0] for row in cells(page, "#tree-rows") if "parallel workers" in row[0]]
    assert len(explained) == 1 and explained[0].startswith("stencil")


def test_a_file_that_was_cut_short_says_so(show, folder):
    whole = (folder / "r.html").read_text()
    assert "cut short" not in show()("document.body.innerText")
    for marker in ("--panel:", "<nav", 'id="timeline-data"', "function keepInUrl"):
        path = Path(f"cut-{whole.index(marker)}.html")
        path.write_text(whole[: whole.index(marker) + 30])
        page = show(path, is_whole=False)
        page("document.getAnimations().forEach((animation) => animation.finish())")
        assert page("document.body.innerText").startswith("This file was cut short")
        assert page("getComputedStyle(document.getElementById('cut-short')).opacity") == "1"


def test_a_link_a_reload_and_back_keep_the_place(show):
    page = show(fragment="#memory")
    assert page("scrollY > 0 && isOnScreen(byId('memory'))")
    state = """[scrollY, view.from, view.to, view.selected?.bar, byId('find').value,
        view.lanes.highlighted !== null, byId('table-rows').innerText, byId('tree-rows').innerText,
        getComputedStyle(document.body).backgroundColor].map((each) => each?.toFixed?.() ?? each)"""
    page("byId('theme').click()")
    press_button(page, "Collapse all")
    press_button(page, "Calls")
    search(page, "table-filter", "dot")
    page.wait_until("location.hash.includes('filter=dot')")
    page("document.querySelector('#table button.title').focus()")
    before = page(state)
    page.press("Enter")
    after = page(state)
    assert after[0] != before[0] and page("location.hash").startswith("#timeline?")
    page.go(-1)
    assert page(state) == before and page("document.activeElement.textContent") == "dot"
    page.go(1)
    page.reload()
    assert page(state) == after
    page("document.querySelector('nav a[href=\"#memory\"]').click()")
    assert page("location.hash").startswith("#memory?") and page(state)[1:] == after[1:]

    keys = page("[...keptStates.keys()]")
    for value in ("<b>x", "99999999999-5", "-1"):  # a link can be edited, or be to another report
        page = show(fragment="#nowhere?" + "&".join(f"{key}={value}" for key in keys))
        assert page("byId('failure').hidden && view.from < view.to") and page.errors == []


def test_the_lines_the_flame_graph_and_the_source_keep_their_place_too(show):
    typical("t")
    kprof.load("t").write_html("r.html", source=True)
    page = show("r.html", height=500)
    state = """[Math.round(scrollY), byId('flame-matched').textContent,
        document.querySelector('#source tr.marked')?.id ?? null]"""
    search(page, "flame-find", " App.py  solve")
    page("document.querySelector('#lines a.place').focus()")
    before = page(state)
    page.press("Enter")
    after = page(state)
    assert "frame:" in before[1] and (before[2], after[2]) == (None, "line-3")
    page.go(-1)
    assert page(state) == before and page("document.activeElement.textContent") == "app.py:3"
    page.go(1)
    page.reload()
    assert page(state) == after
    page.press("Escape")
    assert page(state)[1:] == ["", None]


def test_the_wheel_scrolls_the_page_and_zoom_follows_the_selection(show):
    page = show(fragment="#timeline", height=500)
    page.settle()
    start = page("scrollY")
    page.mouse("Wheel", *point(page, 100, 0), deltaX=0, deltaY=-50)
    page.wait_until(f"scrollY < {start} || view.to - view.from < view.data.end_ns")
    assert page("view.from === 0 && view.to === view.data.end_ns")
    page("view.select({lane: view.lanes.lanes[0], bar: 10}); focusOn(byId('plot'))")
    page.press(*"+" * 12)
    assert selection_is_in_view(page)
    page.press(*["ArrowRight"] * 10, "+")
    assert selection_is_in_view(page)


def test_whatever_is_on_screen_can_be_searched_for(show):
    page = show()
    for query, names, matches in [
        ("Compiling  dot", ["compiling dot"], "1 match"),
        ("axpy ", ["axpy"], "1,000 matches"),
        ("triangle.py:345", ["compiling dot", "dot"], "8 matches"),
        ("reduce axpy", ["axpy"], "1,000 matches"),
        ("kernel", ["stencil", "dot", "axpy"], "1,008 matches"),
        ("thread 3", [], "1 match"),
        ("nothing", [], "no match"),
    ]:
        search(page, "table-filter", query)
        search(page, "find", query)
        assert (column(page, "Name"), text(page, "matches")) == (names, matches)
    search(page, "table-filter", "20.0 ms, 30.0 ms")
    assert column(page, "Name") == ["stencil: loop at line 9"]
    search(page, "table-filter", " ")
    page("byId('table-kind').value = 'kernel'; byId('table-kind').oninput()")
    assert column(page, "Name") == ["stencil", "dot", "axpy"]


def test_the_peak_and_the_plot_of_memory_say_which_processes_they_are_of(show):
    for pid in (1, 2, 3):
        file = forged.File("t", pid)
        block = forged.label("grid", fmt.MEMORY, file="Host")
        file.put(fmt.ALLOCATE, block, 0, {fmt.FIELD_ADDRESS: 1, fmt.FIELD_BYTES: 8 * 10**6})
        file.span(forged.label("work"), MS)
        file.end()
    kprof.load("t").write_html("r.html")
    page = show("r.html")
    assert "Host peak in one process\n8.00 MB" in text(page, "headlines")
    assert "Host, sum of 3 processes, up to 24.0 MB" in text(page, "memory")
    assert "Alive at one process's peak" in text(page, "memory")


def test_the_focus_survives_show_more_and_escape_clears_a_jump(show):
    page = show()
    page("byId('table-more').focus()")
    page.press("Enter")
    assert page("document.activeElement.closest('tr').sectionRowIndex") == 100
    press_button(page, "Show 2 more, each under 0.1%")
    assert page("document.activeElement.closest('#memory tr').innerText").startswith("small")
    click_name(page, "table", "dot")
    assert page("view.lanes.isDimmed(1)")
    page("document.activeElement.blur()")
    page.press("Escape")
    assert page("[view.lanes.highlighted, view.selected, byId('find').value]") == [None, None, ""]


@pytest.mark.parametrize("options", [{"scheme": "dark"}, {"fragment": "#?theme=dark"}])
def test_a_dark_page_is_printed_light(show, options):
    page = show(**options)
    # The red of the page's background, and of the band that has a process's name.
    page("""window.reds = () => [
        +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0],
        view.canvas.getContext('2d').getImageData(2, 2, 1, 1).data[0],
    ]""")
    page("addEventListener('beforeprint', () => (window.printed = reds()))")
    page.call("Page.printToPDF", pageRanges="1")
    assert min(page("printed")) > 200
    page.wait_until("Math.max(...reds()) < 60")  # and the screen is dark again


def test_a_thread_is_shown_by_its_name(show):
    with kprof.record("t", auto=False):
        thread = threading.Thread(target=kprof.mark, args=["m"], name="loader")
        thread.start()
        thread.join()
    kprof.load("t").write_html("r.html")
    assert show("r.html")("view.lanes.tracks[0].name").startswith("loader (thread ")
