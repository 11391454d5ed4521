"""Regression tests for malformed or extreme input, and a short seeded run of the fuzzer.

The fuzzer found some of these cases. Others are inputs that once took far too much time or memory.
"""

import os
import random
from unittest import mock

import numpy as np
import pytest

import kprof
from fuzz import cases, mutation, routes
from kprof.analysis.aggregate.rolling import TICK_NS, RecentHistory
from kprof.analysis.live.follow import LiveAnalysis
from kprof.analysis.pairing.call_tree import ROOT, CallTree
from kprof.cli import main
from kprof.live.app import Viewer
from kprof.live.feed import Feed
from kprof.report.canvas import Canvas
from kprof.tracefile import layout as fmt
from support import forged
from support.forged import MS, label
from support.helpers import Result


def test_the_fuzzers_files_pass_every_checksum(tmp_path):
    forged.varied("real", 1, 2)
    cases.write(b"\0" + cases.SEPARATOR.join(cases.parts_of(tmp_path / "real")), tmp_path)
    assert Result("t")["rows"] == Result("real")["rows"] != []


@pytest.mark.slow
def test_mutated_traces_give_a_result_or_a_clear_error_by_every_route():
    for number, seed in enumerate(cases.seeds()):
        routes.check(mutation.mutate(b"\0" + seed, number), dict.fromkeys(routes.ROUTES))


def test_a_record_that_is_labelled_with_a_path_is_damage():
    file = forged.File("t", 100)
    for name in (label("a"), label("a"), label("", fmt.PATH)):
        file.span(name, MS)
    file.end()
    summary = kprof.load("t").summary(skip_first=1).to_dict()
    assert ([row["calls"] for row in summary["rows"]], summary["complete"]) == ([1], False)


def test_diff_refuses_another_kind_of_file_without_reading_it_all(capsys):
    reader, writer = os.pipe()  # the writer stays open, so reading to the end would hang
    os.write(writer, bytes(4096))
    assert main(["diff", f"/dev/fd/{reader}", "new"]) == 2
    assert "is not a trace or a JSON summary" in capsys.readouterr().err
    os.close(reader)
    os.close(writer)


def test_recursion_is_detected_across_any_number_of_levels():
    tree = CallTree()
    rng = random.Random(0)
    node = ROOT
    ancestors = []
    for row in rng.sample(range(2000), 1000) + rng.sample(range(2000, 3000), 500) + [5, 2500]:
        node = tree.node(node, row)
        other = rng.randrange(3000)
        leaf = tree.node(node, other)
        assert other == row or tree.is_recursive[leaf] == (other in ancestors)
        ancestors.append(row)


def test_spans_older_than_the_viewers_window_are_not_split_into_ticks():
    ends = np.arange(1, 1001) * 1000 * TICK_NS
    with mock.patch.object(RecentHistory, "_add", autospec=True) as add:
        RecentHistory().add_device_times(ends * 0, ends - 1000 * TICK_NS, ends * 0 + 1000 * TICK_NS)
    assert sum(len(call.args[2]) for call in add.call_args_list) < 2000


def test_a_finding_keeps_its_words_beside_a_very_long_name():
    canvas = Canvas()
    canvas.paragraph(f'Region "a{"x" * 30_000}z" was never popped.')
    text = "".join(canvas.plain().split())
    assert text == f'Region"a{"x" * 58}…{"x" * 58}z"wasneverpopped.'


def test_scrolling_in_the_viewer_reads_only_the_visible_rows():
    class Row(dict):
        def __getitem__(self, key):
            seen.add(id(self))
            return super().__getitem__(key)

    seen = set()
    file = forged.File("t", 100)
    for number in range(300):
        file.span(label(f"k{number}", fmt.FOR), MS)
    file.end()
    analysis = LiveAnalysis("t")
    analysis.read()
    viewer = Viewer(Feed(analysis))
    for table in ("rows", "tree"):
        viewer.snapshot.summary[table] = list(map(Row, viewer.snapshot.summary[table]))
    for view in viewer.views[:2]:
        viewer.current_view = view
        before = viewer._draw(100, 30).plain()
        seen.clear()
        viewer.current_view.move(100)
        assert viewer._draw(100, 30).plain() != before
        assert 0 < len(seen) < 30
