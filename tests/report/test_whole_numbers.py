"""At any width, a view shows each number whole, with its unit, or not at all."""

import dataclasses
import os
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.names.shorten import could_be_shown_as, hash_suffix
from kprof.common import cutting
from kprof.live import plain
from kprof.live.app import Page, Viewer
from kprof.report.canvas import Canvas, leading_cells, split_cells
from kprof.report.html.content import display_text
from kprof.report.html.inline import fragment
from kprof.report.text.comparison import draw_comparison
from kprof.report.text.memory import fit_block
from kprof.report.text.source import draw_source_section
from kprof.report.text.summary import draw_report
from kprof.tracefile import layout as fmt
from support import diff_helpers, sampled_summary
from support.forged import MS, File, label
from support.helpers import REPOSITORY, Result

SLOW_SEEDS = range(1, int(os.environ.get("KPROF_TEST_EXAMPLES", 100)) // 14)
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
NUMBERS = ("4.19 MB", ":1389", "1,234,567", "-273.15", "86.5%", "6.02e23", "750 ms", "0x7fe312")
TEXTS = st.lists(
    st.tuples(st.text("wxyz_/求", min_size=1, max_size=12), st.sampled_from(NUMBERS)), max_size=9
).map(lambda parts: "".join(f"{word}{number}," for word, number in parts)[:-1])


def numbers_in(text):
    """Return the numbers in a text, with their units. This does not use the pattern under test."""
    text = re.sub(r"~[0-9a-f]{4}\b", "", text)  # the hash that keeps a truncated name distinct
    return set(re.findall(r"[-:]?\d(?:[\da-fx]|[.,]\d)*(?:%| [kM]B\b| [mun]?s\b)?", text))


@given(TEXTS, st.integers(12, 90), st.sampled_from(["utf-8", "ascii"]))
def test_every_way_of_fitting_a_text(text, width, encoding):
    if encoding == "ascii":
        text = text.replace("求", "q")  # its escape has digits
    canvas = Canvas(2 * width, encoding)
    canvas.paragraph(" ".join([text] * 4))
    fitters = (canvas.fit, canvas.fit_source, canvas.fit_location, canvas.fit_details)
    parts = [fit(text, width) for fit in (*fitters, leading_cells)] + split_cells(text, width)
    assert all(cell_len(part) <= width for part in parts)
    assert "".join(split_cells(text, width)) == text
    for shown in (*parts, canvas.plain(), display_text(text, width)):
        assert numbers_in(shown) <= numbers_in(text), shown


def test_names_that_differ_only_in_a_long_number_stay_distinct_and_can_be_selected():
    canvas = Canvas()
    canvas.names = names = [f"request {10**20 + index}" for index in range(2)]
    shown = [canvas.fit(name, 24) for name in names]
    assert shown == [f"request …{hash_suffix(name)}" for name in names]
    assert [could_be_shown_as(shown[0], name) for name in names] == [True, False]


def test_a_block_keeps_its_size_and_its_line_number():
    block = {"name": "scipy/sparse/_construct.py:1389", "region": "assemble", "bytes": 4_190_000}
    for width in range(45, 70):
        text = fit_block(block, Canvas(), width)
        assert len(text) <= width and re.fullmatch(r"4.19 MB at the peak: s.*y:1389, from .+", text)


def test_each_allocation_site_is_listed_with_its_own_line_and_size():
    file = File("t", 1)
    sites = {"scipy/sparse/_construct.py:1389": 4_190_000, "scipy/sparse/_coo.py:97": 2_100_000}
    for address, (name, size) in enumerate(sites.items(), 1):
        block = {fmt.FIELD_ADDRESS: address, fmt.FIELD_BYTES: size}
        file.put(fmt.ALLOCATE, label(name, fmt.MEMORY, file="Host"), 0, block)
    file.end()
    report = draw_report(Result("t").data, Canvas(60), full=True).plain()
    assert (
        "  scipy/sparse/_construct.py:1389 (4.19 MB)\n  scipy/sparse/_coo.py:97 (2.10 MB)" in report
    )


def test_the_page_has_the_same_pattern():
    script = Path(REPOSITORY, "kprof/report/html/assets/format.js").read_text()
    assert f"/({cutting.NUMBER.pattern})/g" in script.replace("\\/", "/")


def record_numbered_names(pick):
    """Write trace "t", whose names and paths are long and full of numbers. Return those texts."""
    texts = []

    def text(separator):
        words = ("w" * pick.randint(1, 9) + str(pick.randrange(10**4, 10**6)) for _ in range(60))
        texts.append(separator.join(list(words)[: pick.choice([2, 4, 9, 60])]))
        return texts[-1]

    def place():
        return {"file": f"/site-packages/{text('/')}.py", "line": pick.randrange(1000, 9999)}

    file = File("t", 1, command=["python", text(" ")])
    for category in (fmt.REGION, fmt.FOR, fmt.FOR):
        file.put(fmt.BEGIN, span := label(text("_"), category, **place()))
        for _ in range(3):
            site = label(f"{text('/')}.py:{pick.randrange(1000, 9999)}", fmt.MEMORY, file="Host")
            texts.append(site.name)
            block = {fmt.FIELD_ADDRESS: len(texts), fmt.FIELD_BYTES: pick.randrange(10**6, 10**7)}
            file.put(fmt.ALLOCATE, site, 0, block)
        file.put(fmt.MARK, label(text(" "), fmt.INSTANT))
        file.ns += pick.randrange(100, 900) * MS
        if category != fmt.REGION:  # the region stays open, which gives a finding
            file.put(fmt.END, span)
    file.end()
    where = place()
    native = [{"name": text("_"), "library": "lib", "ns": 700 * MS}]
    line = sampled_summary.line(1, text("."), 1000, native=native, source=text(" + "), **where)
    function = sampled_summary.function(line["function"], 1, 1000, **where)
    return texts, [line], [function]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_view_at_every_width(seed, monkeypatch):
    pick = random.Random(seed)
    texts, lines, functions = record_numbered_names(pick)
    analysis = LiveAnalysis("t")
    analysis.read()
    snapshot = analysis.snapshot()
    summary = sampled_summary.with_samples(snapshot.summary, lines, functions)
    snapshot = dataclasses.replace(snapshot, summary=summary)
    sources = {lines[0]["file"]: [lines[0]["source"]] * lines[0]["line"]}
    slower = summary | {"rows": [row | {"total_ns": 9876 * MS} for row in summary["rows"]]}
    comparison = diff_helpers.compared(summary, slower)
    viewer = Viewer(type("Feed", (), {"snapshot": snapshot}))

    def text_report(width):
        canvas = draw_report(summary, Canvas(width))
        draw_source_section(summary, sources, canvas, None)
        return draw_comparison(comparison, canvas, None).plain()

    def live_views(width):
        monkeypatch.setattr(Page, "size", (width, 100))
        for view in viewer.views:
            viewer.current_view = view
            # The length of the sparkline, and so its heading, depends on the width.
            yield re.sub(r"last [\d.]+ s", "", viewer._page.render().plain)

    whole = numbers_in("\n".join([*texts, text_report(9000), *live_views(9000)]))
    for width in range(60, 121, 3):
        assert numbers_in(text_report(width + seed % 3)) <= whole
    for width in range(10, 140, 7):
        assert numbers_in("\n".join(live_views(width + seed % 7))) <= whole
    assert numbers_in(plain.describe(snapshot, Canvas())) <= whole
    notebook = re.sub(r"<style.*?</style>|<.*?>|&#?\w+;", "\n", fragment(summary), flags=re.S)
    planted = numbers_in(" ".join(texts))
    assert "…" in notebook and set(re.findall(r"w(\d+)", notebook)) <= planted
