"""A column that is added to the table appears in every view, with no other change to the code."""

import copy
import csv
import json
import re

import pytest

import kprof
from kprof.analysis.columns import COLUMNS, Column, Unit
from kprof.analysis.summary.repeats import repeat_summary
from kprof.live.views import KernelsView
from kprof.report.canvas import Canvas
from kprof.report.text.summary import draw_report
from support.diff_helpers import compared, row, run_diff, series, single, verdict
from support.helpers import MS, assert_one_line_error
from support.live_viewer import ManualFeed
from support.new_columns import NEW_COLUMNS, new_columns, record_for_new_columns
from support.pages import page_data

NEW_KEYS = [column.key for column in NEW_COLUMNS]


@pytest.fixture
def summary(clock):
    """The summary of trace "t", with the new columns in the table for the rest of the test."""
    record_for_new_columns("t", clock)
    with new_columns():
        yield kprof.load("t").summary().to_dict()


def words_of_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_text_report_lists_the_rows_that_have_values(summary, run_main):
    _, table = run_main("report", "t").stdout.split("Other metrics")
    assert words_of_lines(table)[:4] == [
        "CPU cycles disk reads",
        "solve 9.00 ms - 5.00 MB",
        "slow 1.00 ms 3,000 -",
        "quick 2.00 ms 45.0 M -",
    ]
    assert "plain" not in table and "never" not in table
    assert "(2 more)" in run_main("report", "t", "--top", 1).stdout.split("Other metrics")[1]


def test_the_text_report_splits_columns_that_do_not_fit(summary):
    lines = draw_report(summary, Canvas(48)).plain().splitlines()
    assert max(map(len, lines)) <= 48
    assert [line for line in words_of_lines("\n".join(lines)) if "Other" in line] == [
        "Other metrics CPU cycles",
        "Other metrics disk reads",
    ]


def test_a_column_is_filled_from_the_sum_that_it_names_as_its_source(summary, run_main):
    column = Column("new_copy_ns", "Copy of self", Unit.TIME, source="self_ns")
    COLUMNS.append(column)
    try:
        report = run_main("report", "t", env={"COLUMNS": "100"}).stdout
    finally:
        COLUMNS.remove(column)
    assert "plain - - - 10.0 ms" in words_of_lines(report)


def test_columns_without_values_take_no_room(summary):
    for entry in summary["rows"]:
        entry.update(dict.fromkeys(NEW_KEYS))
    assert "Other metrics" not in draw_report(summary, Canvas()).plain()


def test_csv_and_json_have_the_new_columns_last(summary, run_main):
    header, solve, *_ = csv.reader(run_main("report", "t", "--format", "csv").stdout.splitlines())
    assert header[-4:] == NEW_KEYS
    assert solve[-4:] == ["9000000", "", "5000000", ""]
    solve = json.loads(run_main("report", "t", "--format", "json").stdout)["rows"][0]
    assert list(solve.values())[-4:] == [9 * MS, None, 5_000_000, None]


def test_each_repeat_keeps_the_new_columns(summary):
    solve = repeat_summary(summary)["rows"][0]
    assert list(solve)[-4:] == NEW_KEYS and solve["new_cpu_ns"] == 9 * MS


def test_the_page_lists_the_new_columns_for_its_script(summary):
    data = page_data()
    assert [(column["title"], column["unit"]) for column in data["columns"][-4:]] == [
        ("CPU", "time"),
        ("Cycles", "count"),
        ("Disk reads", "bytes"),
        ("Space", "text"),
    ]
    assert [entry.get("new_cycles") for entry in data["rows"]] == [None, 3000, 45_000_000, None]


def test_the_notebook_has_a_table_of_the_new_columns(summary):
    text = re.sub("<[^>]*>", " ", kprof.load("t").summary()._repr_html_())
    lines = words_of_lines(text)
    assert "Other metrics CPU cycles disk reads" in lines
    assert "quick 2.00 ms 45.0 M -" in lines


def test_the_viewer_shows_and_sorts_by_the_new_columns(summary):
    snapshot, view = ManualFeed().snapshot, KernelsView()

    def draw(width):
        canvas = Canvas(width)
        view.draw(snapshot, canvas, 10)
        assert max(map(len, canvas.plain().splitlines())) <= width
        return words_of_lines(canvas.plain())

    _, headings, slow, *_ = draw(120)
    assert headings.startswith("calls total mean CPU cycles calls/s busy")
    assert slow.startswith("slow 1 30.0 ms 30.0 ms 1.00 ms 3,000")
    assert draw(80)[1] == "calls total mean CPU calls/s busy"

    for _ in range(6):
        view.next_sort()
    _, headings, *rows = draw(80)
    assert (view.sort, headings) == ("cycles", "calls total mean cycles calls/s busy")
    assert [line.split()[0] for line in rows if line] == ["quick", "slow", "plain"]

    view.with_regions = True
    assert "disk reads" in draw(120)[1]
    view.next_sort()
    view.with_regions = False  # only the region has disk reads, so that order no longer exists
    assert "disk reads" not in draw(120)[1] and view.sort == "total"


@pytest.mark.parametrize(
    ("metric", "key", "expected_text"),
    [
        ("new_cpu", "new_cpu_ns", ["CPU time old new", "solve 9.00 ms 900 ms"]),
        ("new_cycles", "new_cycles", ["Cycles old new", "quick 45.0 M 4.50 G"]),
        ("new_reads", "new_read_bytes", ["Disk reads old new", "5.00 MB 500 MB 100x exact"]),
    ],
)
def test_diff_compares_each_new_metric_in_its_unit(summary, run_main, metric, key, expected_text):
    worse = copy.deepcopy(summary)
    for entry in worse["rows"]:
        if entry[key] is not None:
            entry[key] *= 100
    done = run_diff(run_main, "t", worse, "--metric", metric)
    assert done.returncode == 1
    assert all(text in done.text for text in expected_text), done.text
    assert run_diff(run_main, "t", summary, "--metric", metric).returncode == 0


def test_diff_allows_for_noise_in_a_count_but_not_for_the_machines_speed(summary):
    def cycles(*counts, **options):
        runs = ([row(100, new_cycles=count), row(100, "tiny", new_cycles=1)] for count in counts)
        return series(*runs, **options)

    old = cycles(1000, 1010, 990, 1000, 1020)
    assert verdict(old, cycles(1010, 1000, 1020, 990, 1005), "new_cycles") == "passed"
    result = compared(old, cycles(1300, 1310, 1290, 1300, 1330, reference_ns=1500), "new_cycles")
    assert [change["verdict"] for change in result["rows"]] == ["worse", "small"]
    assert result["findings"] == []


def test_diff_explains_a_metric_that_an_input_lacks(summary, run_main):
    older = single(row(30, "slow"))
    assert run_diff(run_main, older, "t").returncode == 0
    done = run_diff(run_main, older, "t", "--metric", "new_cpu")
    assert_one_line_error(done, "0.json has no CPU time", '"new_cpu_ns"', "older kprof")
    done = run_diff(run_main, "t", "t", "--metric", "new_unused")
    assert_one_line_error(done, "has no row with never recorded; use --unused")
