"""What the fuzzer found, a short seeded run of its harness, and inputs that once cost too much."""

import os
import random
from unittest import mock

import numpy as np
import pytest

import kprof
from fuzz import cases, mutation, routes
from kprof.analysis.aggregate.rolling import TICK_NS, Recent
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


def test_the_harness_gets_its_cases_past_every_checksum(tmp_path):
    forged.varied("real", 1, 2)
    cases.write(b"\0" + cases.GAP.join(cases.parts_of(tmp_path / "real")), tmp_path)
    assert Result("t")["rows"] == Result("real")["rows"] != []


@pytest.mark.slow
def test_changed_traces_get_an_answer_by_every_route():
    for number, seed in enumerate(cases.seeds()):
        routes.check(mutation.mutate(b"\0" + seed, number), dict.fromkeys(routes.ROUTES))


def test_a_record_that_is_labelled_with_a_path_is_damage():
    file = forged.File("t", 100)
    for name in (label("a"), label("a"), label("", fmt.PATH)):
        file.span(name, MS)
    file.end()
    summary = kprof.load("t").summary(skip_first=1).to_dict()
    assert ([row["calls"] for row in summary["rows"]], summary["complete"]) == ([1], False)


def test_diff_refuses_a_file_of_another_kind_by_its_start(capsys):
    reader, writer = os.pipe()  # which never ends
    os.write(writer, bytes(4096))
    assert main(["diff", f"/dev/fd/{reader}", "new"]) == 2
    assert "is not a trace or a JSON summary" in capsys.readouterr().err
    os.close(reader)
    os.close(writer)


def test_recursion_is_seen_across_any_number_of_levels():
    tree, pick, node, above = CallTree(), random.Random(0), ROOT, []
    for row in pick.sample(range(2000), 1000) + pick.sample(range(2000, 3000), 500) + [5, 2500]:
        node = tree.node(node, row)
        other = pick.randrange(3000)
        leaf = tree.node(node, other)
        assert other == row or tree.is_recursive[leaf] == (other in above)
        above.append(row)


def test_spans_that_a_viewer_cannot_show_are_not_spread_over_its_minute():
    ends = np.arange(1, 1001) * 1000 * TICK_NS
    with mock.patch.object(Recent, "_add", autospec=True) as add:
        Recent().add_device_times(ends * 0, ends - 1000 * TICK_NS, ends * 0 + 1000 * TICK_NS)
    assert sum(len(call.args[2]) for call in add.call_args_list) < 2000


def test_a_finding_keeps_its_words_beside_a_very_long_name():
    (canvas := Canvas()).paragraph(f'Region "a{"x" * 30_000}z" was never popped.')
    text = "".join(canvas.plain().split())
    assert text == f'Region"a{"x" * 58}…{"x" * 58}z"wasneverpopped.'


def test_a_key_in_the_viewer_looks_only_at_the_rows_in_sight():
    class Row(dict):
        def __getitem__(self, key):
            seen.add(id(self))
            return super().__getitem__(key)

    file, seen = forged.File("t", 100), set()
    for number in range(300):
        file.span(label(f"k{number}", fmt.FOR), MS)
    file.end()
    (watch := LiveAnalysis("t")).read()
    viewer = Viewer(Feed(watch))
    for table in ("rows", "tree"):
        viewer.picture.summary[table] = list(map(Row, viewer.picture.summary[table]))
    for view in viewer.views[:2]:
        viewer.shown = view
        before = viewer._draw(100, 30).plain()
        seen.clear()
        viewer.shown.move(100)
        assert viewer._draw(100, 30).plain() != before
        assert 0 < len(seen) < 30
